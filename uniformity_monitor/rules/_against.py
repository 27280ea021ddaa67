"""Judge a matrix of embeddings against an earlier matrix of the same samples."""

import math
from dataclasses import replace

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import WEIGHT_SPIKE
from uniformity_monitor.rules._advice import facts_of
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._partial import PartialCollapse
from uniformity_monitor.rules._quality import keeps_pretrained_quality
from uniformity_monitor.rules._readings import (
    RANK,
    OtherModel,
    count,
    is_measurable,
    isotropic_rank,
    rows_seen,
)
from uniformity_monitor.rules._rows import NonFinite, RepeatedRows
from uniformity_monitor.rules._run_state import run_state
from uniformity_monitor.rules._snapshot import snapshot_alerts
from uniformity_monitor.rules._status import NOT_CHECKED
from uniformity_monitor.rules._table import CompleteCollapse, Degraded, DimensionalCollapse
from uniformity_monitor.rules._thresholds import CLUMP_SHARE, PATIENCE
from uniformity_monitor.rules._unused import ACTIVE, UnusedDirections, has_unused_directions

_LOST_ROWS = (
    (NonFinite.name, "non_finite_rows", "hold NaN or infinity"),
    (RepeatedRows.name, "zero_rows", "are zero"),
)
"""Metrics of quality and shape leave out such rows, so the rows are counted instead."""


def alerts_against(layer: str, report: Measurement, baseline: Measurement) -> list[Alert]:
    """Return the alerts of a fine-tune that began at `baseline` and has stayed at `report`."""
    checks = range(1, PATIENCE + 1)
    history = History(
        (replace(report, epoch=n) for n in checks), _as_pretrained_baseline(baseline, report)
    )
    rules = Degraded(), CompleteCollapse(), DimensionalCollapse(), PartialCollapse()
    alerts = {alert.rule: alert for alert in snapshot_alerts(layer, report)}
    if not has_unused_directions(report, count(baseline, ACTIVE)):
        # It has about as many directions as the baseline, whatever its own width would allow.
        alerts.pop(UnusedDirections.name, None)
    run = run_state(history)
    for rule in rules:
        found, alone = rule(history), alerts.get(rule.name)
        # A report that is collapsed on its own stays critical, unless quality has held.
        stands = alone and alone.severity == "critical" and not keeps_pretrained_quality(run)
        if found and (found.severity == "critical" or not stands):
            message = facts_of(found)
            alerts[rule.name] = Alert(
                layer=layer, rule=rule.name, severity=found.severity, message=message
            )
    for name, metric, kind in _LOST_ROWS:
        now, before = count(report, metric), count(baseline, metric)
        if now - before >= CLUMP_SHARE * rows_seen(report):
            message = (
                f"{now} of {rows_seen(report)} embeddings {kind}, and {before} in the baseline."
            )
            alerts[name] = Alert(layer=layer, rule=name, severity="critical", message=message)
    if not alerts and not is_measurable(baseline):
        reason = (
            f"The baseline has {baseline.n_samples} usable embeddings, too few to compare with."
        )
        return [Alert(layer=layer, rule=NOT_CHECKED, severity="warning", message=reason)]
    return list(alerts.values())


def _as_pretrained_baseline(baseline: Measurement, report: Measurement) -> Measurement:
    """Adjust the baseline, since another model need not match its scale or exceed its own width."""
    adjusted = {
        "mean_norm": report.metrics["mean_norm"],
        RANK: min(baseline.metrics[RANK], max(isotropic_rank(report), 1)),
    }
    reference = {**baseline.reference, WEIGHT_SPIKE: math.inf}
    start = replace(
        baseline, epoch=0, metrics={**baseline.metrics, **adjusted}, reference=reference
    )
    return OtherModel(**vars(start))
