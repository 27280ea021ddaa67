"""The verdict on one matrix, with no history to say where it is heading."""

from uniformity_monitor.report import Report
from uniformity_monitor.rules import _complete as complete
from uniformity_monitor.rules import _dimensional as dimensional
from uniformity_monitor.rules import _misalignment as misalignment
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._readings import (
    RANK,
    count,
    is_measurable,
    is_paired,
    is_point,
    is_spread_out,
    scaled_floor,
    view_distance,
)
from uniformity_monitor.rules._rows import NonFinite, TooFewSamples

# A healthy layer of low effective rank keeps a tail of small singular values, which RankMe sees.
_LOW_RANKME = 10.0
_SHARE_OF_ISOTROPIC_RANKME = 0.1


def diagnose(report: Report) -> list[tuple[str, Finding]]:
    """Each diagnosis that applies, by its rule's name. A critical one means collapsed."""
    found = {
        NonFinite.name: NonFinite(patience=1)([report]),
        complete.CompleteCollapse.name: _complete(report),
        dimensional.DimensionalCollapse.name: _dimensional(report),
        misalignment.Misalignment.name: _misaligned(report),
        TooFewSamples.name: TooFewSamples()([report]),
    }
    return [(name, finding) for name, finding in found.items() if finding]


def _complete(report: Report) -> Finding | None:
    numbers = complete.describe(report)
    if is_point(report):
        return Finding("critical", f"Complete collapse: {numbers}. {complete.ADVICE}")
    if not is_measurable(report) or not complete.mean_dominates(report):
        return None
    if complete.is_swamped(report):
        note = "An untrained network looks the same."
        return Finding("critical", f"Complete collapse: {numbers}. {note} {complete.ADVICE}")
    return Finding("warning", f"A shared mean dominates: {numbers}. That is usual after a ReLU.")


def _dimensional(report: Report) -> Finding | None:
    if not is_spread_out(report):
        return None
    message = f"Dimensional collapse: {dimensional.describe(report)}. {dimensional.ADVICE}"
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
    return Finding("warning", f"Views are not aligned: {numbers}. {misalignment.ADVICE}")
