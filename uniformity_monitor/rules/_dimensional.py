"""Dimensional collapse: the embeddings vary along few directions, or far fewer than they did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import (
    NEVER,
    Condition,
    Conditional,
    Trouble,
    line_for_a_warning,
)
from uniformity_monitor.rules._course import Course, Level, has_left_abruptly, have_views_closed
from uniformity_monitor.rules._opening import has_been_spread_out, is_gaining
from uniformity_monitor.rules._quality import (
    GIVE_QUALITY,
    are_labels_learnt,
    has_gained_quality,
    have_labels_slipped,
    is_retrieval_at_its_ceiling,
    losses,
    only_the_baseline_tells,
    quality_holds,
    were_labels_given_away,
)
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    BY_VIEWS,
    RANK,
    has_a_shape,
    has_room_for_its_task,
    is_paired,
    isotropic_rank,
    view_distance,
)
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._shapes import has_no_tail, is_flat, is_swamped
from uniformity_monitor.rules._thresholds import (
    CLIMB,
    FEW_DIRECTIONS,
    HIGH_RANK,
    LOW_RANK,
    PATIENCE,
    RANK_FLOOR,
    RANK_LEFT,
    VIEWS_APART,
    WARMUP,
)


def describe(report: Measurement, level: float | None = None) -> str:
    """The numbers that show a dimensional collapse."""
    fallen = f", down from {level:.3g}" if level else ""
    return (
        f"the centred effective rank is {report.metrics[RANK]:.3g}{fallen} (isotropic data would "
        f"score {isotropic_rank(report):.0f} at N={report.n_samples}, d={report.dim})"
    )


def _trouble(course: Course, level: float, *, grave: bool = True) -> Trouble:
    fell_from = level if level > CLIMB * course.now(RANK) else None
    note = GIVE_QUALITY if only_the_baseline_tells(course) else ""
    return Trouble(RANK, describe(course.report, fell_from), fell_from, grave, note)


def _highest(course: Course) -> float:
    past = course.past
    return max(past.earned_rank.value, past.early_rank.value) or course.start.metrics[RANK]


def _earned(course: Course) -> Level:
    """An early level counts too, unless the way it was left is how an untrained network settles."""
    earned, early = course.past.earned_rank, course.past.early_rank
    if early.report is None or early.value <= earned.value:
        return earned
    if "alignment" in early.report.metrics:
        # Views also close as rows lose directions, but then fewer of them find their partner.
        harmed = early.value >= HIGH_RANK and any(loss.share for loss in losses(course, BY_VIEWS))
        return earned if have_views_closed(early.report, course.report) and not harmed else early
    return early if has_left_abruptly(course) else earned


def _was_aligned(report: Measurement) -> bool:
    """Whether its views were as close as training usually has to bring them."""
    return is_paired(report) and view_distance(report) < VIEWS_APART / 2


def _is_low(rule: DimensionalCollapse, course: Course) -> bool:
    return is_flat(course.report, rule.floor * LOW_RANK / RANK_FLOOR)


def _labels_need_no_more(course: Course) -> bool:
    holds = quality_holds(course, BY_LABELS) and not have_labels_slipped(course)
    return holds and has_room_for_its_task(course.report)


def _is_vouched_for(course: Course) -> bool:
    """Whether a quality that could have shown harm shows none."""
    if is_retrieval_at_its_ceiling(course):
        return False
    if course.pretrained and _labels_need_no_more(course):
        # A fine-tune that sheds directions for its classes loses nothing on them.
        first = losses(course, BY_LABELS)[0]
        if first.now >= first.level:
            return True
    # From scratch, a run that collapses often keeps the kNN accuracy of its untrained network.
    by_views = quality_holds(course) and quality_holds(course, BY_VIEWS)
    return by_views and course.now(RANK) >= FEW_DIRECTIONS


def _has_learnt_its_classes(course: Course, level: Level) -> bool:
    learnt = are_labels_learnt(course, level.report) and not were_labels_given_away(course)
    return learnt and has_room_for_its_task(course.report)


# The state.


def _fallen(rule: DimensionalCollapse, course: Course, held_before: bool) -> Trouble | None:
    level, loss = _earned(course), 1 - rule.fall
    if not has_a_shape(course.report) or not level.value or _has_learnt_its_classes(course, level):
        return None
    lost = 1 - course.now(RANK) / level.value
    if lost <= line_for_a_warning(loss, held_before=held_before):
        return None
    if _is_vouched_for(course) and not held_before:
        return None
    return _trouble(course, level.value, grave=lost > loss)


def _settled(rule: DimensionalCollapse, course: Course, held_before: bool) -> Trouble | None:
    """From a rank that may have been the untrained network's, if there is cause to doubt that."""
    early, loss = course.past.early_rank, 1 - rule.fall
    if (
        not has_a_shape(course.report)
        or early.report is None
        or _has_learnt_its_classes(course, early)
    ):
        return None
    lost = 1 - course.now(RANK) / early.value
    if lost <= line_for_a_warning(loss, held_before=held_before):
        return None
    if losses(course):
        vouched = quality_holds(course) and not is_retrieval_at_its_ceiling(course)
    else:
        vouched = have_views_closed(early.report, course.report) and not _was_aligned(early.report)
    doubtful = _was_aligned(early.report) or (early.value >= HIGH_RANK and lost > loss)
    return _trouble(course, early.value) if held_before or (doubtful and not vouched) else None


