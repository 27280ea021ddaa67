"""Detect collapse in a part of the embeddings: some classes, a clump or the tokens."""

import math
from collections.abc import Mapping

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import DIFFERENT_INPUTS, REST_CLUMPED, TIGHT_CLUMP
from uniformity_monitor._core.moments import is_dated
from uniformity_monitor._core.parts import Recall
from uniformity_monitor.rules._conditions import Problem
from uniformity_monitor.rules._readings import (
    RANK,
    TOKEN_SHARES,
    count,
    has_measurable_rank,
    is_measurable,
    isotropic_rank,
    rows_seen,
    token_shares,
    where_measured,
)
from uniformity_monitor.rules._shapes import looks_collapsed
from uniformity_monitor.rules._thresholds import (
    CLUMP_SHARE,
    HIGH_RANK,
    LARGE_CHANGE,
    MIN_SAMPLES,
    PART_LEFT,
    QUALITY_LOST,
    RANK_LEFT,
    REPEATED_SHARE,
    SPREAD_FLOOR,
    STANDARD_ERRORS,
)

_PAD = "pooling a padding position, as with left padding or a causal model's first token"
_CLUMP_CHECKS = _PAD, "inputs that the tokenizer does not know", "units that have died for them"
_MERGE_CHECKS = "classes that training lacks or mislabels", "augmentations that hide the difference"
_TOKEN_CHECKS = {
    "token_spread": (
        "too many rounds of attention or message passing without a skip connection",
        "a loss on the pooled row alone, which may be all that you need",
    ),
    "token_dependence": ("position embeddings that outweigh the content", "a dead input layer"),
}
_TOKEN_WORDS = {
    "token_spread": "a sample's tokens have become alike",
    "token_dependence": "tokens follow their position, and hardly depend on the sample",
}


def shows_parts(report: Measurement) -> bool:
    """Return whether the parts can be judged. Other rules report a wholly collapsed layer."""
    return "clump_share" in report.metrics and has_measurable_rank(report)


def has_directions(report: Measurement, wanted: float) -> bool:
    """Return whether the rank reaches `wanted`, or three quarters of what the width allows."""
    return report.metrics[RANK] >= min(wanted, 3 / 4 * isotropic_rank(report))


def standard_errors_allowed(parts: int) -> float:
    """Return how many standard errors the worst of so many healthy parts may be off by chance."""
    return STANDARD_ERRORS + math.sqrt(2 * math.log(max(parts, 1)))


def clump_in(report: Measurement, start: Measurement | None, *, was_warned: bool) -> Problem | None:
    """Detect a tenth of the embeddings in one place, while the others form no such clumps."""
    if not shows_parts(report):
        return None
    clump, point = report.metrics["clump_share"], report.metrics["point_share"]
    rows = report.reference.get(DIFFERENT_INPUTS, report.n_samples)
    line = max(CLUMP_SHARE / (LARGE_CHANGE if was_warned else 1), MIN_SAMPLES / 4 / rows)
    # In a fit, rows of unknown inputs are tokens or training samples, which may rightly be equal.
    must_differ = DIFFERENT_INPUTS in report.reference or not is_dated(report)
    zero, seen = count(report, "zero_rows"), rows_seen(report)
    # A larger share is reported by `repeated_rows`.
    if must_differ and line <= zero / seen < REPEATED_SHARE:
        description = f"{zero} of {seen} rows are zero"
        return Problem("zero_rows", description, is_severe=False, to_check=_CLUMP_CHECKS[::-1])
    # A classifier's rows all lie in clumps, and a quantiser's all repeat.
    stands_out = report.reference.get(REST_CLUMPED, 0) < CLUMP_SHARE / 4
    is_continuous = report.metrics["distinct_rows"] >= (1 - clump) * rows / 2
    if clump < line or not (stands_out and is_continuous):
        return None
    if point >= line and must_differ:
        whose = "different inputs" if DIFFERENT_INPUTS in report.reference else "rows"
        description = (
            f"{1 + point * (rows - 1):.0f} of {rows:.0f} {whose} are one and the same vector"
        )
        return Problem("point_share", description, is_severe=False, to_check=_CLUMP_CHECKS)
    before = start.metrics.get("clump_share", 1) if start else 1
    # In a few directions, a kind of sample that the model has learnt lies nearly as close.
    is_unnatural = has_directions(report, (1 - clump) * HIGH_RANK)
    if clump < 2 * before or not (is_unnatural or report.reference.get(TIGHT_CLUMP, 0) >= line):
        return None
    description = (
        f"{clump:.0%} of the rows have drawn into one clump, where the largest held {before:.0%} "
        f"{where_measured(start)}"
    )
    return Problem("clump_share", description, is_severe=False, to_check=_CLUMP_CHECKS[::-1])


def merged_classes_in(
    report: Measurement, levels: Mapping[int, float], *, was_warned: bool
) -> Problem | None:
    """Detect classes that were separated and lost a third of their recall, if most did not."""
    if not shows_parts(report) or looks_collapsed(report):
        return None
    left = 1 - RANK_LEFT / (2 if was_warned else 1)

    def has_merged(recall: Recall) -> bool:
        level = levels.get(recall.label, 0)
        middle = (level + recall.value) / 2
        noise = standard_errors_allowed(len(report.classes)) * math.sqrt(
            2 * middle * (1 - middle) / recall.n_samples
        )
        return level >= 1 - QUALITY_LOST and recall.value < min(left * level, level - noise)

    merged = sorted(filter(has_merged, report.classes), key=lambda recall: recall.value)
    if not merged or 2 * len(merged) > len(report.classes):
        return None
    falls = ", and ".join(
        f"{_class(each)} from {levels[each.label]:.2f} to {each.value:.2f}" for each in merged[:2]
    )
    description = f"classes that were apart have merged. kNN accuracy has fallen for {falls}"
    return Problem("knn_balanced_accuracy", description, is_severe=False, to_check=_MERGE_CHECKS)


def collapsed_tokens_in(
    report: Measurement, levels: Mapping[str, float], *, was_warned: bool
) -> Problem | None:
    """Detect tokens whose spread within samples, or between samples, has vanished."""
    shares, left = token_shares(report), PART_LEFT * (2 if was_warned else 1)
    for metric, name in TOKEN_SHARES.items() if is_measurable(report) else ():
        if name not in shares:
            continue
        has_fallen = shares[name] < left * min(levels.get(name, 0), 1 / 2)
        # A shared prompt makes a causal model's first tokens the same for every sample.
        never_differed = metric == "token_spread" and shares[name] < SPREAD_FLOOR
        if has_fallen or never_differed:
            within, across = (1 - report.metrics[each] for each in TOKEN_SHARES)
            description = (
                f"{_TOKEN_WORDS[metric]}. Their mean cosine is {within:.3f} within a sample, and "
                f"{across:.3f} between samples"
            )
            return Problem(metric, description, is_severe=False, to_check=_TOKEN_CHECKS[metric])
    return None


def _class(recall: Recall) -> str:
    """Return a name for the class. A label that was a string is known only by its hash."""
    is_a_number = abs(recall.label) < 2**32
    return f"class {recall.label}" if is_a_number else f"a class of {recall.n_samples} rows"
