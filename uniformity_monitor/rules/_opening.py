"""Whether a layer is still on its way out of the state that it was given in."""

from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._quality import losses
from uniformity_monitor.rules._readings import RANK, is_measurable, is_spread_out
from uniformity_monitor.rules._shapes import is_flat
from uniformity_monitor.rules._start import is_wide
from uniformity_monitor.rules._thresholds import (
    CLIMB,
    PATIENCE,
    POINT_SPREAD,
    RISE,
    ROUNDING_SPREAD,
    SMALL_SPREAD,
    SPREAD_FLOOR,
    WARNING_SHARE,
    WIDE_SPREAD,
)


def is_opening_out(course: Course, warmup: int) -> bool:
    """What is wrong with such a layer raises no alert. It cannot be judged yet."""
    if not is_measurable(course.report) or course.now("spread") < ROUNDING_SPREAD:
        return False
    return _is_adapting(course, warmup) if course.pretrained else _is_unfolding(course, warmup)


def has_been_open(course: Course) -> bool:
    return course.past.open_checks >= PATIENCE


def has_been_spread_out(course: Course) -> bool:
    return course.past.widest >= SMALL_SPREAD


def is_gaining(course: Course) -> bool:
    """Whether the spread is rising, or has risen and now the rank is."""
    spread, trend = course.now("spread"), course.past.trends["spread"]
    if spread < SPREAD_FLOOR:
        # So near a point, spread wavers by more than a feeble rise.
        return spread > ROUNDING_SPREAD and trend.rises_to(spread, CLIMB, within=PATIENCE - 1)
    if is_spread_out(course.report) and course.is_rising(RANK):
        return True
    # One direction that creeps outwards is not a layer that opens.
    by = CLIMB if is_flat(course.report) else RISE
    return trend.held < WIDE_SPREAD and trend.rises_to(spread, by)


def _is_unfolding(course: Course, warmup: int) -> bool:
    """An untrained network looks collapsed, and can stay so through a long warm-up."""
    spread, past = course.now("spread"), course.past
    began = past.widest if course.baseline else max(past.widest, SPREAD_FLOOR)
    if has_been_open(course) or (spread < SPREAD_FLOOR and has_been_spread_out(course)):
        return False
    has_sunk = any(spread < line <= began for line in (SPREAD_FLOOR, POINT_SPREAD))
    has_spread = past.trends["spread"].held >= WIDE_SPREAD
    is_young = course.age <= 2 * warmup - PATIENCE
    return is_gaining(course) or (is_young and not has_sunk and not has_spread)


def _is_adapting(course: Course, warmup: int) -> bool:
    """While a pretrained BatchNorm's statistics move to new data, quality dips and rows open."""
    start = course.start
    opened = all(course.now(metric) > start.metrics[metric] for metric in ("spread", RANK))
    ruined = any(loss.share >= WARNING_SHARE for loss in losses(course))
    return opened and not ruined and not is_wide(start) and course.age <= warmup