def _flat(rule: DimensionalCollapse, course: Course, held_before: bool) -> Trouble | None:
    flat = has_a_shape(course.report) and is_flat(course.report, rule.floor)
    return _trouble(course, _highest(course)) if flat else None


def _low(rule: DimensionalCollapse, course: Course, held_before: bool) -> Trouble | None:
    """Healthy runs pass just above the floor, so there it is trouble only to stay."""
    stalled = held_before or (course.age >= 2 * rule.warmup and not is_gaining(course))
    low = has_no_tail(course.report) or (stalled and _is_low(rule, course))
    return _trouble(course, _highest(course)) if low and has_a_shape(course.report) else None


# The stop.


def _unless_excused(rule: DimensionalCollapse, course: Course) -> float:
    is_young = not course.pretrained and course.spaced_checks < rule.warmup
    harmless = _labels_need_no_more(course) or _is_vouched_for(course)
    if is_young or harmless or only_the_baseline_tells(course):
        return NEVER
    return 2 if course.is_rising(RANK) else 1


def _unless_gaining(rule: DimensionalCollapse, course: Course) -> float:
    """A network that leaves its untrained state grows one direction first, and then others."""
    never_high = _earned(course).value <= 2 * rule.floor
    starting = course.age < rule.warmup or is_gaining(course) or not has_been_spread_out(course)
    # Ordered labels, such as the bins of a regression, need only one direction.
    supervised = "alignment" not in course.report.metrics and has_gained_quality(course, BY_LABELS)
    if supervised and _earned(course).value < HIGH_RANK:
        return NEVER
    return NEVER if never_high and starting else _unless_excused(rule, course)


def _only_while_sinking(rule: DimensionalCollapse, course: Course) -> float:
    sinking = _is_low(rule, course) and course.is_sinking(RANK)
    return _unless_gaining(rule, course) if sinking else NEVER


_CONDITIONS = {
    "fallen": Condition(_fallen, _unless_excused),
    "flat": Condition(_flat, _unless_gaining),
    "low": Condition(_low, _only_while_sinking),
    "settled": Condition(_settled),
}


@dataclass(frozen=True, kw_only=True)
class DimensionalCollapse(Conditional):
    """The centred effective rank is near 1, or far below a level that the run had held.

    Attributes:
        floor: A rank below this is collapsed. It is lower for d under 6. Under 1.5 times this, a
            rank is warned, and collapsed if it keeps sinking.
        fall: The share of its level below which the rank has collapsed.
        patience: The bad checks in a row that make an alert critical. A run that is mending gets
            twice as many.
        warmup: The check from which training can earn a level, and an alert can be critical.
    """

    name: ClassVar[str] = "dimensional_collapse"
    title: ClassVar[str] = "Dimensional collapse"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = (RANK,)

    floor: float = RANK_FLOOR
    fall: float = RANK_LEFT
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_number(self, "floor", 0)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Measurement) -> bool:
        """Rows that shrink to a point can gain rank, which is no recovery."""
        return has_a_shape(report) and not is_swamped(report)
