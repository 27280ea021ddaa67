"""One metric's recent values, and whether they rise or fall."""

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
        """The lowest of the last three values, so that a spike sets no reference."""
        return min(self.recent[-PATIENCE:]) if len(self.recent) >= PATIENCE else 0.0

    def is_falling(self) -> bool:
        """Return whether the last value is clearly below the higher of the two before it."""
        return SMALL_CHANGE * self.recent[-1] < max(self.recent[-PATIENCE:])

    def rises_to(self, value: float, by: float = SMALL_CHANGE, within: int = _KEPT) -> bool:
        """Return whether `value` exceeds `by` times the lowest of the last `within` values."""
        return value > by * min(self.recent[-within:], default=math.inf)

    def sinks_to(self, value: float) -> bool:
        """Return whether the values fall too steadily for noise, and `value` does not rise."""
        if len(self.recent) < _KEPT or min(self.recent) <= 0 or self.rises_to(value):
            return False
        start, middle, end = self.recent[:: _KEPT // 2]
        if min(start / middle, middle / end) < math.sqrt(SMALL_CHANGE):
            return False
        return correlation(range(_KEPT), [math.log(each) for each in self.recent]) < STEADY_FALL
