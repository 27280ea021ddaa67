"""Give a layer a route that runs it on a view: the step's, the user's, or one from names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from uniformity_monitor._core.errors import (
    LayerError,
    SetupError,
    UnreachedError,
    is_out_of_memory,
    without_frames,
)
from uniformity_monitor._data.views import count_rows, take_rows
from uniformity_monitor._embed.embedder import Embedder, Reached
from uniformity_monitor._embed.outputs import RowCountError, Rows
from uniformity_monitor._embed.route import CutRoute, PlainRoute, Route
from uniformity_monitor._locate.guesses import candidate_routes
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._locate.tower_guesses import tower_routes
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import outline

_ATTEMPTS_LISTED = 4


class _RouteError(Exception):
    """The route itself raised, as a wrong guess does."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def reach_by_cut(
    embedder: Embedder, layers: Sequence[Layer], route: CutRoute, view: Any
) -> dict[str, Reached]:
    """All the layers of one route, in one run."""
    try:
        return _reached(embedder, route, layers, view)
    except _RouteError as failure:
        result = _raised(failure.error)
        cause: Exception = failure.error
    except RowCountError as error:
        result, cause = str(error), error
    attempts = {embedder.text_of(route, layers[0].name): result}
    raise _unreached(layers[0], view, attempts) from cause


def reach_plainly(
    embedder: Embedder, layers: Sequence[Layer], view: Any, shared: Sequence[PlainRoute] = ()
) -> Reached:
    """The first of these layers that a plain route reaches. Those in `shared` cost no pass."""
    errors = []
    for layer in layers:
        try:
            return _reach(embedder, plainly(layer), view, shared)
        except SetupError as error:
            errors.append(error)
    if len(errors) == 1 or not layers[0].note:
        raise errors[0]
    raise UnreachedError(
        f"No trainable module is named like a projector, and no encoder could be run. {errors[0]}"
    ) from errors[0].__cause__


def plainly(layer: Layer) -> Layer:
    """The layer as its module gives it, without what only a cut route can make of that."""
    axis = None if layer.is_derived else layer.feature_axis
    return replace(layer, is_derived=False, is_picked=False, arrangement=None, feature_axis=axis)


def _reach(embedder: Embedder, layer: Layer, view: Any, shared: Sequence[PlainRoute]) -> Reached:
    attempts: dict[str, str] = {}
    cause: Exception | None = None
    uneven: RowCountError | None = None
    for target in _with_last_part(embedder, layer):
        for route in _routes(embedder, layer, view, shared):
            try:
                if reached := _reached(embedder, route, [target], view):
                    return reached[layer.name]
                attempts.setdefault(route.text, "did not run it")
            except _RouteError as failure:
                if cause is None or isinstance(cause, NotImplementedError):
                    cause = failure.error
                # A missing `forward` is usual, and must not crowd out what went wrong elsewhere.
                if not isinstance(failure.error, NotImplementedError) or embedder.users_route:
                    attempts.setdefault(route.text, _raised(failure.error))
            except RowCountError as error:
                uneven = uneven or error
                attempts.setdefault(route.text, str(error))
        if uneven and embedder.pair:
            raise LayerError(
                f"pair= needs one row a sample from each tower, but {layer} {uneven}. If the batch "
                "holds negatives, set views= to a function that returns it without them."
            )
    raise _unreached(layer, view, attempts) from cause


def _routes(
    embedder: Embedder, layer: Layer, view: Any, shared: Sequence[PlainRoute]
) -> Iterator[PlainRoute]:
    if embedder.users_route:
        return iter([embedder.users_route])
    modules, pool = embedder.modules, embedder.pools.get(layer.name)
    if embedder.pair:
        position = int(layer.name == embedder.pair[1])
        return chain(shared, tower_routes(modules, layer, position, view, pool))
    return chain(shared, candidate_routes(modules, layer.path, view, pool))


def _with_last_part(embedder: Embedder, layer: Layer) -> Iterator[Layer]:
    """The layer, then its last part, for a head that is used through another method."""
    yield layer
    parts = roles.children(embedder.modules, layer.path)
    if parts and layer.path and not layer.read_input:
        yield replace(layer, path=parts[-1], method="forward")


def _reached(
    embedder: Embedder, route: Route, layers: Sequence[Layer], view: Any
) -> dict[str, Reached]:
    rows = _rows(embedder, route, layers, view)
    return {
        layer.name: Reached(layer, route, own.tensor.shape[1], own.note, own.is_by_sample)
        for layer in layers
        if (own := rows.get(layer.name))
    }


def _rows(embedder: Embedder, route: Route, layers: Sequence[Layer], view: Any) -> dict[str, Rows]:
    if count_rows(view) > (embedder.most_rows or math.inf):
        view = take_rows(view, slice(embedder.most_rows))
    try:
        outputs = embedder.run(route, layers, view, is_a_trial=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _RouteError(without_frames(error)) from error
    return {
        layer.name: embedder.rows(layer, outputs[layer.name], view, slice(None))
        for layer in layers
        if layer.name in outputs
    }


def _raised(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0][:160]
    return f"raised {type(error).__name__}: {reason}"


def _unreached(layer: Layer, view: Any, attempts: dict[str, str]) -> UnreachedError:
    tried = [f"  {text} {result}\n" for text, result in attempts.items()][:_ATTEMPTS_LISTED]
    return UnreachedError(
        f"Nothing was captured from {layer} on the view x = {outline(view)}:\n{''.join(tried)}"
        "Set forward= to a function of the model and x that runs the layer, or views= if x is not "
        "the model's input, or layers= to another module."
    )
