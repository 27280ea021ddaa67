"""What one report says, in the terms that the rules share."""

import math
from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from uniformity_monitor._measure.table import PAIRS, WEIGHT_SPIKE
from uniformity_monitor.report import Report

RANK = "centred_effective_rank"

MIN_SAMPLES = 32
"""Fewer usable rows than this cannot show a rank."""

SMALL_SPREAD = 0.1
"""Below this, rows are mostly their mean, as an untrained network's are."""

CENTRE = "Its rows are still told apart, so subtract their mean before you compare them by cosine"

_WIDE_SPREAD, _NARROWEST = 0.5, 0.05
_BEYOND_RANDOM, _STRUCTURED = 0.85, 1.15
_FEW, _MANY = 8.0, 25.0
_WELL_RETRIEVED = 0.5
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
    """Alignment as a share of the mean squared distance between samples, which is 2·spread.

    The gap between two towers adds to both alike, and is left out.
    """
    gap = report.metrics.get("modality_gap", 0)
    return (report.metrics["alignment"] - gap**2) / (2 * report.metrics["spread"])


def sampling_noise(quality: float, report: Report) -> float:
    """Two standard errors of a mean of values from 0 to 1."""
    samples = report.reference.get(PAIRS, report.n_samples)
    return 2 * math.sqrt(max(quality * (1 - quality), 0) / max(samples, 1))


def looks_trained(report: Report) -> bool:
    """Whether a baseline is a pretrained network's. A random one's rows are mostly their mean."""
    if not is_spread_out(report):
        return False
    spread, rank = report.metrics["spread"], report.metrics[RANK]
    scores = [
        (report.metrics[m], report.reference[m])
        for m in ("knn_accuracy", "view_retrieval")
        if m in report.metrics and m in report.reference
    ]
    useless = bool(scores) and all(q - chance < sampling_noise(q, report) for q, chance in scores)
    # On standardised features a random network is well spread too, and only its weights tell.
    if spread < _BEYOND_RANDOM and report.reference.get(WEIGHT_SPIKE, math.inf) < _STRUCTURED:
        return False
    wide = spread >= _WIDE_SPREAD and rank >= min(_FEW, isotropic_rank(report) / 2)
    return not useless and (wide or rank >= _MANY)


def is_narrow_cone(report: Report) -> bool:
    """Whether rows that share a large mean are still well told apart, as many encoders' are."""
    spread, rank = report.metrics["spread"], report.metrics[RANK]
    found = report.metrics.get("view_retrieval", 0) >= _WELL_RETRIEVED and spread >= _NARROWEST / 10
    return rank >= min(_MANY, isotropic_rank(report) / 2) and (spread >= _NARROWEST or found)


def latest(history: Sequence[Report], bad: Callable[[Report], bool], most: int) -> int:
    """How many of the latest checks in a row are bad, counting no further than `most`."""
    return sum(1 for _ in takewhile(bad, islice(reversed(history), most)))
