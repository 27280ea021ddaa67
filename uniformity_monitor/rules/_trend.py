"""One metric's past, in the few numbers that the rules read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import correlation

_KEPT = 10
_HOLD = 3
_RISE, _RISE_WINDOW = 1.05, 8
_SINKING = 0.98
_EVEN_FALL = -0.9


@dataclass(frozen=True)
class Trend:
    recent: tuple[float, ...] = ()
    peak: float = 0.0
    """The highest level so far."""
    low: float = math.inf
    count: int = 0

    def then(self, value: float | None) -> Trend:
        if value is None or not math.isfinite(value):
            return self
        recent = (*self.recent[1 - _KEPT :], value)
        return Trend(
            recent, max(self.peak, Trend(recent).level), min(self.low, value), self.count + 1
        )

    @property
    def now(self) -> float:
        return self.recent[-1]

    @property
    def level(self) -> float:
        """What the last three values all reach, so that a spike sets no level."""
        return min(self.recent[-_HOLD:]) if len(self.recent) >= _HOLD else 0.0

    def is_rising(self, window: int = _RISE_WINDOW) -> bool:
        """Whether the last value has come up from its recent low."""
        return self.now > _RISE * min(self.recent[-window:])

    def is_climbing(self) -> bool:
        """Whether it has risen for three values in a row, or by more than a wobble."""
        low = min(self.recent[-_RISE_WINDOW:])
        return self.level > _RISE * low or self.now > _RISE**2 * low

    def is_sinking(self) -> bool:
        """Whether the last ten values fall in both halves, and too evenly for it to be noise."""
        if len(self.recent) < _KEPT or min(self.recent) <= 0:
            return False
        start, middle = self.recent[0], self.recent[_KEPT // 2]
        if middle >= _SINKING * start or self.now >= _SINKING * middle:
            return False
        return correlation(range(_KEPT), [math.log(value) for value in self.recent]) < _EVEN_FALL
