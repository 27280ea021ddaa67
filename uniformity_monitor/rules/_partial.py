"""Partial collapse: a group, some classes, a clump or the tokens have collapsed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import DIFFERENT_INPUTS, REST_CLUMPED, TIGHT_CLUMP
from uniformity_monitor._core.parts import Group, Recall
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor.rules._conditions import Condition, Conditional, Problem, warning_threshold
from uniformity_monitor.rules._readings import (
    RANK,
    TOKEN_SHARES,
    count,
    has_measurable_rank,
    is_measurable,
    is_pretrained,
    is_wide,
    isotropic_rank,
    label_metric,
    looks_collapsed,
    normalised_quality,
    rows_seen,
    token_shares,
    where_measured,
)
from uniformity_monitor.rules._run_state import GROUP_SHAPES, RunState
from uniformity_monitor.rules._settings import require_count
from uniformity_monitor.rules._thresholds import (
    CEILING,
    CLUMP_SHARE,
    FEW_DIRECTIONS,
    HIGH_RANK,
    LARGE_CHANGE,
    MIN_SAMPLES,
    PART_LEFT,
    PATIENCE,
    QUALITY_LOST,
    RANK_FLOOR,
    RANK_LEFT,
    REPEATED_SHARE,
    SPREAD_FLOOR,
    STANDARD_ERRORS,
    WARMUP,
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
    must_differ = DIFFERENT_INPUTS in report.reference or not is_from_training(report)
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


_CHECKS = (
    "inputs that the tokenizer does not know",
    "too few such samples in training",
    "preprocessing that differs for them",
)
_MOST_NAMED = 3


@dataclass(frozen=True)
class _GroupLevels:
    """A report's groups, and the spread and rank that a healthy group has in that report."""

    report: Measurement
    by_name: dict[str, Group]
    spread: float
    rank: float

    @staticmethod
    def of(report: Measurement) -> _GroupLevels:
        spreads = [group.spread for group in report.groups if group.spread is not None]
        ranks = [group.rank for group in report.groups if group.rank]
        whole = 1 + report.metrics["isoscore"] * (report.dim - 1)
        return _GroupLevels(
            report,
            {group.name: group for group in report.groups},
            max([report.metrics["spread"], *spreads]),
            max(whole, median(ranks or [0])),
        )


def collapsed_group_in(
    report: Measurement, baseline: Measurement | None, *, was_warned: bool
) -> Problem | None:
    """Return the problem of the worst collapsed group, with the names of any others."""
    if not report.groups or not shows_parts(report):
        return None
    now = _GroupLevels.of(report)
    then = _GroupLevels.of(baseline) if baseline and baseline.groups else None
    found = {group.name: _problem(group, now, then, was_warned) for group in report.groups}
    problems = {name: problem for name, problem in found.items() if problem}
    if not problems:
        return None
    worst, *others = sorted(
        problems, key=lambda name: (not problems[name].is_severe, now.by_name[name].spread)
    )
    names = ", ".join(map(repr, others[:_MOST_NAMED])) + ", …" * (len(others) > _MOST_NAMED)
    also = f". {len(others)} more of {len(found)} groups are in trouble: {names}" * bool(others)
    description = (
        f"group {worst!r}, of {now.by_name[worst].n_samples} samples, {problems[worst].description}"
    )
    return replace(problems[worst], description=description + also, to_check=_CHECKS)


def _problem(
    group: Group, now: _GroupLevels, then: _GroupLevels | None, was_warned: bool
) -> Problem | None:
    # A few embeddings in a few directions can lie close together by chance.
    if group.spread is None or (group.n_samples - 1) * now.rank < MIN_SAMPLES:
        return None
    by_labels = label_metric(now.report) is not None and group.quality is not None
    is_told_apart = by_labels and _is_told_apart(group, now.report)
    # In a few directions and without labels, a tight group may be one class of a classifier.
    may_be_success = is_told_apart or not (by_labels or has_directions(now.report, FEW_DIRECTIONS))
    shape = None if may_be_success else _shape(group, now, then, was_warned)
    found = filter(None, [shape, _quality(group, now, then, was_warned) if then else None])
    return max(found, key=lambda problem: problem.is_severe, default=None)


def _is_told_apart(group: Group, report: Measurement) -> bool:
    """Return whether kNN accuracy is near perfect, or both average and halfway to perfect."""
    quality, overall = group.quality or 0, report.metrics["knn_accuracy"]
    noise = STANDARD_ERRORS * math.sqrt(overall * (1 - overall) / group.n_samples)
    keeps_up = (
        quality >= overall - noise and normalised_quality(report, "knn_accuracy", quality) >= 1 / 2
    )
    return keeps_up or quality >= CEILING


