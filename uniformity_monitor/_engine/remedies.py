"""Fixes to suggest for a set-up that failed. Each has been run on the batch that failed."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from uniformity_monitor._base.errors import LayerError, SetupError
from uniformity_monitor._capture import roles
from uniformity_monitor._capture.data.batch import Batch
from uniformity_monitor._capture.run.embedder import Embedder
from uniformity_monitor._capture.locate.layers import OWN_OUTPUT, named_layer
from uniformity_monitor._capture.data.layout import Place, possible_inputs
from uniformity_monitor._capture.data.sources import Source
from uniformity_monitor._capture.data.views import count_rows
from uniformity_monitor._engine.rehearsal import choices
from uniformity_monitor._engine.settings import Settings

_TRIED = 12


def for_error(
    error: SetupError,
    embedder: Embedder,
    settings: Settings,
    source: Source | None,
    sample: Batch | None,
) -> str:
    """Sentences to add to the error's message."""

    def takes(view: Any) -> None:
        for layers in choices(settings, embedder.modules, {}).values():
            embedder.reach(layers[0], view)

    advice = ""
    with suppress(Exception), embedder.isolated():
        if isinstance(error, LayerError) and sample is not None:
            view = sample.to(embedder.runtime.device).views[0]
            advice += _other_layers(embedder, view, error.likely)
        if source is not None and "views=" in str(error):
            advice += _other_views(source.first_as_loaded(), takes)
    return advice


def _other_layers(embedder: Embedder, view: Any, likely: Iterable[str]) -> str:
    """A sentence that names values of `layers=` which give rows for the view."""
    modules = embedder.modules
    weighty = [p for p in modules if p and roles.has_parameters(modules[p]) and p.count(".") < 2]

    def works(path: str) -> None:
        embedder.reach(named_layer("", path, modules), view)

    if working := _working(likely, works):
        return " Did you mean " + " or ".join(f'"{path}"' for path in working) + "?"
    paths = [p for p in weighty if not p.rpartition(".")[2].isdigit() or "." not in p]
    working = _working([*sorted(paths, key=lambda path: path.count(".")), OWN_OUTPUT], works)
    return f" Candidates: {', '.join(working)}." if working else ""


def _other_views(raw: Any, works: Callable[[Any], object]) -> str:
    """A sentence that gives a `views=` for each part of the batch that the model takes."""

    def takes(place: Place) -> None:
        works(place.read(raw))

    places = _working(possible_inputs(raw), takes)
    rows = {count_rows(place.read(raw)) for place in places}
    options = [places[:2]] if len(places) > 1 and len(rows) == 1 else []
    options += [[place] for place in places[:3]]
    texts = [f"views=lambda batch: [{', '.join(map(str, each))}]" for each in options]
    return f" The model runs with {', or '.join(texts)}." if texts else ""


def _working(options: Iterable[Any], attempt: Callable[[Any], None]) -> list[Any]:
    found = []
    for option in islice(options, _TRIED):
        with suppress(Exception):
            attempt(option)
            found.append(option)
    return found
