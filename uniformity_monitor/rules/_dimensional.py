"""Dimensional collapse: the embeddings vary along few directions, or far fewer than they did."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._readings import (
    RANK,
    is_measurable,
    is_paired,
    is_spread_out,
    isotropic_rank,
    scaled_floor,
    view_distance,
    warning_share,
)
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._timeline import Timeline, held, is_rising, streak

ADVICE = (
    "Usual causes: a missing stop-gradient or predictor, a missing or weak covariance or "
    "redundancy term, too much weight decay, or too high a learning rate. "
    "WassersteinLoss or VNELoss from uniformity_monitor.losses can be added to raise the rank."
)

# Under a larger mean, the centred rank is that of an untrained network's small differences.
_LEVEL_SPREAD = 0.3
_ONE_DIRECTION = 1.1
_CLIMB = 1.25
_WARMUPS_TO_SETTLE = 4
_ABOVE_UNTRAINED = 100.0
_NEARLY_ISOTROPIC = 0.75
_DOUBTFUL_FALL = 0.6
_WARNING_MARGIN = 1.5
_ALIGNED = 0.35


def describe(report: Report) -> str:
    """The numbers that show a dimensional collapse."""
    return (
        f"the centred effective rank is {report.metrics[RANK]:.3g} (isotropic data would score "
        f"{isotropic_rank(report):.0f} at N={report.n_samples}, d={report.dim})"
    )


@dataclass(frozen=True, kw_only=True)
class DimensionalCollapse:
    """The centred effective rank is near 1, or far below a level that the run had held.

    Attributes:
        floor: A rank below this is collapsed, if it does not rise. It is lower for d under 6.
            After twice the warm-up, a warning comes at 1.5 times this.
        fall: The share of a level below which the run has collapsed. A warning comes at 1.5
            times this share.
        patience: The bad checks in a row that make an alert critical. A run that was healthy
            and is rising again gets twice as many.
        warmup: The check from which levels count and an alert can be critical.
    """

    name: ClassVar[str] = "dimensional_collapse"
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

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        now = history[-1]
        if not is_spread_out(now):
            return None
        line = Timeline.of(history, is_measurable, self.patience + self.warmup)
        rank = line.values(RANK)
        trained, doubtful = self._levels(line)
        floor = scaled_floor(now, self.floor)
        # A doubtful level must fall further, and can stop a run only if it was high.
        high = doubtful if _is_high(doubtful, now) else 0.0
        deep = self.fall * _DOUBTFUL_FALL
        early = warning_share(self.fall, _WARNING_MARGIN)
        aligned = self._aligned_level(line)
        started = line.age() >= 2 * self.warmup
        low = scaled_floor(now, _WARNING_MARGIN * self.floor) if started else floor
        warn_at = max(low, early * max(trained, high, aligned), deep * doubtful)
        stop_at = max(floor, self.fall * trained, deep * high)
        bad = streak([value < warn_at for value in rank])
        if not bad:
            return None
        lasted = streak([value < stop_at for value in rank])
        if trained > 2 * floor:
            critical = lasted >= self.patience * (2 if is_rising(rank) else 1)
        else:
            critical = lasted >= self.patience and not self._may_be_starting(line, bad)
        title = "Dimensional collapse" if critical else "Possible dimensional collapse"
        peak = max(trained, doubtful, aligned)
        fallen = f", down from {peak:.3g}" if peak > _CLIMB * rank[-1] else ""
        message = f"{title}: {describe(now)}{fallen}. {ADVICE}"
        return Finding("critical" if critical else "warning", message, line.checks(bad))

    def _aligned_level(self, line: Timeline) -> float:
        """The highest rank held with close views, and not in passing. A fall from it warns."""
        rank = line.values(RANK)
        return max(
            (
                level
                for entry, level in enumerate(held(rank))
                if line.age(entry) >= self.warmup
                and rank[entry] >= rank[max(entry - 2, 0)]
                and _is_aligned(line.reports[entry])
            ),
            default=0.0,
        )

    def _may_be_starting(self, line: Timeline, bad: int) -> bool:
        """Whether a run that has held no trained level may yet be on its way to one."""
        rank, spread = line.values(RANK), line.values("spread")
        # A low rank that has not moved may be an untrained network's, and gets twice as long.
        unmoved = rank[-1] > max(0.9 * max(rank), _ONE_DIRECTION)
        # A network that leaves its untrained state grows one direction first, then others.
        unfolding = spread[-1] < 0.9 and is_rising(spread, max(self.patience, 2))
        return (
            line.age() < self.warmup * (2 if unmoved else 1)
            or unfolding
            or is_rising(rank)
            or rank[-1] > _CLIMB * min(rank[-bad:])
        )

    def _levels(self, line: Timeline) -> tuple[float, float]:
        """The highest rank that the trained network held, and the highest that may be untrained.

        With BatchNorm and a slow start, a healthy run holds a high rank and then settles far
        below it. A level is the trained network's if the run climbed to it, held it late, or
        left it in a way that settling does not.
        """
        rank, spread = line.values(RANK), line.values("spread")
        trained = doubtful = 0.0
        for entry, (level, level_spread) in enumerate(zip(held(rank), held(spread), strict=True)):
            if entry + 1 < self.warmup or level_spread < _LEVEL_SPREAD or level <= trained:
                continue
            # BatchNorm's running statistics raise the rank too, but the spread along with it.
            climbed = any(
                level > _CLIMB * rank[i] and spread[i] > 0.9 * level_spread for i in range(entry)
            )
            late = line.age(entry) >= _WARMUPS_TO_SETTLE * self.warmup
            if climbed or late or not _may_be_settling(line.reports[entry:]):
                trained = level
            elif line.age(entry) >= self.warmup and (
                _is_high(level, line.reports[entry]) or not is_paired(line.reports[entry])
            ):
                doubtful = max(doubtful, level)
        return trained, doubtful


def _is_high(rank: float, report: Report) -> bool:
    """Whether a rank is above what an untrained network has been seen to give."""
    return rank >= min(_ABOVE_UNTRAINED, _NEARLY_ISOTROPIC * isotropic_rank(report))


def _is_aligned(report: Report) -> bool:
    spread_out = report.metrics["spread"] >= _LEVEL_SPREAD
    return spread_out and is_paired(report) and view_distance(report) < _ALIGNED


def _may_be_settling(reports: Sequence[Report]) -> bool:
    """Settling brings the views closer. With no views to tell by, it is at least gradual."""
    if is_paired(reports[0]) and is_paired(reports[-1]):
        return view_distance(reports[-1]) < 0.9 * view_distance(reports[0])
    return all(b.metrics[RANK] > 0.4 * a.metrics[RANK] for a, b in pairwise(reports))
