"""The verdict on one matrix, with no history to say where it is heading."""

from uniformity_monitor._measure.table import is_joint
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import _complete as complete
from uniformity_monitor.rules import _dimensional as dimensional
from uniformity_monitor.rules import _misalignment as misalignment
from uniformity_monitor.rules._causes import HIGH_RATE, NO_GUARD, NO_REPULSION, UNPAIRED, advised
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._readings import (
    CENTRE,
    RANK,
    count,
    is_measurable,
    is_narrow_cone,
    is_paired,
    is_point,
    is_spread_out,
    scaled_floor,
    view_distance,
)
from uniformity_monitor.rules._rows import NonFinite, RepeatedRows, TooFewSamples

# A healthy layer of low effective rank keeps a tail of small singular values, which RankMe sees.
_LOW_RANKME = 10.0
_COMPLETE = "complete_collapse", NO_REPULSION, HIGH_RATE
_SHARE_OF_ISOTROPIC_RANKME = 0.1


def snapshot_alerts(layer: str, report: Report) -> list[Alert]:
    return [
        Alert(layer=layer, rule=rule, severity=finding.severity, message=finding.message)
        for rule, finding in diagnose(report)
    ]


def diagnose(report: Report) -> list[tuple[str, Finding]]:
    """Each diagnosis that applies, by its rule's name. A critical one means collapsed."""
    if is_joint(report):
        apart = _misaligned(report)
        return [(misalignment.Misalignment.name, apart)] if apart else []
    found = {
        NonFinite.name: NonFinite(patience=1)([report]),
        complete.CompleteCollapse.name: _complete(report),
        dimensional.DimensionalCollapse.name: _dimensional(report),
        misalignment.Misalignment.name: _misaligned(report),
        RepeatedRows.name: RepeatedRows()([report]),
        TooFewSamples.name: TooFewSamples()([report]),
    }
    return [(name, finding) for name, finding in found.items() if finding]


def _complete(report: Report) -> Finding | None:
    numbers = complete.describe(report)
    if is_point(report):
        return Finding("critical", advised(f"Complete collapse: {numbers}.", *_COMPLETE))
    if (
        not is_measurable(report)
        or not complete.mean_dominates(report)
        or _has_learnt_its_classes(report)
    ):
        return None
    if is_narrow_cone(report):
        return Finding("warning", f"A shared mean dominates: {numbers}. {CENTRE}.")
    if complete.is_swamped(report):
        note = "An untrained network looks the same."
        return Finding("critical", advised(f"Complete collapse: {numbers}. {note}", *_COMPLETE))
    return Finding("warning", f"A shared mean dominates: {numbers}. That is usual after a ReLU.")


def _dimensional(report: Report) -> Finding | None:
    if not is_spread_out(report) or _has_learnt_its_classes(report):
        return None
    message = advised(
        f"Dimensional collapse: {dimensional.describe(report)}.",
        "dimensional_collapse",
        NO_GUARD,
        HIGH_RATE,
    )
    if report.metrics[RANK] < scaled_floor(report, dimensional.DimensionalCollapse.floor):
        return Finding("critical", message)
    isotropic = report.reference.get("rankme", 0)
    if report.metrics["rankme"] < min(_LOW_RANKME, _SHARE_OF_ISOTROPIC_RANKME * isotropic):
        return Finding("critical", message)
    if 2 * (dead := count(report, "dead_dims")) >= report.dim:
        return Finding("warning", f"{dead} of {report.dim} dimensions never vary.")
    return None


def _misaligned(report: Report) -> Finding | None:
    if not is_paired(report) or view_distance(report) <= misalignment.UNRELATED:
        return None
    numbers = misalignment.describe(report)
    return Finding(
        "warning", advised(f"Views are not aligned: {numbers}.", "misalignment", *UNPAIRED)
    )


def _has_learnt_its_classes(report: Report) -> bool:
    """Whether the rows tell their classes apart, in about as many directions as those need."""
    if "knn_accuracy" not in report.metrics or not is_spread_out(report):
        return False
    chance = report.reference["knn_accuracy"]
    enough = report.metrics[RANK] >= (1 / chance - 1) / 2
    return enough and report.metrics["knn_accuracy"] > (1 + chance) / 2
