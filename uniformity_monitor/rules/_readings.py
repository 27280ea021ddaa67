"""What one report says, in the terms that the rules share."""

from uniformity_monitor.report import Report

RANK = "centred_effective_rank"

MIN_SAMPLES = 32
"""Fewer usable rows than this cannot show a rank."""

SMALL_SPREAD = 0.1
"""Below this, rows are mostly their mean, as an untrained network's are."""

_POINT_SPREAD = 1e-7
_MOSTLY_ZERO = 0.9
_SHARE_OF_ISOTROPIC = 0.25


def count(report: Report, metric: str) -> int:
    """One of a report's counts."""
    return int(report.metrics.get(metric, 0))


def rows_seen(report: Report) -> int:
    """The rows that the layer gave, usable or not."""
    return report.n_samples + count(report, "zero_rows") + count(report, "non_finite_rows")


def is_measurable(report: Report) -> bool:
    """Whether the report has enough usable rows, and columns, to show a collapse."""
    return report.n_samples >= MIN_SAMPLES and report.dim > 1


def is_spread_out(report: Report) -> bool:
    """Whether the rows differ enough for the shape of their differences to matter."""
    return is_measurable(report) and report.metrics["spread"] >= SMALL_SPREAD


def is_zero(report: Report) -> bool:
    """Whether all the rows are zero, or nearly all of enough rows."""
    zero, rows = count(report, "zero_rows"), rows_seen(report)
    return 0 < zero == rows or (rows >= MIN_SAMPLES and zero >= _MOSTLY_ZERO * rows)


def is_point(report: Report) -> bool:
    """Whether the rows are one point, up to rounding."""
    return is_zero(report) or (is_measurable(report) and report.metrics["spread"] < _POINT_SPREAD)


def isotropic_rank(report: Report) -> float:
    """The centred effective rank of isotropic data at the report's N and d."""
    return report.reference.get(RANK, min(report.n_samples, report.dim))


def scaled_floor(report: Report, floor: float) -> float:
    """A floor on rank, lowered for a layer so narrow that healthy output would be near it."""
    return min(floor, 1 + _SHARE_OF_ISOTROPIC * (isotropic_rank(report) - 1))


def warning_share(fall: float, margin: float) -> float:
    """The share of a level at which a warning comes: above `fall`, but clear of the level."""
    return min(margin * fall, max(fall, 0.9))


def is_paired(report: Report) -> bool:
    """Whether the report has an alignment, and enough spread to compare it with."""
    return "alignment" in report.metrics and is_spread_out(report)


def view_distance(report: Report) -> float:
    """Alignment as a share of the mean squared distance between samples, which is 2·spread."""
    return report.metrics["alignment"] / (2 * report.metrics["spread"])
