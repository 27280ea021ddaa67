"""What one report shows by itself: derived values, and the patterns that count as collapsed."""

import math
from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import (
    BALANCED,
    BALANCED_ROWS,
    CLASSES,
    COMPARES,
    IGNORES_MEAN,
    IGNORES_SCALE,
    LATENT_DIMS,
    NEEDED_DIMS,
    PAIRS,
    SUPERVISED,
    WEIGHT_SPIKE,
    is_joint,
)
from uniformity_monitor.rules._thresholds import (
    CEILING,
    FEW_DIRECTIONS,
    HEAD_CEILING,
    HIGH_RANK,
    LOW_RANK,
    LOW_RANKME,
    MIN_SAMPLES,
    POINT_SPREAD,
    RANK_FLOOR,
    SMALL_SPREAD,
    SPREAD_FLOOR,
    STANDARD_ERRORS,
    TRAINED_WEIGHTS,
    WIDE_SPREAD,
)

RANK = "centred_effective_rank"
SIZE = "size"
NON_ZERO = "non_zero_share"
CLOSENESS = "closeness"
"""The inverse of the distance between views, so that higher is better for every measure."""
BY_LABELS = (BALANCED, "knn_accuracy")
"""The quality metrics that need labels. Reports in older logs have only the second."""
BY_VIEWS = ("view_retrieval", "pair_retrieval")
QUALITIES = (*BY_LABELS, *BY_VIEWS)
"""In order of precedence. Where labels and views disagree, labels are closer to the task."""
TOKEN_SHARES = {"token_spread": "share_within", "token_dependence": "share_between"}
"""Each token metric, and the name of its value as a share of the larger of the two."""


class OtherModel(Measurement):
    """A baseline that comes from another model's saved embeddings, not from the start of a run."""


def where_measured(baseline: Measurement | None) -> str:
    """Return the words with which a message refers to a value of the baseline."""
    return "in the baseline" if isinstance(baseline, OtherModel) else "at the start"


def count(report: Measurement, metric: str) -> int:
    """Return a metric that is a count, or 0 if the report lacks it."""
    return int(report.metrics.get(metric, 0))


def rows_seen(report: Measurement) -> int:
    """Return the number of rows that the layer gave, usable or not."""
    return report.n_samples + count(report, "zero_rows") + count(report, "non_finite_rows")


def is_measurable(report: Measurement) -> bool:
    """Return whether the report has enough usable rows and columns to show a collapse."""
    return report.n_samples >= MIN_SAMPLES and report.dim > 1


def has_measurable_rank(report: Measurement) -> bool:
    """Return whether the rank is meaningful. Near one point, only CompleteCollapse applies."""
    least = POINT_SPREAD if report.reference.get(IGNORES_MEAN) else SPREAD_FLOOR
    return is_measurable(report) and report.metrics["spread"] >= least


def is_spread_out(report: Measurement) -> bool:
    """Return whether the embeddings differ by a fair share of their length."""
    return is_measurable(report) and report.metrics["spread"] >= SMALL_SPREAD


def only_scores_a_head(report: Measurement) -> bool:
    """Return whether the loss is known to read nothing but the output of a head."""
    return report.reference.get(COMPARES) == 0 and report.reference.get(IGNORES_SCALE) == 0


def has_no_use_for_zero(report: Measurement) -> bool:
    """Return whether the loss is known to tell samples apart, and not classes, by comparing them.

    A head can take zero for one class, for what is normal, or for a sparse code.
    """
    evidence = report.reference
    return bool(evidence.get(COMPARES) or evidence.get(IGNORES_SCALE)) and not is_supervised(report)


def is_zero(report: Measurement) -> bool:
    """Return whether all the rows are zero, or nearly all of a large enough sample."""
    zero, rows = count(report, "zero_rows"), rows_seen(report)
    most = HEAD_CEILING if only_scores_a_head(report) else CEILING
    return 0 < zero == rows or (rows >= MIN_SAMPLES and zero >= most * rows)


