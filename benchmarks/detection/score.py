"""Replay a way of stopping on recorded runs, and count its errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mean, median

from benchmarks.detection.store import Recorded, Recording
from benchmarks.finetune import runs as finetune
from benchmarks.scratch import runs as scratch
from benchmarks.scratch.scripted import scripted_runs
from benchmarks.wide import runs as wide
from uniformity_monitor import Alert, Report
from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor.rules import PartialCollapse, replay
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._verdict import verdict_inputs

_LABELS, _VIEWS = ("knn_accuracy", "knn_balanced_accuracy"), ("alignment", "view_retrieval")
HIDDEN = {
    "two views": _LABELS,
    "one view": (*_LABELS, *_VIEWS),
    "two views and labels": (),
    "one view and labels": _VIEWS,
}
"""The metrics that a monitor cannot measure, by what it is given."""

THRESHOLD_METRICS: dict[str, Callable[[Report], float]] = {
    "output std": lambda report: report.metrics["output_std"],
    "RankMe": lambda report: report.metrics["rankme"],
    "effective rank / d": lambda report: report.metrics["effective_rank"] / report.dim,
}
# Plain thresholds get the rules' own patience and warm-up. EarlyStopping's patience is the same.
_PATIENCE, _WARMUP = 3, 5


@dataclass(frozen=True)
class Outcome:
    """The checks, counted from 0, of a run's fault, first alert and stop. None means never."""

    name: str
    onset: int | None
    warned: int | None
    stopped: int | None
    collapsed: bool = False
    """Whether the fault did collapse the run."""
    ends_green: bool = False
    """Whether the last verdict is healthy, if nothing stops the run."""


@dataclass(frozen=True)
class LearningRates:
    """The errors over a set of runs."""

    healthy: int
    collapsing: int
    collapsed: int
    warned: int
    false_stops: list[str]
    misses: list[str]
    silent: list[str]
    """The runs that did collapse and got no alert."""
    green: list[str]
    delays: list[int]
    """The number of checks from each fault to its stop."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], *, allow_early_stops: bool = False) -> LearningRates:
        """Count the errors. A stop before a run's fault is false, unless `allow_early_stops`."""
        healthy = [o for o in outcomes if o.onset is None]
        collapsed = [o for o in outcomes if o.collapsed]
        stopped = [o for o in outcomes if o.stopped is not None]
        caught = [
            o
            for o in stopped
            if o.onset is not None and (allow_early_stops or o.stopped >= o.onset)
        ]
        return cls(
            healthy=len(healthy),
            collapsing=len(outcomes) - len(healthy),
            collapsed=len(collapsed),
            warned=sum(o.warned is not None for o in healthy),
            false_stops=[o.name for o in stopped if o not in caught],
            misses=[o.name for o in outcomes if o.onset is not None and o.stopped is None],
            silent=[o.name for o in collapsed if o.warned is None],
            green=[o.name for o in collapsed if o.ends_green],
            delays=[o.stopped - o.onset for o in caught],
        )

    @property
    def median_delay(self) -> str:
        return f"{median(self.delays):g}" if self.delays else "-"


def by_the_rules(name: str, reports: Sequence[Report], onset: int | None) -> Outcome:
    """Replay the default rules on one run."""
    history = _checks(reports)
    baseline = None if history is reports else reports[0]
    checks = {report.step: check for check, report in enumerate(history)}
    alerts = replay(history, baseline=baseline)
    stops = [checks[alert.step] for alert in alerts if alert.severity == "critical"]
    verdict = verdict_inputs(alerts, {"projector": Track(history, baseline).history()}).verdict()
    return Outcome(
        name,
        onset,
        warned=checks[alerts[0].step] if alerts else None,
        stopped=min(stops, default=None),
        collapsed=_did_collapse(history, onset),
        ends_green=verdict.status == "healthy",
    )


def by_early_stopping(name: str, reports: Sequence[Report], onset: int | None) -> Outcome:
    """Replay Lightning's EarlyStopping at its defaults, on kNN accuracy or else view retrieval."""
    metric = "knn_accuracy" if "knn_accuracy" in reports[0].metrics else "view_retrieval"
    values = [report.metrics.get(metric, 0) for report in _checks(reports)]
    best = 0
    for check, value in enumerate(values):
        if value > values[best]:
            best = check
        if check - best >= _PATIENCE:
            return Outcome(name, onset, warned=check, stopped=check)
    return Outcome(name, onset, warned=None, stopped=None, ends_green=True)


Judge = Callable[[str, Sequence[Report], int | None], Outcome]
JUDGES: dict[str, Judge] = {"these rules": by_the_rules, "early stopping": by_early_stopping}


