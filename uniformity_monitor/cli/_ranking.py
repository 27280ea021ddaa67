"""The order of runs, with no labels: collapsed ones last, and then by one metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from uniformity_monitor._base.moments import moment
from uniformity_monitor._measure.table import METRICS
from uniformity_monitor.cli._runs import LoggedRun
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._status import Status, layer_status, worst_open_alert


@dataclass(frozen=True)
class Standing:
    """One layer of one run, at its latest check."""

    run: LoggedRun
    layer: str

    @property
    def reports(self) -> list[Report]:
        return self.run.log.history[self.layer]

    @property
    def latest(self) -> Report:
        return self.reports[-1]

    @property
    def alerts(self) -> list[Alert]:
        return [alert for alert in self.run.log.alerts if alert.layer == self.layer]

    @property
    def status(self) -> Status:
        """A run that was stopped has collapsed, even if that was in another layer."""
        return "collapsed" if self.run.log.stop_reason else layer_status(self.layer, self.alerts)

    @property
    def since(self) -> str:
        """When the open alert's episode began, or "" if there is none."""
        alert = worst_open_alert(self.layer, self.alerts)
        if alert is None or (alert.since_epoch is None and alert.since_step is None):
            return ""
        return moment(alert.since_epoch, alert.since_step)


def rank(runs: Sequence[LoggedRun], layer: str | None, metric: str) -> list[Standing]:
    """The runs from best to worst. Ties stay in the order given."""

    def position(standing: Standing) -> tuple[bool, bool, float]:
        value = standing.latest.metrics.get(metric, math.nan)
        badness = -value if METRICS[metric].better == "higher" else value
        return (
            standing.status == "collapsed",
            standing.status == "cannot_judge",
            math.inf if math.isnan(badness) else badness,
        )

    return sorted(map(Standing, runs, _layers(runs, layer)), key=position)


def caveats(standings: Sequence[Standing]) -> list[str]:
    """Each way in which the runs are not like for like."""
    differences: dict[str, set[object]] = {
        "measured at different layers": {s.layer for s in standings},
        "of different widths, and a wider one has room for more rank": {
            s.latest.dim for s in standings
        },
        "measured on different numbers of samples, and fewer samples look more collapsed": {
            s.latest.n_samples for s in standings
        },
        "compared at different steps": {
            s.latest.step for s in standings if s.status != "collapsed"
        },
    }
    return [f"The runs are {how}." for how, values in differences.items() if len(values) > 1]


def _layers(runs: Sequence[LoggedRun], layer: str | None) -> list[str]:
    """The layer of each run: the one asked for, or a shared one, or else each run's own."""
    if layer is not None:
        for run in runs:
            run.require_layer(layer)
        return [layer] * len(runs)
    shared = [name for name in runs[0].log.history if all(name in r.log.history for r in runs)]
    return [min(shared or run.log.history, key=_preference) for run in runs]


def _preference(layer: str) -> tuple[bool, bool]:
    return layer.endswith("_train"), not layer.startswith("projector")
