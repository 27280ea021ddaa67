"""Dimensional collapse: the embeddings vary along few directions, or far fewer than they did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._conditions import NEVER, Condition, Conditional
from uniformity_monitor.rules._course import CLIMB, Course
from uniformity_monitor.rules._quality import (
    GIVE_QUALITY,
    only_the_baseline_tells,
    rank_suits_the_task,
)
from uniformity_monitor.rules._readings import (
    RANK,
    is_paired,
    is_spread_out,
    isotropic_rank,
    scaled_floor,
    view_distance,
    warning_share,
)
from uniformity_monitor.rules._settings import require_count, require_number

_ONE_DIRECTION = 1.1
_WARNING_MARGIN = 1.5
_HIGH = 25.0
_ALIGNED = 0.35
_DOUBTFUL_FALL = 0.6


def describe(report: Report) -> str:
    """The numbers that show a dimensional collapse."""
    return (
        f"the centred effective rank is {report.metrics[RANK]:.3g} (isotropic data would score "
        f"{isotropic_rank(report):.0f} at N={report.n_samples}, d={report.dim})"
    )


def _level(course: Course) -> float:
    """The trained network's highest rank. An early one counts unless the run has only settled."""
    levels, now, start = course.levels, course.report, course.trained_start
    if levels.early_distance is not None and is_paired(now):
        settled = view_distance(now) < 0.9 * levels.early_distance
    else:
        settled = not levels.left_abruptly
    return max(
        levels.rank, 0 if settled else levels.early_rank, start.metrics[RANK] if start else 0
    )


def _is_under(course: Course, rank: float) -> bool:
    now = course.report
    return is_spread_out(now) and now.metrics[RANK] < rank and not rank_suits_the_task(course)


def _floor(rule: DimensionalCollapse, course: Course, margin: float = 1.0) -> float:
    return scaled_floor(course.report, margin * rule.floor)


def _was_healthy(rule: DimensionalCollapse, course: Course) -> bool:
    return _level(course) > 2 * _floor(rule, course)


def _warmups(course: Course) -> int:
    """A low rank that has not moved may be an untrained network's, and gets twice as long."""
    highest = max(course.rank.peak, *course.rank.recent)
    return 2 if course.rank.now > max(0.9 * highest, _ONE_DIRECTION) else 1


def _may_be_starting(rule: DimensionalCollapse, course: Course) -> bool:
    """A network that leaves its untrained state grows one direction first, and then others."""
    spread, rank = course.spread, course.rank
    young = course.age <= _warmups(course) * rule.warmup - rule.patience
    unfolding = spread.now < 0.9 and spread.is_rising()
    climbing = rank.is_climbing() or rank.now > CLIMB * rank.low
    return not _was_healthy(rule, course) and (young or unfolding or climbing)


def _patience(rule: DimensionalCollapse, course: Course) -> float:
    start = course.trained_start
    if start and only_the_baseline_tells(course) and _level(course) <= CLIMB * start.metrics[RANK]:
        return NEVER
    if _was_healthy(rule, course):
        return 2 if course.rank.is_rising() else 1
    return 1 if course.age >= _warmups(course) * rule.warmup else NEVER


def _is_sinking(rule: DimensionalCollapse, course: Course) -> bool:
    # From a lower level, a healthy run can settle as steadily.
    slipped = warning_share(rule.fall, _WARNING_MARGIN) * _level(course) * (_level(course) > _HIGH)
    low = _is_under(course, max(slipped, _floor(rule, course, _WARNING_MARGIN)))
    return (
        low
        and course.age >= 2 * rule.warmup
        and course.rank.is_sinking()
        and not course.rank.is_rising()
    )


def _has_slipped(rule: DimensionalCollapse, course: Course) -> bool:
    levels = course.levels
    aligned = levels.early_distance is not None and levels.early_distance < _ALIGNED
    level = max(_level(course), levels.early_rank if aligned else 0)
    # With one view, nothing shows that a deep and gradual fall is only settling.
    doubtful = levels.early_rank if levels.early_distance is None else 0
    limit = max(
        warning_share(rule.fall, _WARNING_MARGIN) * level, _DOUBTFUL_FALL * rule.fall * doubtful
    )
    return _is_under(course, limit)


def _has_stalled(rule: DimensionalCollapse, course: Course) -> bool:
    return course.age >= 2 * rule.warmup and _is_under(
        course, _floor(rule, course, _WARNING_MARGIN)
    )


def _words(rule: DimensionalCollapse, course: Course) -> str:
    level = max(_level(course), course.levels.early_rank)
    fallen = f", down from {level:.3g}" if level > CLIMB * course.rank.now else ""
    return describe(course.report) + fallen + f". {GIVE_QUALITY}" * only_the_baseline_tells(course)


_CONDITIONS = {
    "fallen": Condition(
        lambda rule, course: _is_under(
            course, max(_floor(rule, course), rule.fall * _level(course))
        ),
        _words,
        _patience,
        _may_be_starting,
    ),
    "sinking": Condition(_is_sinking, _words, _patience),
    "slipped": Condition(_has_slipped, _words),
    "stalled": Condition(_has_stalled, _words, spared=_may_be_starting),
}


@dataclass(frozen=True, kw_only=True)
class DimensionalCollapse(Conditional):
    """The centred effective rank is near 1, or far below a level that the run had held.

    Attributes:
        floor: A rank below this is collapsed, if it does not rise. It is lower for d under 6.
            After twice the warm-up, 1.5 times this is a warning, or collapsed if it keeps sinking.
        fall: The share of a level below which the run has collapsed. A warning comes at 1.5
            times this share.
        patience: The bad checks in a row that make an alert critical. A run that was healthy
            and is rising again gets twice as many.
        warmup: The check from which levels count and an alert can be critical.
    """

    name: ClassVar[str] = "dimensional_collapse"
    title: ClassVar[str] = "Dimensional collapse"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = (RANK,)

    floor: float = 2.25
    fall: float = 0.33
    patience: int = 3
    warmup: int = 5

    def __post_init__(self) -> None:
        require_number(self, "floor", 0)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Report) -> bool:
        return is_spread_out(report)
