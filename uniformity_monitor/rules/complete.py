"""Complete collapse: every input maps to one point, or a shared mean swamps the differences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._timeline import MIN_SAMPLES, Timeline, can_judge, latest, streak
from uniformity_monitor.rules.engine import Finding
from uniformity_monitor.rules.rows import count, rows_seen

ADVICE = (
    "Usual causes: nothing in the loss keeps samples apart (negatives, a variance term, "
    "stop-gradient with a predictor), too much weight decay, or too high a learning rate. "
    "WassersteinLoss or VNELoss from uniformity_monitor.losses can be added as a guard."
)


def is_point(report: Report) -> bool:
    """Whether the rows are one point, up to rounding, or nearly all zero."""
    if count(report, "zero_rows") >= max(0.9 * rows_seen(report), MIN_SAMPLES):
        return True
    return can_judge(report) and report.metrics["spread"] < 1e-6


@dataclass(frozen=True, kw_only=True)
class CompleteCollapse:
    """The spread of the unit rows, 0 at a point and 1 around a zero mean, has sunk."""

    name: ClassVar[str] = "complete_collapse"
    metrics: ClassVar[tuple[str, ...]] = ("spread", "effective_rank")

    floor: float = 0.002
    fall: float = 0.4
    patience: int = 3
    warmup: int = 5

    def __post_init__(self) -> None:
        require_number(self, "floor", 0, 1)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        if checks := latest(history, is_point, self.patience):
            message = f"Complete collapse: the output is one point. {ADVICE}"
            return Finding("critical" if checks == self.patience else "warning", message, checks)
        if not can_judge(history[-1]):
            return None
        line = Timeline.of(history, can_judge, self.patience)
        spread = line.values("spread")
        limit = max(self.floor, self.fall * max(spread))
        bad = streak([value < limit for value in spread])
        if not bad:
            return None
        lasting = bad >= self.patience and len(spread) > self.warmup
        return Finding(
            "critical" if lasting and spread[-1] <= spread[-self.patience] else "warning",
            f"Complete collapse: spread is {spread[-1]:.2g}, from {max(spread):.2g}. {ADVICE}",
            line.checks(bad),
        )
