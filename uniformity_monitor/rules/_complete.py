"""Complete collapse: every input maps to one point, or a shared mean swamps the differences."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._conditions import NEVER, Condition, Conditional
from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._quality import GIVE_QUALITY, only_the_baseline_tells, quality_holds
from uniformity_monitor.rules._readings import (
    CENTRE,
    RANK,
    SMALL_SPREAD,
    count,
    is_measurable,
    is_narrow_cone,
    is_point,
    is_zero,
    rows_seen,
    scaled_floor,
    warning_share,
)
from uniformity_monitor.rules._settings import require_count, require_number

_HALF = 0.5
_WIDE = 0.75
_LOW_RANK = 3.0
_LOW_RANK_IF_SINKING = 3.5
_FEW_DIRECTIONS = 6.0
# An untrained network's spread can dip threefold as it starts to learn.
_UNTRAINED_FALL = 0.2
_FAR_BELOW = 0.1
_WARNING_MARGIN = 4 / 3
_ROUNDING_SPREAD = 1e-13
_GROWTH = 1.5
_SHRUNK = 0.2


def mean_dominates(report: Report, rank: float = _LOW_RANK) -> bool:
    """Whether the mean holds most of the rows' length, and leaves a low effective rank."""
    metrics = report.metrics
    return metrics["spread"] < _HALF and metrics["effective_rank"] < scaled_floor(report, rank)


def is_swamped(report: Report, rank: float = _LOW_RANK) -> bool:
    """Whether the mean dominates and little is left beside it, unlike in a post-ReLU layer."""
    little = report.metrics["spread"] < SMALL_SPREAD or report.metrics[RANK] < _FEW_DIRECTIONS
    return little and mean_dominates(report, rank)


def describe(report: Report) -> str:
    """The numbers that show a complete collapse."""
    if is_zero(report):
        return f"{count(report, 'zero_rows')} of {rows_seen(report)} rows are zero"
    return (
        f"spread is {report.metrics['spread']:.2g} (0 is one point, 1 is no shared mean) "
        f"and the effective rank is {report.metrics['effective_rank']:.3g}"
    )


def _level(course: Course) -> float:
    start = course.trained_start
    return max(course.spread.peak, start.metrics["spread"] if start else 0.0)


def _was_healthy(course: Course) -> bool:
    return course.trained_start is not None or course.levels.spread >= _HALF


def _is_young(rule: CompleteCollapse, course: Course, warmups: int) -> bool:
    """Whether a warning now would be more than a patience ahead of the earliest stop."""
    return course.age <= warmups * rule.warmup - rule.patience


def _is_unfolding(course: Course) -> bool:
    """Far below its level, spread wavers by more than a feeble rise, and must really grow."""
    spread = course.spread
    if spread.now >= _FAR_BELOW * spread.peak:
        return spread.is_rising()
    last = spread.recent[-3:]
    return last == tuple(sorted(last)) and spread.now > _GROWTH * last[0]


def _may_be_starting(rule: CompleteCollapse, course: Course) -> bool:
    return not _was_healthy(course) and (_is_young(rule, course, 2) or _is_unfolding(course))


def _after(rule: CompleteCollapse, course: Course, warmups: int) -> float:
    return 1 if _was_healthy(course) or course.age >= warmups * rule.warmup else NEVER


def _is_growing(rule: CompleteCollapse, course: Course) -> bool:
    """A deep network grows out of a point, as BatchNorm's statistics or LayerScale's weights do."""
    earlier = course
    for _ in range(rule.patience - 1):
        earlier = (
            earlier.previous if earlier.previous and is_point(earlier.previous.report) else earlier
        )
    now, then = (each.report.metrics["spread"] for each in (course, earlier))
    return not is_zero(course.report) and now > max(_GROWTH * then, _ROUNDING_SPREAD)


def _began_as_a_point(rule: CompleteCollapse, course: Course) -> bool:
    start, now = course.baseline, course.report.metrics["spread"]
    began_so = start is not None and is_point(start) and now > _ROUNDING_SPREAD
    return (
        began_so
        and not _was_healthy(course)
        and (_is_young(rule, course, 2) or _is_growing(rule, course))
    )


def _has_fallen(rule: CompleteCollapse, course: Course) -> bool:
    level, now = _level(course), course.report
    if not is_measurable(now) or (course.trained_start and quality_holds(course)):
        return False
    limit = level * (rule.fall if level >= _HALF else min(rule.fall, _UNTRAINED_FALL))
    lost_rank = now.metrics["effective_rank"] < course.trends["effective_rank"].peak / 3
    return course.spread.now < limit and (mean_dominates(now) or lost_rank or level >= _WIDE)


def _warmups_to_unfold(rule: CompleteCollapse, course: Course) -> int:
    """A network that starts with a small spread can lose most of it and still unfold."""
    return 2 if _level(course) < SMALL_SPREAD and course.spread.now > _FAR_BELOW * rule.floor else 1


