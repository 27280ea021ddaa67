"""Suggest fixes for a set-up that failed.

With a traced step, each suggestion has a verified route. Without one, each has run on the batch.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from uniformity_monitor._core.errors import LayerError, NoRouteError, SetupError, UnclearViewsError
from uniformity_monitor._data.layout import ViewPath, possible_inputs
from uniformity_monitor._data.views import count_rows
from uniformity_monitor._embed.layer import OWN_OUTPUT, Modules
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.layers import named_layer
from uniformity_monitor._locate.planning import batches_for
from uniformity_monitor._locate.routing import can_run_on, route_by_function
from uniformity_monitor._locate.step_analysis import analyse_step
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._torch import roles

_MAX_TRIES = 12

_T = TypeVar("_T")


def with_remedies(
    error: SetupError, runner: Runner, first: EvalSet, trace: Trace | None = None
) -> SetupError:
    """Return the error with the fixes that were found to work. Call on every rank."""
    if trace:
        advice = _after_a_step(error, runner, first, trace)
    else:
        advice = _without_a_step(error, runner, first)
    return error.with_message(f"{error}{advice}")


def _after_a_step(error: SetupError, runner: Runner, first: EvalSet, trace: Trace) -> str:
    if not isinstance(error, LayerError) or runner.settings.pair:
        return ""
    with suppress(Exception):
        batches = batches_for(trace, first, runner)

        def is_verified(path: str) -> bool:
            located = analyse_step(trace, batches, runner, {path: path}).located
            return path in located and bool(located[path].verified)

        return _other_layers(runner.modules, error.likely, is_verified)
    return ""


def _without_a_step(error: SetupError, runner: Runner, first: EvalSet) -> str:
    def runs(path: str) -> bool:
        view = first.reader(first.first_raw_batch(runner.limit.rows)).views[0]
        return bool(route_by_function(runner, [named_layer("", path, runner.modules)], view))

    advice = ""
    with suppress(Exception), runner.isolated():
        # No layer is suggested for a tower, since it might be the other tower.
        if isinstance(error, LayerError) and not runner.settings.pair:
            advice += _other_layers(runner.modules, error.likely, runs)
        if isinstance(error, UnclearViewsError | NoRouteError):
            raw = first.first_raw_batch(runner.limit.rows)
            advice += _other_views(raw, partial(can_run_on, runner))
    return advice


def _other_layers(modules: Modules, likely: Iterable[str], works: Callable[[str], bool]) -> str:
    """Return a sentence that suggests values of `layers=` that work."""
    if working := _working(likely, works):
        return " Did you mean " + " or ".join(f'"{path}"' for path in working) + "?"
    weighted = [p for p in modules if p and roles.has_parameters(modules[p]) and p.count(".") < 2]
    paths = [p for p in weighted if not p.rpartition(".")[2].isdigit() or "." not in p]
    working = _working([*sorted(paths, key=lambda path: path.count(".")), OWN_OUTPUT], works)
    return f" Candidates: {', '.join(working)}." if working else ""


def _other_views(raw: Any, takes: Callable[[Any], bool]) -> str:
    """Return a sentence that gives a `views=` for each part of the batch that the model takes."""
    places: list[ViewPath] = _working(possible_inputs(raw), lambda place: takes(place.read(raw)))
    rows = {count_rows(place.read(raw)) for place in places}
    options = [places[:2]] if len(places) > 1 and len(rows) == 1 else []
    options += [[place] for place in places[:3]]
    texts = [f"views=lambda batch: [{', '.join(map(str, each))}]" for each in options]
    return f" The model runs with {', or '.join(texts)}." if texts else ""


def _working(options: Iterable[_T], works: Callable[[_T], bool]) -> list[_T]:
    found = []
    for option in islice(options, _MAX_TRIES):
        with suppress(Exception):
            found += [option] if works(option) else []
    return found