def _shape(
    group: Group, now: _GroupLevels, then: _GroupLevels | None, was_warned: bool
) -> Problem | None:
    if group.spread is None or group.rank is None:
        return None
    spread, rank = group.spread / now.spread, group.rank / now.rank
    before = then.by_name.get(group.name) if then else None
    first_spread = first_rank = 1.0
    if then and before and before.spread is not None and before.rank is not None:
        first_spread, first_rank = before.spread / max(then.spread, 1e-30), before.rank / then.rank
    is_finetune = then is not None and is_pretrained(then.report)
    margin = LARGE_CHANGE ** (2 if was_warned else 1)
    if spread < margin * PART_LEFT:
        # Stopping cannot fix a collapse that the pretrained model already had.
        is_severe = spread < PART_LEFT and not (is_finetune and first_spread < 2 * spread)
        description = f"has a spread of {group.spread:.2g}, where others have {now.spread:.2g}"
        return Problem("worst_group_spread", description, is_severe=is_severe)
    is_flat = group.rank < RANK_FLOOR and 2 * group.n_samples >= MIN_SAMPLES
    has_fallen = before is not None and group.n_samples >= MIN_SAMPLES
    has_fallen = has_fallen and rank < RANK_LEFT * min(first_rank, 1)
    if rank < margin * PART_LEFT and (is_flat or has_fallen):
        is_severe = rank < PART_LEFT and not (is_finetune and first_rank < 2 * rank)
        description = f"varies in {group.rank:.2g} directions, where others do in {now.rank:.3g}"
        return Problem("worst_group_rank", description, is_severe=is_severe)
    return None


def _quality(
    group: Group, now: _GroupLevels, then: _GroupLevels, was_warned: bool
) -> Problem | None:
    """Detect a group that has lost its baseline quality, clearly more than the whole set has."""
    report, baseline, before = now.report, then.report, then.by_name.get(group.name)
    metric = "knn_accuracy" if label_metric(report) else "view_retrieval"
    if before is None or before.quality is None or group.quality is None:
        return None
    if metric not in baseline.metrics or not (is_pretrained(baseline) or is_wide(baseline)):
        return None
    chance, lost = baseline.reference[metric], before.quality - group.quality
    middle = (before.quality + group.quality) / 2
    noise = standard_errors_allowed(len(report.groups)) * math.sqrt(
        2 * middle * (1 - middle) / group.n_samples
    )
    by_all = baseline.metrics[metric] - report.metrics.get(metric, 0)
    if lost <= max(noise, LARGE_CHANGE * by_all) or before.quality <= chance:
        return None
    share = lost / (before.quality - chance)
    if share < warning_threshold(2 * QUALITY_LOST, was_warned=was_warned):
        return None
    level = f"{before.quality:.2f} {where_measured(baseline)}"
    description = f"has fallen in quality from {level} to {group.quality:.2f}"
    return Problem("worst_group_quality", description, is_severe=share >= 2 * QUALITY_LOST)


def _group(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    return collapsed_group_in(run.report, run.baseline, was_warned=was_warned)


def _clump(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    return clump_in(run.report, run.start, was_warned=was_warned)


def _merged_classes(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    levels, baseline = dict(run.past.recalls), run.baseline
    # Training may rightly merge classes that random weights happened to separate.
    for recall in baseline.classes if baseline and (run.pretrained or is_wide(baseline)) else ():
        levels[recall.label] = max(levels.get(recall.label, 0), recall.value)
    return merged_classes_in(run.report, levels, was_warned=was_warned)


def _tokens(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    first = token_shares(run.start)
    levels = {name: max(value, run.past.best[name]) for name, value in first.items()}
    return collapsed_tokens_in(run.report, levels, was_warned=was_warned)


def _is_recovering(run: RunState) -> bool:
    problem = collapsed_group_in(run.report, run.baseline, was_warned=True)
    if problem is None or run.now("worst_group_spread") < SPREAD_FLOOR:
        return False
    return problem.metric in GROUP_SHAPES and run.is_rising(problem.metric)


def _longer_if_young_or_recovering(rule: PartialCollapse, run: RunState) -> float:
    """From scratch, one group may start to learn later than the others."""
    is_young = not run.pretrained and run.spaced_checks < rule.warmup
    return 2 if is_young or _is_recovering(run) else 1


_CONDITIONS = {
    "group": Condition(_group, _longer_if_young_or_recovering),
    "merged classes": Condition(_merged_classes),
    "clump": Condition(_clump),
    "tokens": Condition(_tokens),
}


@dataclass(frozen=True, kw_only=True)
class PartialCollapse(Conditional):
    """A group, some classes, a clump of rows or each sample's tokens have collapsed.

    It is critical only for a group of `groups=` that stays collapsed.

    Attributes:
        patience: The bad checks in a row that make an alert critical.
        warmup: The checks that a layer gets to warm up, or twice that if it is untrained.
    """

    name: ClassVar[str] = "partial_collapse"
    title: ClassVar[str] = "Partial collapse"
    drop_prefix: ClassVar[str] = "over all the rows, "
    metrics: ClassVar[tuple[str, ...]] = (
        *("worst_group_spread", "worst_group_rank", "worst_group_quality", "clump_share"),
        *("knn_balanced_accuracy", "token_spread", "token_dependence"),
    )
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS

    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Measurement) -> bool:
        return has_measurable_rank(report)


def collapsed_part_in(report: Measurement) -> Problem | None:
    """Return the partial collapse that one report shows on its own, if any."""
    return (
        collapsed_group_in(report, None, was_warned=False)
        or clump_in(report, None, was_warned=False)
        or collapsed_tokens_in(report, {}, was_warned=False)
    )
