"""One metric's recent past, in the few numbers that the rules read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import correlation

from uniformity_monitor.rules._thresholds import PATIENCE, SMALL_CHANGE, STEADY_FALL

_KEPT = 3 * PATIENCE


@dataclass(frozen=True)
class Trend:
    recent: tuple[float, ...] = ()

    def with_value(self, value: float | None) -> Trend:
        if value is None or not math.isfinite(value):
            return self
        return Trend((*self.recent[1 - _KEPT :], value))

    @property
    def sustained(self) -> float:
        """What the last three values all reach, so that a spike sets no level."""
        return min(self.recent[-PATIENCE:]) if len(self.recent) >= PATIENCE else 0.0

    def is_falling(self) -> bool:
        """Whether the last value is clearly below the two before it."""
        return SMALL_CHANGE * self.recent[-1] < max(self.recent[-PATIENCE:])

    def rises_to(self, value: float, by: float = SMALL_CHANGE, within: int = _KEPT) -> bool:
        """Whether `value` has come up from the low of the last so many."""
        return value > by * min(self.recent[-within:], default=math.inf)

    def sinks_to(self, value: float) -> bool:
        """Whether all the values fall, too evenly for it to be noise, and `value` goes on so."""
        if len(self.recent) < _KEPT or min(self.recent) <= 0 or self.rises_to(value):
            return False
        start, middle, end = self.recent[:: _KEPT // 2]
        if min(start / middle, middle / end) < math.sqrt(SMALL_CHANGE):
            return False
        return correlation(range(_KEPT), [math.log(each) for each in self.recent]) < STEADY_FALL
