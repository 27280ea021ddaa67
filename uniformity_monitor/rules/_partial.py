"""Partial collapse: a group, some classes, a clump or the tokens have collapsed."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import DIFFERENT_INPUTS, REST_CLUMPED, TIGHT_CLUMP
from uniformity_monitor._core.parts import Recall
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor.rules._counting import CountingRule, Problem
from uniformity_monitor.rules._groups import collapsed_group_in
from uniformity_monitor.rules._holds import lagging_batchnorm, one_class, warming_up
from uniformity_monitor.rules._readings import (
    TOKEN_SHARES,
    count,
    has_directions,
    has_measurable_rank,
    is_measurable,
    is_wide,
    looks_collapsed,
    rows_seen,
    shows_parts,
    standard_errors_allowed,
    token_shares,
    where_measured,
)
from uniformity_monitor.rules._run_state import RunState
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
)

_PAD = "pooling a padding position, as with left padding or a causal model's first token"
_CLUMP_CHECKS = _PAD, "inputs that the tokenizer does not know", "units that have died for them"
_MERGE_CHECKS = "classes that training lacks or mislabels", "augmentations that hide the difference"
_TOKEN_CHECKS = {
    "token_spread": (
        "too many rounds of attention or message passing without a skip connection",
        "a loss on the pooled embedding alone, which may be all that you need",
    ),
    "token_dependence": ("position embeddings that outweigh the content", "a dead input layer"),
}
_TOKEN_WORDS = {
    "token_spread": "a sample's tokens have become alike",
    "token_dependence": "tokens follow their position, and hardly depend on the sample",
}


def clump_in(report: Measurement, start: Measurement | None, *, was_warned: bool) -> Problem | None:
    """Detect a tenth of the embeddings in one place, while the others form no such clumps."""
    if not shows_parts(report):
        return None
    clump, point = report.metrics["clump_share"], report.metrics["point_share"]
    rows = report.reference.get(DIFFERENT_INPUTS, report.n_samples)
    line = max(CLUMP_SHARE / (LARGE_CHANGE if was_warned else 1), MIN_SAMPLES / 4 / rows)
    # In a fit, rows of unknown inputs are tokens or training samples, which may rightly be equal.
    must_differ = DIFFERENT_INPUTS in report.reference or not is_from_training(report)
    zero, seen = count(report, "zero_rows"), rows_seen(report)
    # A larger share is reported by `repeated_rows`.
    if must_differ and line <= zero / seen < REPEATED_SHARE:
        description = f"{zero} of {seen} embeddings are zero"
        return Problem("zero_rows", description, is_severe=False, to_check=_CLUMP_CHECKS[::-1])
    # A classifier's rows all lie in clumps, and a quantiser's all repeat.
    stands_out = report.reference.get(REST_CLUMPED, 0) < CLUMP_SHARE / 4
    is_continuous = report.metrics["distinct_rows"] >= (1 - clump) * rows / 2
    if clump < line or not (was_warned or (stands_out and is_continuous)):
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
        f"{clump:.0%} of the embeddings have drawn into one clump, where the largest held "
        f"{before:.0%} {where_measured(start)}"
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
    return f"class {recall.label}" if is_a_number else f"a class of {recall.n_samples} samples"


def _recall_levels(run: RunState) -> dict[int, float]:
    levels, baseline = dict(run.recalls), run.baseline
    # Training may rightly merge classes that random weights happened to separate.
    for recall in baseline.classes if baseline and (run.pretrained or is_wide(baseline)) else ():
        levels[recall.label] = max(levels.get(recall.label, 0), recall.value)
    return levels


def _token_levels(run: RunState) -> dict[str, float]:
    first = token_shares(run.start)
    return {name: max(value, run.reference(name).value) for name, value in first.items()}


@dataclass(frozen=True, kw_only=True)
class PartialCollapse(CountingRule):
    """A group, some classes, a clump of rows or each sample's tokens have collapsed.

    It is critical only for a group of `groups=` that stays collapsed.

    Attributes:
        patience: The bad checks in a row that make an alert critical.
        warmup: The fewest checks in the warm-up of a run from scratch.
    """

    name: ClassVar[str] = "partial_collapse"
    title: ClassVar[str] = "Partial collapse"
    drop_prefix: ClassVar[str] = "over all the samples, "
    metrics: ClassVar[tuple[str, ...]] = (
        *("worst_group_spread", "worst_group_rank", "worst_group_quality", "clump_share"),
        *("knn_balanced_accuracy", "token_spread", "token_dependence"),
    )

    def problems(self, run: RunState, warned: Container[str] = ()) -> dict[str, Problem]:
        now = run.report
        found = {
            "group": collapsed_group_in(now, run.baseline, was_warned="group" in warned),
            "classes": merged_classes_in(now, _recall_levels(run), was_warned="classes" in warned),
            "clump": clump_in(now, run.start, was_warned="clump" in warned),
            "tokens": collapsed_tokens_in(now, _token_levels(run), was_warned="tokens" in warned),
        }
        hold = one_class(run) or lagging_batchnorm(run) or warming_up(run)
        # A part that has collapsed in a layer that was healthy is worth a warning at any time.
        mild = None if hold and hold.warns else hold
        return {
            row: replace(each, hold=hold if each.is_severe else mild)
            for row, each in found.items()
            if each
        }

    def can_judge(self, report: Measurement) -> bool:
        return has_measurable_rank(report)


def collapsed_part_in(report: Measurement) -> Problem | None:
    """Return the partial collapse that one report shows on its own, if any."""
    return (
        collapsed_group_in(report, None, was_warned=False)
        or clump_in(report, None, was_warned=False)
        or collapsed_tokens_in(report, {}, was_warned=False)
    )
