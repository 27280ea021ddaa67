"""Ranks runs by quality or by another metric, with the collapsed runs last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor.cli._runs import LoggedRun
from uniformity_monitor.report import Report
from uniformity_monitor.rules._status import Status
from uniformity_monitor.rules._verdict import Quality, training_reports


@dataclass(frozen=True)
class RankedRun:
    """A run at its latest check, and the layer by which it is compared."""

    run: LoggedRun
    layer: str

    @cached_property
    def checks(self) -> dict[str, list[Report]]:
        """Each layer's checks in the fit, with the compared layer first."""
        history = self.run.log.history
        return {
            name: training_reports(history[name]) for name in dict.fromkeys([self.layer, *history])
        }

    @property
    def evaluations(self) -> list[tuple[str, Report]]:
        """The reports of standalone evaluations, if the run also has a fit."""
        return [
            (name, report)
            for name, reports in self.run.log.history.items()
            for report in reports
            if not is_from_training(report) and self.run.fitted
        ]

    @property
    def reports(self) -> list[Report]:
        return self.checks[self.layer]

    @property
    def latest(self) -> Report:
        return self.reports[-1]

    @property
    def status(self) -> Status:
        return self.run.verdict.status

    @property
    def quality(self) -> Quality | None:
        return Quality.of(self.latest, self.run.log.baseline.get(self.layer))


def rank(runs: Sequence[LoggedRun], layer: str | None, metric: str | None) -> list[RankedRun]:
    """Return the runs from best to worst. Ties stay in the order given."""
    standings = list(map(RankedRun, runs, _layers(runs, layer)))
    by = metric or default_metric(standings)

    def position(standing: RankedRun) -> tuple[bool, bool, float]:
        value = standing.latest.metrics.get(by, math.nan)
        badness = -value if METRICS[by].better == "higher" else value
        return (
            standing.status == "collapsed",
            standing.status == "cannot_judge",
            math.inf if math.isnan(badness) else badness,
        )

    return sorted(standings, key=position)


def default_metric(standings: Sequence[RankedRun]) -> str:
    """Return the quality metric that all usable runs had from the start, or effective_rank."""
    found = [s.quality for s in standings if s.latest.n_samples]
    names = {each.metric if each and each.start is not None else None for each in found}
    return (len(names) == 1 and names.pop()) or "effective_rank"


def caveats(standings: Sequence[RankedRun]) -> list[str]:
    """Return a sentence for each difference that makes the runs hard to compare."""
    differences: dict[str, set[object]] = {
        "measured at different layers": {s.layer for s in standings},
        "of different widths, and a wider one has room for more rank": {
            s.latest.dim for s in standings
        },
        "measured on different numbers of samples, and fewer samples look more collapsed": {
            s.latest.n_samples for s in standings if s.latest.n_samples
        },
        "compared at different steps": {
            s.latest.step for s in standings if s.status != "collapsed"
        },
    }
    return [f"The runs are {how}." for how, values in differences.items() if len(values) > 1]


def _layers(runs: Sequence[LoggedRun], layer: str | None) -> list[str]:
    """Return each run's layer: the one asked for, or else a shared one, or else its own."""
    if layer is not None:
        for run in runs:
            run.require_layer(layer)
        return [layer] * len(runs)
    shared = [name for name in runs[0].log.history if all(name in r.log.history for r in runs)]
    return [min(shared or run.log.history, key=_preference) for run in runs]


def _preference(layer: str) -> tuple[bool, bool]:
    return layer.endswith("_train"), not layer.startswith("projector")
