"""Give each layer a route on a source's first batch: the step's, or else one that names suggest."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._core.errors import SetupError, UnclearViewsError
from uniformity_monitor._core.meeting import Meeting, in_step
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.layout import Place
from uniformity_monitor._data.sources import Source
from uniformity_monitor._embed.embedder import Embedder, Reached, by_route
from uniformity_monitor._embed.route import CutRoute, PlainRoute
from uniformity_monitor._locate.binding import Offer
from uniformity_monitor._locate.feeds import Batches
from uniformity_monitor._locate.layers import Layer, Modules, likely_layers, named_layer
from uniformity_monitor._locate.reaching import reach_by_cut, reach_plainly
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._locate.study import Study
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._session.settings import Settings
from uniformity_monitor._torch.containers import map_tensors, to_device


def step_views(tape: Tape, embedder: Embedder, settings: Settings) -> list[Any]:
    """None if `views=`, which was written for the held-out batches, cannot read training's."""
    with suppress(Exception), embedder.isolated():
        return replace(settings.reader(), labels=False)(tape.batch).views
    return []


def batches_for(tape: Tape, source: Source, embedder: Embedder, settings: Settings) -> Batches:
    """A collective: the step's batch and the source's first, as they were loaded and as views."""
    peers, device = embedder.runtime.peers, embedder.runtime.device
    with embedder.isolated():
        raw = peers.each(source.first_as_loaded)
        some_have_none = peers.any_of(raw is None)
        if some_have_none:
            lent = peers.everyone(lambda: map_tensors(host_copy, raw))
            first = next((each for each in lent if each is not None), None)
            raw = to_device(first, device) if raw is None else raw
        reader = replace(source.reader, labels=False)
        views = peers.each(lambda: [] if raw is None else _views_in(raw, reader))
    return Batches(
        held_out=Offer(raw, views),
        step=None
        if tape.batch is None
        else Offer(tape.batch, step_views(tape, embedder, settings)),
        has_users_views=settings.views is not None,
        may_gather=reader.gathers and not (reader.views or reader.towers),
    )


def study(
    tape: Tape, batches: Batches, embedder: Embedder, layers: Mapping[str, str | None]
) -> StepRoutes:
    """A collective: what the step shows of these layers."""

    def work(meeting: Meeting) -> StepRoutes:
        return Study(Trials(embedder, tape, meeting), batches).step_routes(layers)

    with embedder.isolated():
        return in_step(embedder.runtime.peers, work)


def first_batch(source: Source, embedder: Embedder) -> Batch:
    """A collective. A rank without data gets another rank's batch."""
    with embedder.isolated():
        own = source.first()
    peers = embedder.runtime.peers
    all_have_one = peers.all_of(own is not None)
    if own and all_have_one:
        return own
    lent = peers.combined(
        lambda: [own.on_host()] if own else [], lambda firsts: next(filter(None, firsts))[0]
    )
    return own or lent.to(embedder.runtime.device)


def first_batch_like(layout: list[Place] | None, source: Source, embedder: Embedder) -> Batch:
    """A collective. Read as training's was, if it has those entries too."""
    reader = source.reader
    if layout and layout != reader.layout:
        reader.layout = layout
        with suppress(SetupError):
            return first_batch(source, embedder)
        reader.layout = None
    return first_batch(source, embedder)


def candidates(
    name: str, path: str | None, modules: Modules, step_routes: StepRoutes
) -> list[Layer]:
    """The layer that the step showed, or else those that names suggest."""
    located = step_routes.located.get(name)
    if located is None or located.layer.path not in modules:
        return likely_layers(name, modules) if path is None else [named_layer(name, path, modules)]
    if path is None and located.verified is None:
        with suppress(SetupError):
            return [located.layer, *likely_layers(name, modules)]
    return [located.layer]


def reach_all(
    embedder: Embedder, settings: Settings, step_routes: StepRoutes, view: Any
) -> tuple[dict[str, Reached], SetupError | None]:
    """The layers that have a route, and why another has none. The model must be isolated."""
    reached: dict[str, Reached] = {}
    errors: dict[str, SetupError] = {}
    for route, layers in _by_cut_route(step_routes, settings):
        try:
            reached |= reach_by_cut(embedder, layers, route, view)
        except SetupError as error:
            errors |= dict.fromkeys((layer.name for layer in layers), error)
    for name, path in settings.layers.items():
        if name in reached:
            continue
        shared = [route for route, _ in by_route(reached.values()) if isinstance(route, PlainRoute)]
        try:
            layers = candidates(name, path, embedder.modules, step_routes)
            reached[name] = reach_plainly(embedder, layers, view, shared)
        except SetupError as error:
            errors.setdefault(name, error)
    unreached = next((error for name, error in errors.items() if name not in reached), None)
    return {name: reached[name] for name in settings.layers if name in reached}, unreached


def agreed_error(embedder: Embedder, own: SetupError | None) -> SetupError | None:
    """A collective: this rank's error, if all have one. If only some do, their data is at fault."""
    errors = embedder.runtime.peers.everyone(lambda: own and own.reworded(str(own)))
    if any(errors) and not all(errors):
        rank, error = next((rank, error) for rank, error in enumerate(errors) if error)
        raise own or error.reworded(f"On rank {rank}: {error}")
    return own


def _views_in(raw: Any, reader: Any) -> list[Any]:
    with suppress(UnclearViewsError):
        return list(reader(raw).views)
    return []


def _by_cut_route(
    step_routes: StepRoutes, settings: Settings
) -> list[tuple[CutRoute, list[Layer]]]:
    routes: dict[CutRoute, list[Layer]] = {}
    for name, located in step_routes.located.items():
        if located.route and name in settings.layers:
            routes.setdefault(located.route, []).append(located.layer)
    return list(routes.items())
