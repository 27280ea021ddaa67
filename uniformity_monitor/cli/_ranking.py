"""Ranks runs by quality or by another metric, with the collapsed runs last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import (
    METRICS,
    directions_used,
    is_joint,
    with_loss_as_a_metric,
)
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._runs import LoggedRun
from uniformity_monitor.report import Report
from uniformity_monitor.rules._outcome import SHOWN_QUALITIES, Quality, backbone_key
from uniformity_monitor.rules._readings import QUALITIES
from uniformity_monitor.rules._status import Status
from uniformity_monitor.rules._verdict import training_reports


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
            name: list(map(with_loss_as_a_metric, training_reports(history[name])))
            for name in dict.fromkeys([self.layer, *history])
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
    def baseline(self) -> Measurement | None:
        """The report from before training, if the latest check can be compared with it."""
        return self.run.histories[self.layer].baseline

    @property
    def directions(self) -> str:
        return directions_used(self.latest)

    def trend(self, metric: str) -> str:
        """Return "better", "worse" or "within noise", or "" if that cannot be said of `metric`."""
        quality = Quality.of(self.latest, self.baseline, [metric]) if metric in QUALITIES else None
        return (quality.trend or "").replace("_", " ") if quality else ""


def rank(runs: Sequence[LoggedRun], layer: str | None, metric: str | None) -> list[RankedRun]:
    """Return the runs from best to worst. Ties stay in the order given."""
    backbones = _backbones(runs, metric) if layer is None else []
    standings = backbones or list(map(RankedRun, runs, _layers(runs, layer)))
    by = metric or default_metric(standings)
    usable = [s.latest.metrics for s in standings if s.latest.n_samples]
    if usable and not any(by in each for each in usable):
        raise BadInput(f"No run has measured {by}, which needs {METRICS[by].needs}.")

    def position(standing: RankedRun) -> tuple[bool, bool, float]:
        value = standing.latest.metrics.get(by, math.nan)
        badness = -value if METRICS[by].better == "higher" else value
        return (
            standing.status == "collapsed",
            standing.status == "cannot_judge",
            math.inf if math.isnan(badness) else badness,
        )

    return sorted(standings, key=position)


def at_the_damaged_layer(standings: Sequence[RankedRun]) -> Sequence[RankedRun]:
    """Return the runs at the layer that has collapsed in one of them, if all have that layer."""
    alerts = (s.run.verdict.alert for s in standings if s.status == "collapsed")
    for layer in (alert.layer for alert in alerts if alert):
        found = (s.run.log.history.get(layer) for s in standings)
        if all(reports and not is_joint(reports[-1]) for reports in found):
            return [RankedRun(s.run, layer) for s in standings]
    return standings


def default_metric(standings: Sequence[RankedRun]) -> str:
    """Return the first quality metric that all usable runs have, or effective_rank."""
    return _shared(standings, SHOWN_QUALITIES) or "effective_rank"


def ranked_by(standings: Sequence[RankedRun], metric: str) -> str:
    """Return words such as "the kNN accuracy of backbone at the latest check, highest first"."""
    layers, info = dict.fromkeys(s.layer for s in standings), METRICS[metric]
    first = "highest" if info.better == "higher" else "lowest"
    return f"the {info.label} of {' or '.join(layers)} at the latest check, {first} first"


def why_not_the_backbone(standings: Sequence[RankedRun], metric: str | None) -> list[str]:
    """Return a sentence if runs that lack a backbone keep the others from being ranked by it."""
    runs = [s.run for s in standings]
    lacking = [run.name for run in runs if not _backbones([run], metric)]
    if not 0 < len(lacking) < len(runs) or _backbones(runs, metric):
        return []
    return [
        f"The runs are not ranked by their backbones, since {listing(lacking, 3)} logged no "
        "quality for one."
    ]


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


def _shared(standings: Sequence[RankedRun], metrics: Sequence[str]) -> str | None:
    """Return the first of the metrics that every run with usable rows has."""
    usable = [s.latest.metrics for s in standings if s.latest.n_samples]
    return next((m for m in metrics if usable and all(m in each for each in usable)), None)


def _backbones(runs: Sequence[LoggedRun], metric: str | None) -> list[RankedRun]:
    """Return the runs at their backbones, if those can all be ranked by quality, or else []."""
    keys = [backbone_key(each.key for each in run.verdict.outcomes) for run in runs]
    found = [RankedRun(run, key) for run, key in zip(runs, keys, strict=True) if key]
    qualities = SHOWN_QUALITIES if metric is None else [m for m in QUALITIES if m == metric]
    return found if len(found) == len(runs) and _shared(found, qualities) else []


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