def is_point(report: Measurement) -> bool:
    """Return whether all the embeddings are one point."""
    return is_zero(report) or (is_measurable(report) and report.metrics["spread"] < POINT_SPREAD)


def is_mostly_non_finite(report: Measurement) -> bool:
    return 2 * count(report, "non_finite_rows") >= max(rows_seen(report), 1)


def isotropic_rank(report: Measurement) -> float:
    """Return the centred effective rank of isotropic data at the report's N and d."""
    return report.reference.get(RANK, min(report.n_samples, report.dim))


def is_supervised(report: Measurement) -> bool:
    """Where the loss is not known, labels with one view are taken for a classifier's."""
    is_labelled = label_metric(report) is not None and "alignment" not in report.metrics
    return bool(report.reference.get(SUPERVISED, is_labelled))


def is_a_vaes_code(report: Measurement) -> bool:
    return report.reference.get(LATENT_DIMS) == report.dim


def directions_needed(report: Measurement) -> float:
    """Return how many directions the loss needs for these samples, or infinity if unknown."""
    evidence, metric = report.reference, label_metric(report)
    classes = evidence.get(CLASSES, 1 / evidence[metric] if metric else math.inf)
    by_classes = max(classes - 1, 1) if is_supervised(report) else math.inf
    return min(evidence.get(NEEDED_DIMS, math.inf), by_classes)


def scaled_floor(report: Measurement, floor: float) -> float:
    """Return a floor on the rank, lowered if the width, the inputs or the loss allow no more."""
    inputs = report.reference.get("row_perplexity", math.inf) - 1
    room = min(isotropic_rank(report), inputs, directions_needed(report))
    return min(floor, 1 + (room - 1) / 4)


def size(report: Measurement) -> float:
    """Return about how far the embeddings are from their mean, in their own units."""
    return report.metrics.get("mean_norm", 0) * math.sqrt(report.metrics["spread"])


def non_zero_share(report: Measurement) -> float:
    """Return the share of the finite rows that are not zero."""
    return report.n_samples / max(report.n_samples + count(report, "zero_rows"), 1)


def is_paired(report: Measurement) -> bool:
    """Return whether the report has an alignment, and enough spread to compare it with."""
    return "alignment" in report.metrics and is_spread_out(report)


def view_distance(report: Measurement) -> float:
    """Return alignment as a share of the mean squared distance between samples, 2·spread.

    The gap between two towers adds to both alike, and is left out.
    """
    gap = report.metrics.get("modality_gap", 0)
    return max(report.metrics["alignment"] - gap**2, 0) / (2 * report.metrics["spread"])


def are_views_unrelated(report: Measurement) -> bool:
    return is_paired(report) and view_distance(report) > CEILING


def token_shares(report: Measurement) -> dict[str, float]:
    """Return each token metric as a share of the larger, or {} if the tokens are one point."""
    larger = max(report.metrics.get(metric, 0) for metric in TOKEN_SHARES)
    if larger < SPREAD_FLOOR:
        return {}
    return {name: report.metrics[metric] / larger for metric, name in TOKEN_SHARES.items()}


def followed_values(report: Measurement) -> dict[str, float]:
    """Return the report's metrics, with the measures that the rules derive from them."""
    values = {**report.metrics, **token_shares(report), SIZE: size(report)}
    values[NON_ZERO] = non_zero_share(report)
    if is_paired(report):
        values[CLOSENESS] = 1 / max(view_distance(report), 1e-12)
    return values


def normalised_quality(report: Measurement, metric: str, value: float | None = None) -> float:
    """Rescale a quality, by default the report's own, so that chance is 0 and perfect is 1."""
    chance = report.reference.get(metric, 0)
    value = report.metrics.get(metric, chance) if value is None else value
    return (value - chance) / (1 - chance) if chance < 1 else 0.0


def sampling_noise(report: Measurement, metric: str, value: float) -> float:
    """Return how far from `value` sampling noise could put a quality metric."""
    counted = BALANCED_ROWS if metric == BALANCED else PAIRS if metric in BY_VIEWS else ""
    samples = report.reference.get(counted, report.n_samples)
    return STANDARD_ERRORS * math.sqrt(max(value * (1 - value), 0) / max(samples, 1))


