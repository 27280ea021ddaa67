"""PartialCollapse: some of the rows have collapsed, while the average may look well."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import Condition, Conditional, Trouble
from uniformity_monitor.rules._course import GROUP_SHAPES, Course
from uniformity_monitor.rules._groups import group_in
from uniformity_monitor.rules._parts import clump_in, merger_in, tokens_in
from uniformity_monitor.rules._readings import has_a_shape, token_shares
from uniformity_monitor.rules._settings import require_count
from uniformity_monitor.rules._start import is_wide
from uniformity_monitor.rules._thresholds import PATIENCE, SPREAD_FLOOR, WARMUP


def _group(rule: PartialCollapse, course: Course, held: bool) -> Trouble | None:
    return group_in(course.report, course.baseline, held=held)


def _clump(rule: PartialCollapse, course: Course, held: bool) -> Trouble | None:
    return clump_in(course.report, course.start, held=held)


def _merger(rule: PartialCollapse, course: Course, held: bool) -> Trouble | None:
    levels, baseline = dict(course.past.recalls), course.baseline
    # Training may well give up what random weights happened to tell apart.
    for recall in baseline.classes if baseline and (course.pretrained or is_wide(baseline)) else ():
        levels[recall.label] = max(levels.get(recall.label, 0), recall.value)
    return merger_in(course.report, levels, held=held)


def _tokens(rule: PartialCollapse, course: Course, held: bool) -> Trouble | None:
    first = token_shares(course.start)
    levels = {name: max(value, course.past.best[name]) for name, value in first.items()}
    return tokens_in(course.report, levels, held=held)


def _is_mending(course: Course) -> bool:
    trouble = group_in(course.report, course.baseline, held=True)
    if trouble is None or course.now("worst_group_spread") < SPREAD_FLOOR:
        return False
    return trouble.metric in GROUP_SHAPES and course.is_rising(trouble.metric)


def _longer_if_young_or_mending(rule: PartialCollapse, course: Course) -> float:
    """From scratch, one group may open out later than the others."""
    is_young = not course.pretrained and course.spaced_checks < rule.warmup
    return 2 if is_young or _is_mending(course) else 1


_CONDITIONS = {
    "group": Condition(_group, _longer_if_young_or_mending),
    "merger": Condition(_merger),
    "clump": Condition(_clump),
    "tokens": Condition(_tokens),
}


@dataclass(frozen=True, kw_only=True)
class PartialCollapse(Conditional):
    """A group, some classes, a clump of rows or each sample's tokens have collapsed.

    It is critical only for a group of `groups=` that stays collapsed.

    Attributes:
        patience: The bad checks in a row that make an alert critical.
        warmup: The checks that a layer gets to open out, or twice that if it is untrained.
    """

    name: ClassVar[str] = "partial_collapse"
    title: ClassVar[str] = "Partial collapse"
    before_a_loss: ClassVar[str] = "over all the rows, "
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
        return has_a_shape(report)


def part_in(report: Measurement) -> Trouble | None:
    """What one report shows, with nothing to compare it with."""
    return (
        group_in(report, None, held=False)
        or clump_in(report, None, held=False)
        or tokens_in(report, {}, held=False)
    )
