"""Fixes to suggest for a set-up that failed.

After a step, each has passed the proof of a route. Without one, each has run on the batch.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from uniformity_monitor._core.errors import (
    LayerError,
    SetupError,
    UnclearViewsError,
    UnreachedError,
)
from uniformity_monitor._data.layout import Place, possible_inputs
from uniformity_monitor._data.sources import Source
from uniformity_monitor._data.views import count_rows
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._locate.layers import OWN_OUTPUT, Modules, named_layer
from uniformity_monitor._locate.reaching import reach_plainly
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._session import routing
from uniformity_monitor._session.settings import Settings
from uniformity_monitor._torch import roles

_TRIED = 12

_T = TypeVar("_T")


def after_a_step(
    error: SetupError, tape: Tape, embedder: Embedder, settings: Settings, source: Source
) -> str:
    """A collective: sentences to add to the error's message."""
    if not isinstance(error, LayerError) or settings.pair:
        return ""
    with suppress(Exception):
        batches = routing.batches_for(tape, source, embedder, settings)

        def is_proven(path: str) -> bool:
            step_routes = routing.study(tape, batches, embedder, {path: path})
            return path in step_routes.located and bool(step_routes.located[path].verified)

        return _other_layers(embedder.modules, error.likely, is_proven)
    return ""


def without_a_step(
    error: SetupError, embedder: Embedder, settings: Settings, source: Source
) -> str:
    """The same. No layer is suggested for a tower, which might be the other one."""

    def runs(path: str) -> bool:
        view = source.reader(source.first_as_loaded()).views[0]
        return bool(reach_plainly(embedder, [named_layer("", path, embedder.modules)], view))

    def takes(view: Any) -> bool:
        return routing.reach_all(embedder, settings, StepRoutes(), view)[1] is None

    advice = ""
    with suppress(Exception), embedder.isolated():
        if isinstance(error, LayerError) and not settings.pair:
            advice += _other_layers(embedder.modules, error.likely, runs)
        if isinstance(error, UnclearViewsError | UnreachedError):
            advice += _other_views(source.first_as_loaded(), takes)
    return advice


def _other_layers(modules: Modules, likely: Iterable[str], works: Callable[[str], bool]) -> str:
    """A sentence that names values of `layers=`."""
    if working := _working(likely, works):
        return " Did you mean " + " or ".join(f'"{path}"' for path in working) + "?"
    weighty = [p for p in modules if p and roles.has_parameters(modules[p]) and p.count(".") < 2]
    paths = [p for p in weighty if not p.rpartition(".")[2].isdigit() or "." not in p]
    working = _working([*sorted(paths, key=lambda path: path.count(".")), OWN_OUTPUT], works)
    return f" Candidates: {', '.join(working)}." if working else ""


def _other_views(raw: Any, takes: Callable[[Any], bool]) -> str:
    """A sentence that gives a `views=` for each part of the batch that the model takes."""
    places: list[Place] = _working(possible_inputs(raw), lambda place: takes(place.read(raw)))
    rows = {count_rows(place.read(raw)) for place in places}
    options = [places[:2]] if len(places) > 1 and len(rows) == 1 else []
    options += [[place] for place in places[:3]]
    texts = [f"views=lambda batch: [{', '.join(map(str, each))}]" for each in options]
    return f" The model runs with {', or '.join(texts)}." if texts else ""


def _working(options: Iterable[_T], works: Callable[[_T], bool]) -> list[_T]:
    found = []
    for option in islice(options, _TRIED):
        with suppress(Exception):
            found += [option] if works(option) else []
    return found
