"""The patterns that count as collapsed in a single report, whatever its history."""

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import is_joint
from uniformity_monitor.rules._readings import (
    RANK,
    is_measurable,
    is_mostly_non_finite,
    is_point,
    is_spread_out,
    isotropic_rank,
    normalised_quality,
    scaled_floor,
    separates_classes,
)
from uniformity_monitor.rules._thresholds import (
    FEW_DIRECTIONS,
    HIGH_RANK,
    LOW_RANK,
    LOW_RANKME,
    RANK_FLOOR,
    SMALL_SPREAD,
    SPREAD_FLOOR,
)


def mean_dominates(report: Measurement) -> bool:
    """Return whether the mean is most of the embeddings' length, and the effective rank is low."""
    if not is_measurable(report) or is_joint(report) or separates_classes(report):
        return False
    low = report.metrics["effective_rank"] < scaled_floor(report, LOW_RANK)
    return low and report.metrics["spread"] < 1 / 2


def is_narrow_cone(report: Measurement) -> bool:
    """Return whether embeddings with a large mean still differ well, as many encoders' do."""
    narrowest = (
        SPREAD_FLOOR if normalised_quality(report, "view_retrieval") >= 1 / 2 else SMALL_SPREAD / 2
    )
    varied = report.metrics[RANK] >= min(HIGH_RANK, isotropic_rank(report) / 2)
    return varied and report.metrics["spread"] >= narrowest


def is_mostly_mean(report: Measurement) -> bool:
    """Return whether the mean dominates and little else is left, unlike in a post-ReLU layer."""
    if not mean_dominates(report) or is_narrow_cone(report):
        return False
    return not is_spread_out(report) or report.metrics[RANK] < FEW_DIRECTIONS


def is_flat(report: Measurement, floor: float = RANK_FLOOR) -> bool:
    """Return whether the centred rank is below `floor`, and labels do not explain that."""
    low = is_measurable(report) and report.metrics[RANK] < scaled_floor(report, floor)
    return low and not separates_classes(report)


def has_no_tail(report: Measurement) -> bool:
    """Return whether a wide layer uses a few directions, with no tail of small eigenvalues."""
    if not is_spread_out(report) or separates_classes(report):
        return False
    room = min(report.reference.get("rankme", 0), report.reference.get("row_perplexity", 1e9))
    return report.metrics.get("rankme", LOW_RANKME) < min(LOW_RANKME, room / LOW_RANKME)


def looks_collapsed(report: Measurement) -> bool:
    """Return whether `inspect` would call these embeddings collapsed."""
    if is_joint(report):
        return False
    degenerate = is_mostly_non_finite(report) or is_point(report)
    flat = is_spread_out(report) and is_flat(report)
    return degenerate or flat or is_mostly_mean(report) or has_no_tail(report)


def is_clearly_healthy(report: Measurement) -> bool:
    """Return whether the report is far from every collapsed pattern, even without labels."""
    if not is_spread_out(report) or is_joint(report) or looks_collapsed(report):
        return False
    lowest = min(report.metrics["effective_rank"], report.metrics[RANK])
    return lowest >= scaled_floor(report, LOW_RANK)
