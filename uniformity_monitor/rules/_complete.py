"""Complete collapse: every input maps to one point, or a shared mean swamps the differences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._advice import CENTRE
from uniformity_monitor.rules._conditions import (
    NEVER,
    Condition,
    Conditional,
    Trouble,
    line_for_a_warning,
)
from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._opening import has_been_spread_out, is_gaining
from uniformity_monitor.rules._quality import (
    GIVE_QUALITY,
    are_labels_learnt,
    has_gained_quality,
    have_labels_slipped,
    only_the_baseline_tells,
    quality_holds,
)
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    RANK,
    count,
    is_lopsided,
    is_measurable,
    is_point,
    is_spread_out,
    is_zero,
    room_for_spread,
    rows_seen,
    tells_its_classes_apart,
)
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._shapes import is_narrow_cone, is_swamped
from uniformity_monitor.rules._thresholds import (
    CLIMB,
    PATIENCE,
    SPREAD_FLOOR,
    SPREAD_LEFT,
    WARMUP,
    WIDE_SPREAD,
)


def describe(report: Measurement, level: float | None = None) -> str:
    """The numbers that show a complete collapse."""
    if is_zero(report):
        return f"{count(report, 'zero_rows')} of {rows_seen(report)} rows are zero"
    fallen = f", down from {level:.2g}" if level else ""
    return (
        f"spread is {report.metrics['spread']:.2g}{fallen} (0 is one point, 1 is no shared mean) "
        f"and the effective rank is {report.metrics['effective_rank']:.3g}"
    )


def _trouble(course: Course, lead: str = "", *, grave: bool = True) -> Trouble:
    highest = course.past.best["spread"] or course.past.widest
    level = highest if highest > CLIMB * course.now("spread") else None
    return Trouble("spread", lead + describe(course.report, level), level, grave)


def _one_class_explains(rule: CompleteCollapse, course: Course) -> bool:
    """A class that holds most rows draws together first, before a rare one is told from it."""
    has_room = course.now("spread") >= rule.fall * room_for_spread(course.report)
    return is_lopsided(course.report) and has_room and not have_labels_slipped(course)


# The state.


def _one_point(rule: CompleteCollapse, course: Course, held_before: bool) -> Trouble | None:
    return (
        _trouble(course, "every input gives the same output: ") if is_point(course.report) else None
    )


def _nearly_one_point(rule: CompleteCollapse, course: Course, held_before: bool) -> Trouble | None:
    if is_zero(course.report) or (
        is_measurable(course.report) and course.now("spread") < rule.floor
    ):
        return _trouble(course, "the output is nearly one point: ")
    return None


def _fallen(rule: CompleteCollapse, course: Course, held_before: bool) -> Trouble | None:
    now, level = course.report, course.past.best["spread"]
    if not is_measurable(now) or not level:
        return None
    # Under a large mean, a sound layer's spread wavers more.
    loss = 1 - (rule.fall if level >= WIDE_SPREAD else rule.fall**2)
    lost = 1 - course.now("spread") / level
    learning = _one_class_explains(rule, course) and are_labels_learnt(course, course.start)
    if learning or (is_lopsided(now) and tells_its_classes_apart(now)):
        return None
    if lost <= line_for_a_warning(loss, held_before=held_before):
        return None
    vouched = course.pretrained and quality_holds(course)
    if vouched and is_spread_out(now) and not held_before:
        return None
    trouble = _trouble(course, grave=lost > loss)
    if only_the_baseline_tells(course):
        return replace(trouble, note=GIVE_QUALITY)
    if vouched and is_narrow_cone(now):
        return replace(trouble, note=CENTRE, to_check=())
    return trouble


def _swamped(rule: CompleteCollapse, course: Course, held_before: bool) -> Trouble | None:
    if not is_swamped(course.report):
        return None
    return _trouble(course, "a shared mean swamps the differences: ")


def _shrunk(rule: CompleteCollapse, course: Course, held_before: bool) -> Trouble | None:
    level, now = course.past.best["mean_norm"], course.now("mean_norm")
    vouched = quality_holds(course) and not have_labels_slipped(course)
    if not is_measurable(course.report) or (vouched and not held_before):
        return None
    if not level or now >= level * (rule.fall if held_before else rule.fall**2):
        return None
    words = f"the mean norm has shrunk from {level:.3g} to {now:.3g}"
    return Trouble("mean_norm", words, level, to_check=("hard-negative mining", "weight decay"))


# The stop.


def _unless_growing(rule: CompleteCollapse, course: Course) -> float:
    """A deep network grows out of a point, as BatchNorm's statistics or LayerScale's weights do."""
    return NEVER if is_gaining(course) and not has_been_spread_out(course) else 1


def _once_it_had_time(rule: CompleteCollapse, course: Course) -> float:
    is_young = course.age < 2 * rule.warmup
    if not has_been_spread_out(course) and (is_young or course.is_rising("spread")):
        return NEVER
    # Hard mining draws all rows together at first, while it sorts them.
    return NEVER if is_young and has_gained_quality(course, BY_LABELS) else 1


def _unless_harmless(rule: CompleteCollapse, course: Course) -> float:
    if course.pretrained:
        excused = only_the_baseline_tells(course) or quality_holds(course)
    elif course.past.best["spread"] < WIDE_SPREAD:
        # The level may be an untrained network's, which dips as it starts to learn.
        excused = course.age < 2 * rule.warmup or is_gaining(course)
    else:
        excused = course.spaced_checks < rule.warmup
    # A shared mean can be of use: under a dot product it is an item's popularity.
    is_of_use = has_gained_quality(course) and "alignment" not in course.report.metrics
    if excused or is_of_use or _one_class_explains(rule, course):
        return NEVER
    return 2 if course.is_rising("spread") else 1


def _only_while_sinking(rule: CompleteCollapse, course: Course) -> float:
    """A slow start looks the same for as long as it stands still."""
    # Under a small spread, the centred effective rank falls in a healthy start too.
    followed = ("spread", RANK) if is_spread_out(course.report) else ("spread",)
    sinking = any(map(course.is_sinking, followed)) and not is_gaining(course)
    return 1 if sinking and not course.pretrained and course.age >= 2 * rule.warmup else NEVER


_CONDITIONS = {
    "one point": Condition(_one_point, _unless_growing, steps_apart=1),
    "fallen": Condition(_fallen, _unless_harmless),
    "nearly one point": Condition(_nearly_one_point, _once_it_had_time, steps_apart=1),
    "swamped": Condition(_swamped, _only_while_sinking),
    "shrunk": Condition(_shrunk),
}


@dataclass(frozen=True, kw_only=True)
class CompleteCollapse(Conditional):
    """The output is one point, or its spread has sunk and is not coming back.

    Attributes:
        floor: A spread below this is collapsed.
        fall: The share of its level below which spread has collapsed.
        patience: The bad checks in a row that make an alert critical. A run that is mending gets
            twice as many.
        warmup: A layer that has never opened out gets twice so many checks to do so.
    """

    name: ClassVar[str] = "complete_collapse"
    title: ClassVar[str] = "Complete collapse"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = ("spread", "effective_rank")

    floor: float = SPREAD_FLOOR
    fall: float = SPREAD_LEFT
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_number(self, "floor", 0, 1)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)
