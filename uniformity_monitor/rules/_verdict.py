"""The one verdict on a run, which the console, tags, pictures, page and `replay` all give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from uniformity_monitor._core.alert import Alert, without_advice
from uniformity_monitor._core.digits import in_digits
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.message import sentences
from uniformity_monitor._core.metric_table import METRICS, WARNS_ONLY
from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor.rules._counting import Problem
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._outcome import Layer, Outcome, describe, leading_layers, trusted
from uniformity_monitor.rules._snapshot import snapshot_alerts
from uniformity_monitor.rules._standing import standing_alerts, worst_problem
from uniformity_monitor.rules._status import BEST_TO_WORST, UNVERIFIED, Status, status_of
from uniformity_monitor.rules._words import is_tentative, subject_of

_Report = TypeVar("_Report", bound=Measurement)

_ROOT_CAUSES = ("non_finite", "complete_collapse")
"""Either of these alerts explains whatever else is wrong with its layer."""

_COLLAPSES = ("complete_collapse", "dimensional_collapse")

_HEADLINES: Mapping[Status, str] = {
    "healthy": "No collapse detected",
    "cannot_judge": "Cannot judge",
    "warning": "Warning",
    "collapsed": "Collapsed",
}


@dataclass(frozen=True)
class RunVerdict:
    status: Status
    alert: Alert | None
    """The open alert that decides the status. Ties go to a root cause, and then to the first."""
    stop_reason: str | None
    fall: Problem | None = field(default=None, compare=False)
    """The metric that the alert is about, and the value that it fell from."""
    ran_to_end: bool = False
    """Whether `stop_reason` is that of a fit that reached its own end with non-finite weights."""
    outcomes: Sequence[Outcome] = field(default=(), compare=False)

    @property
    def since(self) -> str:
        """When the deciding episode began, if that is known."""
        when = (self.alert.since_epoch, self.alert.since_step) if self.alert else (None, None)
        return "" if when == (None, None) else moment(*when)

    @property
    def headline(self) -> str:
        lasting = self.since and self.status != "cannot_judge"
        return _HEADLINES[self.status] + (f" since {self.since}" if lasting else "")

    @property
    def cause(self) -> str:
        return "possible " * is_tentative(self.alert) + subject_of(self.alert) if self.alert else ""

    @property
    def reason(self) -> str:
        return without_advice(self.alert) if self.alert else self.stop_reason or ""

    @cached_property
    def leading(self) -> list[Layer]:
        alerted = self.alert.layer if self.alert and self.status != "cannot_judge" else None
        return leading_layers(self.outcomes, alerted)

    @property
    def scored(self) -> Outcome | None:
        """The outcome whose quality speaks for the run."""
        return next((each for layer in self.leading for each in layer if each.quality), None)

    @property
    def summary(self) -> str:
        """A sentence on the quality of the leading layer, and the directions that it uses."""
        # Nearly every direction keeps a trace of variance in a collapse, so that count misleads.
        is_collapsing = self.alert and self.alert.rule in _COLLAPSES
        return describe(self.leading, counts_directions=not is_collapsing)

    @property
    def _fallen(self) -> str:
        fall, layer = self.fall, self.alert and self.alert.layer
        now = next((each.report.metrics for each in self.outcomes if each.key == layer), {})
        if fall is None or fall.level is None or fall.metric not in now:
            return ""
        level, value = (in_digits(each) for each in (fall.level, now[fall.metric]))
        return f" ({METRICS[fall.metric].label} fell from {level} to {value})"

    @property
    def title(self) -> str:
        return (
            f"{self.headline}: {self.cause}{self._fallen}." if self.cause else f"{self.headline}."
        )

    def __str__(self) -> str:
        stopped = "The run was stopped." if self.stop_reason and not self.ran_to_end else ""
        return sentences(self.title, stopped, self.summary)


@dataclass(frozen=True)
class VerdictInputs:
    """The alerts, fallen metrics and latest reports from which a verdict is made."""

    alerts: Sequence[Alert] = ()
    """The fit's alerts or, if there was no fit, those of the latest evaluation."""
    standing: Sequence[Alert] = ()
    """The open alerts, and notes on the layers that cannot be judged."""
    falls: Mapping[tuple[str, str], Problem] = field(default_factory=dict)
    """The metric that is at fault, by layer and rule."""
    outcomes: Sequence[Outcome] = ()
    """Where each key stands, unless its values are unverified."""

    def __add__(self, other: "VerdictInputs") -> "VerdictInputs":
        return VerdictInputs(
            [*self.alerts, *other.alerts],
            [*self.standing, *other.standing],
            {**self.falls, **other.falls},
            [*self.outcomes, *other.outcomes],
        )

    def verdict(self, stop_reason: str | None = None, *, ran_to_end: bool = False) -> RunVerdict:
        # Of equal alerts, that of a layer which can stop the run decides.
        further = {each.key for each in self.outcomes if each.report.reference.get(WARNS_ONLY)}
        verdict = run_verdict(sorted(self.standing, key=lambda a: a.layer in further), stop_reason)
        fall = self.falls.get((verdict.alert.layer, verdict.alert.rule)) if verdict.alert else None
        return replace(verdict, fall=fall, ran_to_end=ran_to_end, outcomes=self.outcomes)

    def status_of(self, layer: str) -> Status:
        return run_verdict(alert for alert in self.standing if alert.layer == layer).status


