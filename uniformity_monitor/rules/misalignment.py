"""Misalignment: two views of a sample are no longer closer than two different samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._timeline import Timeline, can_judge, streak
from uniformity_monitor.rules.engine import Finding

ADVICE = (
    "Usual causes: views that are paired wrongly, augmentations that destroy the content, "
    "a regulariser that outweighs the invariance term, or too high a learning rate."
)


def is_paired(report: Report) -> bool:
    """Whether the report has an alignment, and enough spread to compare it with."""
    return "alignment" in report.metrics and can_judge(report) and report.metrics["spread"] > 0.1


def view_distance(report: Report) -> float:
    """Alignment as a share of the mean squared distance between samples, which is 2·spread."""
    return report.metrics["alignment"] / (2 * report.metrics["spread"])


@dataclass(frozen=True, kw_only=True)
class Misalignment:
    """Views that the run had aligned are nearly as far apart as unrelated samples."""

    name: ClassVar[str] = "misalignment"
    metrics: ClassVar[tuple[str, ...]] = ("alignment",)

    ceiling: float = 0.8
    patience: int = 3

    def __post_init__(self) -> None:
        require_number(self, "ceiling", 0)
        require_count(self, "patience", 1)

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        if not is_paired(history[-1]):
            return None
        line = Timeline.of(history, is_paired, self.patience)
        distance = [view_distance(report) for report in line.reports]
        bad = streak([value > max(self.ceiling, 2 * min(distance)) for value in distance])
        if not bad:
            return None
        return Finding(
            "critical" if bad >= self.patience else "warning",
            f"Views have stopped aligning: they are {distance[-1]:.0%} as far apart as "
            f"unrelated samples, up from {min(distance):.0%}. {ADVICE}",
            line.checks(bad),
        )
