"""What the default rules make of a recorded run, and their error rates over many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from uniformity_monitor.report import Report
from uniformity_monitor.rules import replay
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._verdict import grounds

HEADER = (
    "| Runs | False stops | Healthy runs warned | Collapsing runs stopped | Median delay "
    "| Collapsed runs that end green |",
    "|---|---|---|---|---|---|",
)
LABELS, VIEWS = ("knn_accuracy", "knn_balanced_accuracy"), ("alignment", "view_retrieval")


@dataclass(frozen=True)
class Outcome:
    """The checks, from 0, of a run's fault, first alert and stop. None means never."""

    name: str
    onset: int | None
    warned: int | None
    stopped: int | None
    collapsed: bool = False
    """Whether its fault did collapse it."""
    ends_green: bool = False
    """Whether its last verdict is healthy, if nothing stops it."""


@dataclass(frozen=True)
class Rates:
    """The errors over a set of runs, and the checks from each onset to its stop."""

    healthy: int
    collapsing: int
    collapsed: int
    warned: int
    false_stops: list[str]
    misses: list[str]
    silent: list[str]
    """Runs that did collapse, and got no alert."""
    green: list[str]
    delays: list[int]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Rates:
        """A stop before a run's fault is a false stop."""
        healthy = [o for o in outcomes if o.onset is None]
        collapsed = [o for o in outcomes if o.collapsed]
        stops = [(o.name, o.onset, o.stopped) for o in outcomes if o.stopped is not None]
        return cls(
            healthy=len(healthy),
            collapsing=len(outcomes) - len(healthy),
            collapsed=len(collapsed),
            warned=sum(o.warned is not None for o in healthy),
            false_stops=[name for name, onset, stop in stops if onset is None or stop < onset],
            misses=[o.name for o in outcomes if o.onset is not None and o.stopped is None],
            silent=[o.name for o in collapsed if o.warned is None],
            green=[o.name for o in collapsed if o.ends_green],
            delays=[
                stop - onset for _, onset, stop in stops if onset is not None and stop >= onset
            ],
        )

    def row(self, title: str) -> str:
        """One row of the printed table."""
        cells = (
            title,
            len(self.false_stops),
            f"{self.warned} of {self.healthy}",
            f"{len(self.delays)} of {self.collapsing}" if self.collapsing else "-",
            f"{median(self.delays):g}" if self.delays else "-",
            f"{len(self.green)} of {self.collapsed}" if self.collapsed else "-",
        )
        return f"| {' | '.join(map(str, cells))} |"


def checks_of(reports: Sequence[Report]) -> Sequence[Report]:
    """The history, without the baseline that most records begin with."""
    return reports[1:] if reports[0].step == 0 else reports


def judge(name: str, reports: Sequence[Report], onset: int | None) -> Outcome:
    """What the default rules make of one run."""
    history = checks_of(reports)
    baseline = None if history is reports else reports[0]
    checks = {report.step: check for check, report in enumerate(history)}
    alerts = replay(history, baseline=baseline)
    stops = [checks[alert.step] for alert in alerts if alert.severity == "critical"]
    verdict = grounds(alerts, {"projector": Track(history, baseline).history()}).verdict()
    return Outcome(
        name,
        onset,
        warned=checks[alerts[0].step] if alerts else None,
        stopped=min(stops, default=None),
        collapsed=did_collapse(history, onset),
        ends_green=verdict.status == "healthy",
    )


def did_collapse(history: Sequence[Report], onset: int | None) -> bool:
    """By its last check alone, and the last before its fault. It shares no code with the rules."""
    if onset is None:
        return False
    rank, spread = (history[-1].metrics[m] for m in ("centred_effective_rank", "spread"))
    if rank < 2.25 or spread < 0.1:
        return True
    before = history[onset - 1].metrics
    return onset > 0 and (
        rank < before["centred_effective_rank"] / 3 or spread < before["spread"] / 2
    )


def without(reports: Sequence[Report], *metrics: str) -> list[Report]:
    """As a monitor that could not measure these would see the run."""
    return [
        replace(r, metrics={name: v for name, v in r.metrics.items() if name not in metrics})
        for r in reports
    ]