def _patience_after_a_fall(rule: CompleteCollapse, course: Course) -> float:
    if only_the_baseline_tells(course) or (is_narrow_cone(course.report) and quality_holds(course)):
        return NEVER
    spread, level = course.spread, _level(course)
    if not _was_healthy(course):
        return _after(rule, course, _warmups_to_unfold(rule, course))
    mending = spread.is_rising() and spread.now > _FAR_BELOW * level
    return 2 if mending or spread.now > level / 3 else 1


def _is_starting_after_a_dip(rule: CompleteCollapse, course: Course) -> bool:
    warmups = _warmups_to_unfold(rule, course)
    return not _was_healthy(course) and (_is_young(rule, course, warmups) or _is_unfolding(course))


def _is_sinking(rule: CompleteCollapse, course: Course) -> bool:
    if not is_measurable(course.report) or course.trained_start or course.age < 2 * rule.warmup:
        return False
    # Under a small spread, the centred effective rank falls in a healthy start too.
    trends = [course.spread] if course.spread.now < SMALL_SPREAD else [course.spread, course.rank]
    # A loss that ignores the mean lets it drift while the rank grows.
    falling = any(t.is_sinking() for t in trends) and not any(t.is_rising() for t in trends)
    return falling and is_swamped(course.report, _LOW_RANK_IF_SINKING)


def _has_slipped(rule: CompleteCollapse, course: Course) -> bool:
    if not is_measurable(course.report) or (course.trained_start and quality_holds(course)):
        return False
    level = _level(course) if course.trained_start else course.levels.spread
    share = warning_share(rule.fall, _WARNING_MARGIN)
    return level >= _HALF and course.spread.now < share * level


def _has_narrowed(rule: CompleteCollapse, course: Course) -> bool:
    narrow = is_measurable(course.report) and course.spread.now < min(
        SMALL_SPREAD, _level(course) / 4
    )
    if not narrow or course.trained_start is None:
        return False
    # Where a few classes take what little spread there is, centring has nothing to add.
    return is_narrow_cone(course.report) or not quality_holds(course)


def _is_shrinking(rule: CompleteCollapse, course: Course) -> bool:
    norm = course.trends["mean_norm"]
    if not is_measurable(course.report) or not norm.recent or quality_holds(course):
        return False
    return norm.now < _SHRUNK * norm.peak and not norm.is_rising()


def _fall_in_words(rule: CompleteCollapse, course: Course) -> str:
    words = f"{describe(course.report)}, after a spread of {_level(course):.2g}"
    if only_the_baseline_tells(course):
        return f"{words}. {GIVE_QUALITY}"
    return (
        f"{words}. {CENTRE}" if quality_holds(course) and is_narrow_cone(course.report) else words
    )


def _saying(what: str) -> Callable[[CompleteCollapse, Course], str]:
    return lambda rule, course: f"{what}: {describe(course.report)}"


_CONDITIONS = {
    "one point": Condition(
        lambda rule, course: is_point(course.report),
        _saying("every input gives the same output"),
        lambda rule, course: NEVER if _is_growing(rule, course) else 1,
        _began_as_a_point,
        every_check=True,
    ),
    "fallen": Condition(
        _has_fallen, _fall_in_words, _patience_after_a_fall, _is_starting_after_a_dip
    ),
    "nearly one point": Condition(
        lambda rule, course: is_measurable(course.report) and course.spread.now < rule.floor,
        _saying("the output is nearly one point"),
        lambda rule, course: _after(rule, course, 2),
        _may_be_starting,
        every_check=True,
    ),
    "sinking": Condition(
        _is_sinking,
        _saying("a shared mean dominates, and what varies beside it is shrinking"),
        lambda rule, course: 1 / rule.patience,
    ),
    "slipped": Condition(_has_slipped, _fall_in_words),
    "narrowed": Condition(_has_narrowed, _fall_in_words),
    "shrinking": Condition(
        _is_shrinking,
        lambda rule, course: "the mean norm has shrunk from {0.peak:.3g} to {0.now:.3g}".format(
            course.trends["mean_norm"]
        ),
    ),
}


@dataclass(frozen=True, kw_only=True)
class CompleteCollapse(Conditional):
    """The output is one point, or its spread has sunk and is not coming back.

    Attributes:
        floor: A spread below this is collapsed, if it does not rise.
        fall: The share of a healthy spread below which the run has collapsed. A warning comes at
            4/3 of this share.
        patience: The bad checks in a row that make an alert critical. A run that was healthy
            and is rising again gets twice as many.
        warmup: The check from which a run that never was healthy can be critical. A run that
            only sinks slowly, or stays under `floor`, gets twice as long.
    """

    name: ClassVar[str] = "complete_collapse"
    title: ClassVar[str] = "Complete collapse"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = ("spread", "effective_rank")

    floor: float = 0.001
    fall: float = 0.5
    patience: int = 3
    warmup: int = 5

    def __post_init__(self) -> None:
        require_number(self, "floor", 0, 1)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Report) -> bool:
        return is_measurable(report)