def verdict_inputs(alerts: Iterable[Alert], histories: Mapping[str, History]) -> VerdictInputs:
    """Return the grounds for a verdict, from the alerts and each layer's judged history.

    Rules wait for several checks, so an evaluation is judged alone, as `inspect` judges a file.
    """
    latest = {layer: history[-1] for layer, history in histories.items() if history}
    raised = list(alerts)
    if any(map(is_from_training, latest.values())):
        raised = list(filter(is_from_training, raised))
    else:
        critical = {(a.layer, a.rule) for a in open_alerts(raised) if a.severity == "critical"}
        alone = [a for layer, report in latest.items() for a in snapshot_alerts(layer, report)]
        raised += [alert for alert in alone if (alert.layer, alert.rule) not in critical]
    standing = standing_alerts(raised, histories)
    found = {
        (a.layer, a.rule): worst_problem(histories.get(a.layer, History()), a.rule)
        for a in standing
    }
    falls = {key: fall for key, fall in found.items() if fall}
    outcomes = [Outcome.of(key, histories[key]) for key in latest]
    unverified = [alert.layer for alert in standing if alert.rule == UNVERIFIED]
    return VerdictInputs(raised, standing, falls, trusted(outcomes, unverified))


def has_a_fit(history: Mapping[str, Sequence[Measurement]]) -> bool:
    return any(is_from_training(report) for reports in history.values() for report in reports)


def run_verdict(alerts: Iterable[Alert], stop_reason: str | None = None) -> RunVerdict:
    """Return the verdict that follows from the alerts of all a run's layers and monitors."""
    ongoing = open_alerts(alerts)
    alert = max(ongoing, key=weight_of, default=None)
    status = worst(map(status_of, ongoing), stopped=bool(stop_reason))
    return RunVerdict(status, alert if alert and status_of(alert) == status else None, stop_reason)


def weight_of(alert: Alert) -> tuple[int, bool]:
    return BEST_TO_WORST.index(status_of(alert)), alert.rule in _ROOT_CAUSES


def worst(statuses: Iterable[str], *, stopped: bool) -> Status:
    """Return "collapsed" for a run that was stopped, and otherwise the worst of `statuses`."""
    found = {*statuses, "collapsed" if stopped else "healthy"}
    return next(status for status in reversed(BEST_TO_WORST) if status in found)


def training_reports(reports: Iterable[_Report]) -> list[_Report]:
    """Return a layer's reports from training or, if there are none, all its reports."""
    every = list(reports)
    return list(filter(is_from_training, every)) or every
