"""Whether each group is healthy in itself, beside the other groups and its own baseline."""

import math
from dataclasses import dataclass, replace
from statistics import median

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.parts import Group
from uniformity_monitor.rules._conditions import Trouble, line_for_a_warning
from uniformity_monitor.rules._parts import has_directions, luck, shows_parts
from uniformity_monitor.rules._readings import label_metric, skill, where_measured
from uniformity_monitor.rules._start import is_pretrained, is_wide
from uniformity_monitor.rules._thresholds import (
    CEILING,
    CLIMB,
    FEW_DIRECTIONS,
    MIN_SAMPLES,
    PART_LEFT,
    QUALITY_LOST,
    RANK_FLOOR,
    RANK_LEFT,
    STANDARD_ERRORS,
)

_CHECKS = (
    "inputs that the tokenizer does not know",
    "too few such samples in training",
    "preprocessing that differs for them",
)
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Peers:
    """A report's groups, and what a healthy one has there."""

    report: Measurement
    by_name: dict[str, Group]
    spread: float
    rank: float

    @staticmethod
    def of(report: Measurement) -> "_Peers":
        spreads = [group.spread for group in report.groups if group.spread is not None]
        ranks = [group.rank for group in report.groups if group.rank]
        whole = 1 + report.metrics["isoscore"] * (report.dim - 1)
        return _Peers(
            report,
            {group.name: group for group in report.groups},
            max([report.metrics["spread"], *spreads]),
            max(whole, median(ranks or [0])),
        )


def group_in(report: Measurement, baseline: Measurement | None, *, held: bool) -> Trouble | None:
    """The worst group that has collapsed, with the names of any others."""
    if not report.groups or not shows_parts(report):
        return None
    now = _Peers.of(report)
    then = _Peers.of(baseline) if baseline and baseline.groups else None
    found = {group.name: _trouble(group, now, then, held) for group in report.groups}
    troubles = {name: trouble for name, trouble in found.items() if trouble}
    if not troubles:
        return None
    worst, *others = sorted(
        troubles, key=lambda name: (not troubles[name].is_grave, now.by_name[name].spread)
    )
    names = ", ".join(map(repr, others[:_MOST_NAMED])) + ", …" * (len(others) > _MOST_NAMED)
    also = f". {len(others)} more of {len(found)} groups are in trouble: {names}" * bool(others)
    words = f"group {worst!r}, of {now.by_name[worst].n_samples} samples, {troubles[worst].words}"
    return replace(troubles[worst], words=words + also, to_check=_CHECKS)


def _trouble(group: Group, now: _Peers, then: _Peers | None, held: bool) -> Trouble | None:
    # A few rows in a few directions lie close together by luck.
    if group.spread is None or (group.n_samples - 1) * now.rank < MIN_SAMPLES:
        return None
    by_labels = label_metric(now.report) is not None and group.quality is not None
    is_told_apart = by_labels and _is_told_apart(group, now.report)
    # In a few directions and without labels, a tight group may be one class of a classifier.
    may_be_success = is_told_apart or not (by_labels or has_directions(now.report, FEW_DIRECTIONS))
    shape = None if may_be_success else _shape(group, now, then, held)
    found = filter(None, [shape, _quality(group, now, then, held) if then else None])
    return max(found, key=lambda trouble: trouble.is_grave, default=None)


def _is_told_apart(group: Group, report: Measurement) -> bool:
    """Nearly perfectly, or as well as all the rows are and halfway to perfect."""
    quality, overall = group.quality or 0, report.metrics["knn_accuracy"]
    noise = STANDARD_ERRORS * math.sqrt(overall * (1 - overall) / group.n_samples)
    keeps_up = quality >= overall - noise and skill(report, "knn_accuracy", quality) >= 1 / 2
    return keeps_up or quality >= CEILING


def _shape(group: Group, now: _Peers, then: _Peers | None, held: bool) -> Trouble | None:
    if group.spread is None or group.rank is None:
        return None
    spread, rank = group.spread / now.spread, group.rank / now.rank
    before = then.by_name.get(group.name) if then else None
    first_spread = first_rank = 1.0
    if then and before and before.spread is not None and before.rank is not None:
        first_spread, first_rank = before.spread / max(then.spread, 1e-30), before.rank / then.rank
    came_with_it = then is not None and is_pretrained(then.report)
    margin = CLIMB ** (2 if held else 1)
    if spread < margin * PART_LEFT:
        # Stopping cannot mend what the pretrained model had already.
        is_grave = spread < PART_LEFT and not (came_with_it and first_spread < 2 * spread)
        words = f"has a spread of {group.spread:.2g}, where others have {now.spread:.2g}"
        return Trouble("worst_group_spread", words, is_grave=is_grave)
    is_flat = group.rank < RANK_FLOOR and 2 * group.n_samples >= MIN_SAMPLES
    has_fallen = before is not None and group.n_samples >= MIN_SAMPLES
    has_fallen = has_fallen and rank < RANK_LEFT * min(first_rank, 1)
    if rank < margin * PART_LEFT and (is_flat or has_fallen):
        is_grave = rank < PART_LEFT and not (came_with_it and first_rank < 2 * rank)
        words = f"varies in {group.rank:.2g} directions, where others do in {now.rank:.3g}"
        return Trouble("worst_group_rank", words, is_grave=is_grave)
    return None


def _quality(group: Group, now: _Peers, then: _Peers, held: bool) -> Trouble | None:
    """It has lost what the model came with, and clearly more than all the rows have."""
    report, baseline, before = now.report, then.report, then.by_name.get(group.name)
    metric = "knn_accuracy" if label_metric(report) else "view_retrieval"
    if before is None or before.quality is None or group.quality is None:
        return None
    if metric not in baseline.metrics or not (is_pretrained(baseline) or is_wide(baseline)):
        return None
    chance, lost = baseline.reference[metric], before.quality - group.quality
    middle = (before.quality + group.quality) / 2
    noise = luck(len(report.groups)) * math.sqrt(2 * middle * (1 - middle) / group.n_samples)
    by_all = baseline.metrics[metric] - report.metrics.get(metric, 0)
    if lost <= max(noise, CLIMB * by_all) or before.quality <= chance:
        return None
    share = lost / (before.quality - chance)
    if share < line_for_a_warning(2 * QUALITY_LOST, held_before=held):
        return None
    level = f"{before.quality:.2f} {where_measured(baseline)}"
    words = f"has fallen in quality from {level} to {group.quality:.2f}"
    return Trouble("worst_group_quality", words, is_grave=share >= 2 * QUALITY_LOST)
