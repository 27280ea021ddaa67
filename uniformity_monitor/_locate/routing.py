"""Give each layer a route: the traced one, the user's `forward=`, or one guessed from names."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from uniformity_monitor._core.errors import (
    LayerError,
    NoRouteError,
    SetupError,
    is_out_of_memory,
    without_frames,
)
from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor._data.views import count_rows, take_rows
from uniformity_monitor._embed.embedder import RoutedLayer, by_route
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.outputs import RowCountError
from uniformity_monitor._embed.route import FunctionRoute, Route
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedStep, by_traced_route
from uniformity_monitor._embed.traced_route import TracedRoute
from uniformity_monitor._locate.guesses import backbone_by_names, candidate_routes
from uniformity_monitor._locate.layers import candidates
from uniformity_monitor._locate.tower_guesses import tower_routes
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import outline

_ATTEMPTS_LISTED = 4
_MAX_FURTHER_WIDTH = 2**15
"""A lexical embedding over BERT's vocabulary fits. A wider one costs too much to add unasked."""


class _RouteError(Exception):
    """The route itself raised an error, as a wrong guess does."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def route_by_trace(
    runner: Runner, layers: Sequence[Layer], route: TracedRoute, view: Any
) -> dict[str, RoutedLayer]:
    """Try a traced route on the view in one run, and return all of its layers."""
    try:
        return _try_route(runner, route, layers, view)
    except _RouteError as failure:
        result = _describe_error(failure.error)
        cause: Exception = failure.error
    except RowCountError as error:
        result, cause = str(error), error
    attempts = {route.describe(layers[0].name, runner.users_route): result}
    raise _no_route_error(layers[0], view, attempts) from cause


def route_by_function(
    runner: Runner, layers: Sequence[Layer], view: Any, shared: Sequence[FunctionRoute] = ()
) -> RoutedLayer:
    """Return the first of the layers that a FunctionRoute runs. `shared` routes add no pass."""
    errors = []
    for layer in layers:
        try:
            return _route_layer(runner, layer.untraced(), view, shared)
        except SetupError as error:
            errors.append(error)
    if len(errors) == 1 or not layers[0].note:
        raise errors[0]
    raise NoRouteError(
        f"No trainable module is named like a projector, and no encoder could be run. {errors[0]}"
    ) from errors[0].__cause__


def _route_layer(
    runner: Runner, layer: Layer, view: Any, shared: Sequence[FunctionRoute]
) -> RoutedLayer:
    attempts: dict[str, str] = {}
    cause: Exception | None = None
    uneven: RowCountError | None = None
    for target in _with_last_part(runner, layer):
        for route in _routes(runner, layer, view, shared):
            try:
                if routed := _try_route(runner, route, [target], view):
                    return routed[layer.name]
                attempts.setdefault(route.text, "did not run it")
            except _RouteError as failure:
                if cause is None or isinstance(cause, NotImplementedError):
                    cause = failure.error
                # A missing `forward` is usual, and must not crowd out what went wrong elsewhere.
                if not isinstance(failure.error, NotImplementedError) or runner.users_route:
                    attempts.setdefault(route.text, _describe_error(failure.error))
            except RowCountError as error:
                uneven = uneven or error
                attempts.setdefault(route.text, str(error))
        if uneven and runner.settings.pair:
            raise LayerError(
                f"pair= needs one row a sample from each tower, but {layer} {uneven}. If the batch "
                "holds negatives, set views= to a function that returns it without them."
            )
    raise _no_route_error(layer, view, attempts) from cause


def _routes(
    runner: Runner, layer: Layer, view: Any, shared: Sequence[FunctionRoute]
) -> Iterator[FunctionRoute]:
    if runner.users_route:
        return iter([runner.users_route])
    modules, pool = runner.modules, runner.settings.pool.get(layer.name)
    if runner.settings.pair:
        position = int(layer.name == runner.settings.pair[1])
        return chain(shared, tower_routes(modules, layer, position, view, pool))
    return chain(shared, candidate_routes(modules, layer.path, view, pool))


def _with_last_part(runner: Runner, layer: Layer) -> Iterator[Layer]:
    """Yield the layer and then its last submodule, for a head that is used by another method."""
    yield layer
    parts = roles.children(runner.modules, layer.path)
    if parts and layer.path and not layer.read_input:
        yield replace(layer, path=parts[-1], method="forward")


def _try_route(
    runner: Runner, route: Route, layers: Sequence[Layer], view: Any
) -> dict[str, RoutedLayer]:
    if count_rows(view) > (runner.limit.rows or math.inf):
        view = take_rows(view, slice(runner.limit.rows))
    try:
        outputs = runner.run_with_hooks(route, layers, view, check_bounds=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _RouteError(without_frames(error)) from error
    routed = {}
    for layer in layers:
        if layer.name in outputs:
            try:
                rows, note, is_by_sample = runner.pooled(layer, outputs, view)
            except SetupError as error:
                # No argument of the user's can be at fault for a layer that the monitor added.
                if layer.name in runner.settings.further_names:
                    raise _RouteError(error) from error
                raise
            routed[layer.name] = RoutedLayer(layer, route, rows.shape[1], note, is_by_sample)
    return routed


def _describe_error(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0][:160]
    return f"raised {type(error).__name__}: {reason}"


def _no_route_error(layer: Layer, view: Any, attempts: dict[str, str]) -> NoRouteError:
    tried = [f"  {text} {result}\n" for text, result in attempts.items()][:_ATTEMPTS_LISTED]
    return NoRouteError(
        f"Nothing was captured from {layer} on the view x = {outline(view)}:\n{''.join(tried)}"
        "Set forward= to a function of the model and x that runs the layer, or views= if x is not "
        "the model's input, or layers= to another module."
    )


def route_layers(
    runner: Runner, traced: TracedStep, view: Any
) -> tuple[dict[str, RoutedLayer], SetupError | None]:
    """Return the layers that have a route, and the reason why another has none."""
    paths = runner.settings.layers
    routed: dict[str, RoutedLayer] = {}
    errors: dict[str, SetupError] = {}
    further = [name for name in runner.settings.further_names if name in traced.located]
    located = (traced.located[name] for name in (*paths, *further) if name in traced.located)
    for route, layers in by_traced_route(located):
        try:
            routed |= route_by_trace(runner, layers, route, view)
        except SetupError as error:
            errors |= dict.fromkeys((layer.name for layer in layers), error)
    for name, path in paths.items():
        if name in routed:
            continue
        shared = [each for each, _ in by_route(routed.values()) if isinstance(each, FunctionRoute)]
        try:
            layers = candidates(name, path, runner.modules, traced)
            routed[name] = route_by_function(runner, layers, view, shared)
        except SetupError as error:
            errors.setdefault(name, error)
    unrouted = next((errors[name] for name in paths if name not in routed), None)
    requested = {name: routed[name] for name in paths if name in routed}
    if unrouted or not runner.settings.further_names:
        return requested, unrouted
    return requested | _further_layers(runner, traced, routed, view), None


def _further_layers(
    runner: Runner, traced: TracedStep, routed: dict[str, RoutedLayer], view: Any
) -> dict[str, RoutedLayer]:
    """Return the further layers that have a traced route, or that the first one's route runs."""
    names, first = runner.settings.further_names, routed[next(iter(runner.settings.layers))]
    found = {name: routed[name] for name in names if name in routed}
    layers = [traced.located[name].layer for name in names if name in traced.located.keys() - found]
    if not traced.located and BACKBONE in names:
        layers = backbone_by_names(first.layer, runner.modules)
    for layer in layers if isinstance(first.route, FunctionRoute) else ():
        with suppress(_RouteError, RowCountError, SetupError):
            found |= _try_route(runner, first.route, [layer.untraced()], view)
    widest = max(first.width, _MAX_FURTHER_WIDTH)
    return {name: found[name] for name in names if name in found and found[name].width <= widest}


def can_run_on(runner: Runner, view: Any) -> bool:
    """Return whether every layer can be run on this view, with no traced step."""
    return route_layers(runner, TracedStep(), view)[1] is None