def scratch_outcomes(
    recorded: Recorded,
    runs: Sequence[scratch.Run],
    given: str = "two views and labels",
    layer: str = "projector",
) -> list[Outcome]:
    """Replay the default rules on one layer of each run from scratch."""
    outcomes = []
    for run in runs:
        reports = _as_seen(recorded[run.name].layers[layer], given)
        outcomes.append(by_the_rules(run.name, reports, run.onset(_checks(reports))))
    return outcomes


def backbone_outcomes(recorded: Recorded, runs: Sequence[scratch.Run], given: str) -> list[Outcome]:
    """Replay the default rules on each run's backbone, as a layer that only warns."""
    return scratch_outcomes(recorded, runs, given, BACKBONE)


def scripted_outcomes() -> list[Outcome]:
    """Replay the default rules on each scripted history."""
    return [by_the_rules(name, history, script.onset) for name, script, history in scripted_runs()]


def threshold_rates(
    recorded: Recorded, runs: Sequence[scratch.Run], metric: str
) -> dict[float, LearningRates]:
    """Return the rates of a plain threshold on `metric`, at each value that makes a difference."""
    curves = []
    for run in runs:
        history = _checks(recorded[run.name].reports)
        values = [THRESHOLD_METRICS[metric](report) for report in history]
        ends = range(_WARMUP - 1, len(values))
        levels = {end: max(values[end + 1 - _PATIENCE : end + 1]) for end in ends}
        onset = run.onset(history)
        curves.append((run.name, onset, levels, _did_collapse(history, onset)))

    def rates(threshold: float) -> LearningRates:
        found = []
        for name, onset, levels, collapsed in curves:
            stop = next((check for check, level in levels.items() if level < threshold), None)
            green = levels[max(levels)] >= threshold
            found.append(Outcome(name, onset, stop, stop, collapsed, green))
        return LearningRates.of(found)

    return {lowest: rates(lowest) for lowest in sorted({min(c[2].values()) for c in curves})}


def finetune_rates(recorded: Recorded, split: str, judge: Judge) -> tuple[LearningRates, float]:
    """Return the rates on a split's good and lost runs, and the share of the lost steps saved."""
    outcomes, saved = [], []
    for run in finetune.RUNS:
        recording = recorded[run.name]
        label = finetune.label(recording.task_scores)
        if run.split != split or label == "between":
            continue
        onset = finetune.onset(recording.task_scores) if label == "lost" else None
        outcome = replace(judge(run.name, recording.reports, onset), collapsed=label == "lost")
        outcomes.append(outcome)
        if label == "lost":
            last = -1 if outcome.stopped is None else outcome.stopped
            saved.append(1 - _checks(recording.reports)[last].step / finetune.STEPS)
    # A lost fine-tune may be stopped before its task score has crossed the cut-off.
    return LearningRates.of(outcomes, allow_early_stops=True), mean(saved)


def wide_rates(recorded: Recorded, split: str, given: str) -> LearningRates:
    """Return the rates on a split's runs of high rank, for a monitor that is `given` so much."""
    runs = [run for run in wide.RUNS if run.split == split]
    return LearningRates.of(
        [by_the_rules(r.name, _as_seen(recorded[r.name].reports, given), r.onset) for r in runs]
    )


def partial_collapse_alerts(recording: Recording) -> list[Alert]:
    """Replay PartialCollapse alone on each layer of a run."""
    return [
        alert
        for layer, (baseline, *checks) in recording.layers.items()
        for alert in replay(checks, [PartialCollapse()], layer, baseline=baseline)
    ]


def _checks(reports: Sequence[Report]) -> Sequence[Report]:
    """Return the reports without the baseline, which most recordings begin with."""
    return reports[1:] if reports[0].step == 0 else reports


def _as_seen(reports: Sequence[Report], given: str) -> list[Report]:
    """Return the reports without the metrics that a monitor with only `given` cannot measure."""
    return [
        replace(r, metrics={name: v for name, v in r.metrics.items() if name not in HIDDEN[given]})
        for r in reports
    ]


def _did_collapse(history: Sequence[Report], onset: int | None) -> bool:
    """Compare the last check with the last before the fault. This shares no code with the rules."""
    if onset is None:
        return False
    rank, spread = (history[-1].metrics[m] for m in ("centred_effective_rank", "spread"))
    if rank < 2.25 or spread < 0.1:
        return True
    before = history[onset - 1].metrics
    return onset > 0 and (
        rank < before["centred_effective_rank"] / 3 or spread < before["spread"] / 2
    )
