"""Find a group of `groups=` that has collapsed, or lost its quality, beside the other groups."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import median

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.parts import Group
from uniformity_monitor.rules._counting import Problem
from uniformity_monitor.rules._readings import (
    has_directions,
    is_pretrained,
    is_wide,
    label_metric,
    normalised_quality,
    shows_parts,
    standard_errors_allowed,
    where_measured,
)
from uniformity_monitor.rules._thresholds import (
    CEILING,
    FEW_DIRECTIONS,
    LARGE_CHANGE,
    MIN_SAMPLES,
    PART_LEFT,
    QUALITY_LOST,
    RANK_FLOOR,
    RANK_LEFT,
    STANDARD_ERRORS,
    WARNING_SHARE,
)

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
    not_yet = "It stays a warning unless this group falls further."
    return replace(
        problems[worst], description=description + also, to_check=_CHECKS, not_yet=not_yet
    )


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
    if share < WARNING_SHARE * QUALITY_LOST * (1 if was_warned else 2):
        return None
    level = f"{before.quality:.2f} {where_measured(baseline)}"
    description = f"has fallen in quality from {level} to {group.quality:.2f}"
    return Problem("worst_group_quality", description, is_severe=share >= 2 * QUALITY_LOST)
