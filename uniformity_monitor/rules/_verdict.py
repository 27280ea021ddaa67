"""The one verdict on a run, which the console, tags, pictures, page and `replay` all give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from uniformity_monitor._base.moments import is_dated, moment
from uniformity_monitor._measure.table import METRICS
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._causes import without_causes
from uniformity_monitor.rules._course import QUALITIES
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._snapshot import snapshot_alerts
from uniformity_monitor.rules._status import BEST_TO_WORST, Status, status_of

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
    """The open alert that decides it. Of equals, that of the rule that fired first."""
    stop_reason: str | None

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
        return f"{self.alert.rule} in {self.alert.layer}" if self.alert else ""

    @property
    def reason(self) -> str:
        return without_causes(self.alert.message) if self.alert else self.stop_reason or ""

    def __str__(self) -> str:
        stopped = " The run was stopped." if self.stop_reason else ""
        return self.headline + (f": {self.cause}." if self.cause else ".") + stopped


def grounds(alerts: Iterable[Alert], history: Mapping[str, Sequence[Report]]) -> list[Alert]:
    """The alerts that a verdict rests on: a fit's, or with no fit those of the latest evaluation.

    Rules wait for several checks, so one evaluation is judged alone, as `inspect` judges a file.
    """
    if has_a_fit(history):
        return list(filter(is_dated, alerts))
    raised = list(alerts)
    critical = {(a.layer, a.rule) for a in open_alerts(raised) if a.severity == "critical"}
    latest = {layer: reports[-1] for layer, reports in history.items() if reports}
    alone = [alert for layer, report in latest.items() for alert in snapshot_alerts(layer, report)]
    return raised + [alert for alert in alone if (alert.layer, alert.rule) not in critical]


def has_a_fit(history: Mapping[str, Sequence[Report]]) -> bool:
    return any(is_dated(report) for reports in history.values() for report in reports)


def run_verdict(alerts: Iterable[Alert], stop_reason: str | None = None) -> RunVerdict:
    """From the alerts of all a run's layers and monitors."""
    ongoing = open_alerts(alerts)
    alert = max(ongoing, key=lambda each: BEST_TO_WORST.index(status_of(each)), default=None)
    status = worst(map(status_of, ongoing), stopped=bool(stop_reason))
    return RunVerdict(status, alert if alert and status_of(alert) == status else None, stop_reason)


def worst(statuses: Iterable[str], *, stopped: bool) -> Status:
    """A run that was stopped has collapsed. Otherwise it is as its worst layer is."""
    found = {*statuses, "collapsed" if stopped else "healthy"}
    return next(status for status in reversed(BEST_TO_WORST) if status in found)


def of_the_fit(reports: Iterable[Report]) -> list[Report]:
    """A layer's checks in training, or its evaluations if it has had no other."""
    every = list(reports)
    return list(filter(is_dated, every)) or every


@dataclass(frozen=True)
class Quality:
    """How useful a layer is now, beside how useful it was before training."""

    metric: str
    now: float
    start: float | None

    @staticmethod
    def of(report: Report, baseline: Report | None) -> "Quality | None":
        metric = next((name for name in QUALITIES if name in report.metrics), None)
        if metric is None:
            return None
        start = baseline.metrics.get(metric) if baseline else None
        return Quality(metric, report.metrics[metric], start)

    @property
    def label(self) -> str:
        return METRICS[self.metric].label

    @property
    def change(self) -> str:
        return ("" if self.start is None else f"{self.start:.3f} → ") + f"{self.now:.3f}"


def layer_status(layer: str, alerts: Iterable[Alert]) -> Status:
    """The status of `layer` alone after all of `alerts`."""
    return run_verdict(alert for alert in alerts if alert.layer == layer).status
