"""Train each case in every way, and count the runs that end as well as their twins."""

import contextlib
import io
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.detection import train
from benchmarks.detection.run import Run
from benchmarks.recovery import loop
from benchmarks.recovery.cases import FAULTS, Case
from benchmarks.recovery.loop import Ending

BLOWN_UP, AS_GOOD = 0.8, 0.95
"""Shares of the twin's score. A case counts if it ends below the first when it is left alone."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    twin: Ending
    endings: Mapping[str, Ending]
    """By the way of dealing with the fault. It is empty if the run did not blow up."""

    def share(self, way: str) -> float:
        return self.endings[way].score / self.twin.score

    def __str__(self) -> str:
        if not self.endings:
            return f"{self.case}: it does not blow up."
        shares = ", ".join(f"{way} {self.share(way):.0%}" for way in self.endings)
        return f"{self.case}: twin {self.twin.score:.3f}, {shares}. {self.endings['recover'].note}"


def outcome_of(case: Case) -> Outcome:
    with contextlib.redirect_stdout(io.StringIO()):
        twin = loop.watched(replace(case, is_twin=True), recover=True)
        alone = loop.left_alone(case)
        if alone.score >= BLOWN_UP * twin.score:
            return Outcome(case, twin, {})
        endings = {
            "recover": loop.watched(case, recover=True),
            # Without a NaN nothing is reloaded.
            "reload": alone if alone.score else loop.reloaded(case),
            "stop": loop.watched(case, stop_on_collapse=True),
            "nothing": alone,
        }
    return Outcome(case, twin, endings)


def table(outcomes: Sequence[Outcome]) -> str:
    blown_up = [each for each in outcomes if each.endings]
    groups = {fault: [each for each in blown_up if each.case.fault == fault] for fault in FAULTS}
    groups |= {
        "from scratch": [each for each in blown_up if not each.case.run.is_finetune],
        "fine-tuned": [each for each in blown_up if each.case.run.is_finetune],
        "all": blown_up,
    }
    ways = list(blown_up[0].endings)
    lines = [f"Runs with {AS_GOOD:.0%} of the twin's score (and the median share):"]
    lines.append(f"{'':14}{'runs':>5}" + "".join(f"{way:>12}" for way in ways))
    for name, group in groups.items():
        shares = ([each.share(way) for each in group] for way in ways if group)
        cells = (f"{sum(s >= AS_GOOD for s in own)} ({median(own):.0%})" for own in shares)
        lines.append(f"{name:14}{len(group):>5}" + "".join(f"{cell:>12}" for cell in cells))
    wrongly = sum(bool(each.twin.retries) for each in outcomes)
    return "\n".join([*lines, f"Twins that were rolled back: {wrongly} of {len(outcomes)}."])


def with_recovery(run: Run) -> Ending:
    """Train a run of the detection benchmark with `recover=True`."""
    task = train.task_of(run)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        tempfile.TemporaryDirectory() as folder,
        loop.monitor_of(task, Path(folder), recover=True) as monitor,
    ):
        train.train(run, task, monitor)
    note = " ".join([*map(str, monitor.recoveries), (monitor.stop_reason or "")[:120]])
    return Ending(train.score(task), len(monitor.recoveries), note)
