"""Tell whether a layer is still untrained, or still adapting its pretrained statistics."""

from uniformity_monitor.rules._quality import quality_drops
from uniformity_monitor.rules._readings import RANK, is_flat, is_measurable, is_spread_out, is_wide
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._thresholds import (
    LARGE_CHANGE,
    PATIENCE,
    POINT_SPREAD,
    ROUNDING_SPREAD,
    SMALL_CHANGE,
    SMALL_SPREAD,
    SPREAD_FLOOR,
    WARNING_SHARE,
    WIDE_SPREAD,
)


def is_warming_up(run: RunState, warmup: int) -> bool:
    """Return whether it is too early to judge the layer, so that its problems raise no alert."""
    if not is_measurable(run.report) or run.now("spread") < ROUNDING_SPREAD:
        return False
    return _is_adapting(run, warmup) if run.pretrained else _is_still_untrained(run, warmup)


def has_been_healthy(run: RunState) -> bool:
    return run.past.began_healthy or run.past.healthy_checks >= PATIENCE


def has_been_spread_out(run: RunState) -> bool:
    return run.past.widest >= SMALL_SPREAD


def is_gaining(run: RunState) -> bool:
    """Return whether the spread is rising, or has risen and the rank is now rising."""
    spread, trend = run.now("spread"), run.past.trends["spread"]
    if spread < SPREAD_FLOOR:
        # This close to one point, the noise in the spread is larger than a small rise.
        return spread > ROUNDING_SPREAD and trend.rises_to(
            spread, LARGE_CHANGE, within=PATIENCE - 1
        )
    if is_spread_out(run.report) and run.is_rising(RANK):
        return True
    # Slow growth along a single direction is not a sign of learning.
    by = LARGE_CHANGE if is_flat(run.report) else SMALL_CHANGE
    return trend.sustained < WIDE_SPREAD and trend.rises_to(spread, by)


def _is_still_untrained(run: RunState, warmup: int) -> bool:
    """An untrained network looks collapsed, and can stay so through a long warm-up."""
    spread, past = run.now("spread"), run.past
    began = past.widest if run.baseline else max(past.widest, SPREAD_FLOOR)
    if has_been_healthy(run) or (spread < SPREAD_FLOOR and has_been_spread_out(run)):
        return False
    has_sunk = any(spread < line <= began for line in (SPREAD_FLOOR, POINT_SPREAD))
    has_spread = past.trends["spread"].sustained >= WIDE_SPREAD
    is_young = run.age <= 2 * warmup - PATIENCE
    return is_gaining(run) or (is_young and not has_sunk and not has_spread)


def _is_adapting(run: RunState, warmup: int) -> bool:
    """While a pretrained BatchNorm adapts to new data, quality dips and spread and rank rise."""
    start = run.start
    opened = all(run.now(metric) > start.metrics[metric] for metric in ("spread", RANK))
    degraded = any(drop.share >= WARNING_SHARE for drop in quality_drops(run))
    return opened and not degraded and not is_wide(start) and run.age <= warmup