def chance_line(report: Measurement, metric: str) -> float:
    """Return the highest value of a quality metric that chance explains."""
    chance = report.reference.get(metric, 0)
    return chance + sampling_noise(report, metric, chance)


def beats_chance(report: Measurement, metric: str, value: float) -> bool:
    """Return whether `value` is so far above chance that losing half of the lead would show."""
    return value - report.reference.get(metric, 0) > 2 * sampling_noise(report, metric, value)


def own_qualities(report: Measurement) -> list[str]:
    """Return the metric by labels and that by views, where they are measured."""
    by_views = "view_retrieval" if "view_retrieval" in report.metrics else None
    return [*filter(None, [label_metric(report), by_views])] if is_measurable(report) else []


def qualities_at_chance(report: Measurement) -> list[str]:
    """Return the quality metrics that chance explains, though it leaves them room to be better."""
    lines = {metric: chance_line(report, metric) for metric in own_qualities(report)}
    return [metric for metric, line in lines.items() if report.metrics[metric] < line < CEILING]


def label_metric(report: Measurement) -> str | None:
    return next((m for m in BY_LABELS if m in report.metrics and m in report.reference), None)


def has_room_for_its_task(report: Measurement) -> bool:
    """Return whether the rank is half of what the classes need, or enough for any small task."""
    metric = label_metric(report)
    classes = 1 / report.reference[metric] if metric else math.inf
    return report.metrics[RANK] >= min((classes - 1) / 2, FEW_DIRECTIONS)


def room_for_spread(report: Measurement) -> float:
    """Return the spread if each class were one point, which is small if one class dominates."""
    return min(2 * (1 - report.reference.get("knn_accuracy", 0)), 1)


def separates_classes(report: Measurement) -> bool:
    """Return whether kNN accuracy is halfway to perfect, with the spread and rank for that."""
    metric = label_metric(report)
    if metric is None or not is_measurable(report) or normalised_quality(report, metric) <= 1 / 2:
        return False
    spread_out = report.metrics["spread"] >= SMALL_SPREAD * room_for_spread(report)
    return spread_out and has_room_for_its_task(report)


def shows_parts(report: Measurement) -> bool:
    """Return whether the parts can be judged. Other rules report a wholly collapsed layer."""
    return "clump_share" in report.metrics and has_measurable_rank(report)


def has_directions(report: Measurement, wanted: float) -> bool:
    """Return whether the rank reaches `wanted`, or three quarters of what the width allows."""
    return report.metrics[RANK] >= min(wanted, 3 / 4 * isotropic_rank(report))


def standard_errors_allowed(parts: int) -> float:
    """Return how many standard errors the worst of so many healthy parts may be off by chance."""
    return STANDARD_ERRORS + math.sqrt(2 * math.log(max(parts, 1)))


def count_latest(
    history: Sequence[Measurement], bad: Callable[[Measurement], bool], most: int
) -> int:
    """Return how many of the latest consecutive checks are bad, up to `most`."""
    return sum(1 for _ in takewhile(bad, islice(reversed(history), most)))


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
    room = min(room, directions_needed(report))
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


def is_pretrained(baseline: Measurement) -> bool:
    """Return whether the weights have been trained and give useful embeddings.

    If the weights were not measured, spread or rank must be too high for an untrained network.
    """
    if not is_measurable(baseline) or looks_collapsed(baseline):
        return False
    scores = [(m, baseline.metrics[m]) for m in QUALITIES if m in baseline.metrics]
    if scores and not any(beats_chance(baseline, *score) for score in scores):
        return False
    if WEIGHT_SPIKE in baseline.reference:
        return baseline.reference[WEIGHT_SPIKE] >= TRAINED_WEIGHTS
    return is_wide(baseline) or baseline.metrics[RANK] >= HIGH_RANK


def is_wide(report: Measurement) -> bool:
    """Return whether the spread is so high that the embeddings share almost no mean."""
    return is_measurable(report) and report.metrics["spread"] >= WIDE_SPREAD
