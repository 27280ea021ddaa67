"""Dimensional collapse: the embeddings vary along few directions, or far fewer than they did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._timeline import Timeline, can_judge, streak
from uniformity_monitor.rules.complete import is_point
from uniformity_monitor.rules.engine import Finding

RANK = "centred_effective_rank"
ADVICE = (
    "Usual causes: a missing stop-gradient or predictor, a missing or weak covariance or "
    "redundancy term, too much weight decay, or too high a learning rate. "
    "WassersteinLoss or VNELoss from uniformity_monitor.losses can be added to raise the rank."
)


@dataclass(frozen=True, kw_only=True)
class DimensionalCollapse:
    """The centred effective rank is near 1, or far below a level that the run had held."""

    name: ClassVar[str] = "dimensional_collapse"
    metrics: ClassVar[tuple[str, ...]] = (RANK,)

    floor: float = 2.5
    fall: float = 0.25
    patience: int = 3
    warmup: int = 5

    def __post_init__(self) -> None:
        require_number(self, "floor", 0)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        if not can_judge(history[-1]) or is_point(history[-1]):
            return None
        line = Timeline.of(history, can_judge, self.patience)
        rank = line.values(RANK)
        peak = max(line.values("effective_rank")[self.warmup :], default=0)
        bad = streak([value < max(self.floor, self.fall * peak) for value in rank])
        if not bad:
            return None
        lasting = bad >= self.patience and len(rank) > self.warmup
        return Finding(
            "critical" if lasting and rank[-1] <= 1.05 * rank[-self.patience] else "warning",
            f"Dimensional collapse: the centred effective rank is {rank[-1]:.3g}. {ADVICE}",
            line.checks(bad),
        )
