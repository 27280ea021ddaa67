"""python -m benchmarks.causes tune|test [WORD...]: train those runs, and score their diagnoses."""

import contextlib
import io
import sys
from collections.abc import Sequence

from benchmarks.causes import images, texts
from benchmarks.causes.runs import CAUSES, TEXT_MODELS, Outcome, Run, runs_of


def outcome_of(run: Run) -> Outcome:
    with contextlib.redirect_stdout(io.StringIO()):
        monitor, places = (texts if run.model in TEXT_MODELS else images).train(run)
    if (found := monitor.diagnosis) is None:
        return Outcome(run, False, None, None, places, monitor.status)
    return Outcome(run, True, next(iter(found.causes), None), found.module, places, str(found))


def mark_of(outcome: Outcome) -> str:
    if not outcome.has_an_episode:
        return "no alert"
    if outcome.cause is None:
        return "unknown"
    return "right" if outcome.cause == CAUSES[outcome.run.fault] else "wrong"


def score(outcomes: Sequence[Outcome]) -> str:
    marks = list(map(mark_of, outcomes))
    counts = [f"{mark}: {marks.count(mark)}" for mark in ("right", "wrong", "unknown", "no alert")]
    placed = [each for each in outcomes if each.places and each.has_an_episode]
    found = sum(each.module in each.places for each in placed)
    return (
        f"{len(marks)} runs. {', '.join(counts)}. The module is right in {found} of {len(placed)}."
    )


if __name__ == "__main__":
    half, *words = sys.argv[1:] or ["test"]
    outcomes = []
    for run in runs_of(half):
        if not words or any(word in str(run) for word in words):
            outcomes.append(outcome := outcome_of(run))
            place = f" (is in {outcome.places[0]})" if outcome.places else ""
            print(f"{mark_of(outcome):8} {run}{place}: {outcome.text}", flush=True)
    print(score(outcomes))
