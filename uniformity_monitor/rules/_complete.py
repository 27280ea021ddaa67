"""Complete collapse: every input maps to one point, or a shared mean swamps the differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import correlation
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._readings import (
    RANK,
    SMALL_SPREAD,
    count,
    is_measurable,
    is_point,
    is_zero,
    rows_seen,
    scaled_floor,
    warning_share,
)
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._timeline import Timeline, held, is_rising, latest, streak

ADVICE = (
    "Usual causes: nothing keeps samples apart (negatives, a variance term, or stop-gradient with "
    "a predictor), too much weight decay, or too high a learning rate. "
    "WassersteinLoss or VNELoss from uniformity_monitor.losses can be added as a guard."
)

_HALF = 0.5
_LOW_RANK = 3.0
_LOW_RANK_IF_SINKING = 3.5
_FEW_DIRECTIONS = 6.0
_RANK_FALL = 1 / 3
# An untrained network's spread can dip threefold as it starts to learn.
_UNTRAINED_FALL = 0.2
_FAR_BELOW = 0.1
_WARNING_MARGIN = 4 / 3
_SINKING = 0.98
_EVEN_FALL = -0.9
_ROUNDING_SPREAD = 1e-13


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


@dataclass(frozen=True, kw_only=True)
class CompleteCollapse:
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

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        now = history[-1]
        found = [self._point(history)]
        if is_measurable(now):
            line = Timeline.of(history, is_measurable, self._long_patience)
            found += [
                self._fallen(line),
                self._sinking(line),
                self._stuck(line),
                self._slipped(line),
            ]
        # Of the worst findings, the first is the most telling.
        worst = max(filter(None, found), key=lambda f: f.severity == "critical", default=None)
        if worst is None:
            return None
        title = (
            "Complete collapse" if worst.severity == "critical" else "Possible complete collapse"
        )
        message = f"{title}: {worst.message}; {describe(now)}. {ADVICE}"
        return Finding(worst.severity, message, worst.checks)

    @property
    def _long_patience(self) -> int:
        return max(2 * self.warmup, 2 * self.patience, 3)

    def _trained_level(self, spread: Sequence[float]) -> float:
        """The highest spread held after the warm-up."""
        return max(held(spread)[max(self.warmup - 1, 0) :], default=0.0)

    def _point(self, history: Sequence[Report]) -> Finding | None:
        checks = latest(history, is_point, self.patience)
        if not checks:
            return None
        # A deep network's output grows out of a point as BatchNorm's running statistics catch up.
        first, last = (history[i].metrics["spread"] for i in (-checks, -1))
        growing = not is_zero(history[-1]) and last > max(1.5 * first, _ROUNDING_SPREAD)
        critical = checks == self.patience and not growing
        return _finding(critical, "every input gives the same output", checks)

    def _fallen(self, line: Timeline) -> Finding | None:
        spread, rank = line.values("spread"), line.values("effective_rank")
        peak, best_rank = max(held(spread)), max(held(rank))
        limit = peak * (self.fall if peak >= _HALF else min(self.fall, _UNTRAINED_FALL))
        bad = streak(
            [
                spread[i] < limit and (mean_dominates(report) or rank[i] < _RANK_FALL * best_rank)
                for i, report in enumerate(line.reports)
            ]
        )
        if not bad:
            return None
        was_healthy = self._trained_level(spread) >= _HALF
        # A network that starts with a small spread can lose most of it and still unfold.
        may_unfold = peak < SMALL_SPREAD and spread[-1] > _FAR_BELOW * self.floor
        old_enough = line.age() >= (self._long_patience if may_unfold else self.warmup)
        lasting = bad >= self.patience and (was_healthy or old_enough)
        recovering = is_rising(spread) and not (was_healthy and bad >= 2 * self.patience)
        what = f"the spread has fallen from {peak:.2g}"
        return _finding(lasting and not recovering, what, line.checks(bad))

    def _sinking(self, line: Timeline) -> Finding | None:
        bad = streak([is_swamped(report, _LOW_RANK_IF_SINKING) for report in line.reports])
        if not bad or line.age() < self.warmup:
            return None
        spread, window = line.values("spread"), self._long_patience
        # Under a small spread, the centred rank falls in a healthy start too.
        curves = [spread] if spread[-1] < SMALL_SPREAD else [spread, line.values(RANK)]
        sunk = any(curve[-1] < _SINKING**2 * max(held(curve)) for curve in curves)
        if not sunk or (spread[-1] >= max(held(spread)) and is_rising(spread)):
            return None
        critical = (
            min(bad, line.age()) >= window
            and any(_keeps_falling(curve[-window:]) for curve in curves)
            # A loss that ignores the mean lets it drift while the rank grows.
            and not any(map(is_rising, curves))
        )
        what = "a shared mean dominates, and what varies beside it is shrinking"
        return _finding(critical, what, line.checks(bad))

    def _stuck(self, line: Timeline) -> Finding | None:
        spread, overdue = line.values("spread"), line.age() >= self._long_patience
        if bad := streak([value < self.floor for value in spread]):
            critical = overdue and bad >= self.patience and not is_rising(spread)
            return _finding(critical, "the output is nearly one point", line.checks(bad))
        bad = streak([is_swamped(report) for report in line.reports])
        if overdue and bad >= self._long_patience:
            what = "a shared mean still dominates, as in a network that has not begun to learn"
            return _finding(False, what, line.checks(bad))
        return None

    def _slipped(self, line: Timeline) -> Finding | None:
        spread = line.values("spread")
        peak = self._trained_level(spread)
        limit = peak * warning_share(self.fall, _WARNING_MARGIN)
        bad = streak([value < limit for value in spread])
        if peak < _HALF or not bad:
            return None
        return _finding(False, f"the spread has fallen from {peak:.2g}", line.checks(bad))


def _keeps_falling(values: Sequence[float]) -> bool:
    """Whether the values fall in both halves, and too evenly for it to be noise."""
    start, middle, end = values[0], values[len(values) // 2], values[-1]
    falling = all(after < _SINKING * before for before, after in pairwise((start, middle, end)))
    logs = [math.log(max(value, _ROUNDING_SPREAD)) for value in values]
    return falling and logs[-1] < logs[0] and correlation(range(len(logs)), logs) < _EVEN_FALL


def _finding(critical: bool, what: str, checks: int) -> Finding:
    return Finding("critical" if critical else "warning", what, checks)
