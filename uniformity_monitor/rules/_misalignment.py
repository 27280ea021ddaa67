"""Misalignment: two views of a sample are no longer closer than two different samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._readings import is_paired, view_distance
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._timeline import Timeline, held, is_rising, streak

ADVICE = (
    "Usual causes: views that are paired wrongly, augmentations that destroy the content, "
    "a regulariser that outweighs the invariance term, or too high a learning rate."
)
UNRELATED = 0.9

_WARNING_SHARE = 0.75


def describe(report: Report) -> str:
    """The numbers that show a misalignment."""
    return (
        f"alignment is {report.metrics['alignment']:.3g}, which is "
        f"{view_distance(report):.0%} of the squared distance between unrelated samples"
    )


@dataclass(frozen=True, kw_only=True)
class Misalignment:
    """Views that the run had aligned are nearly as far apart as unrelated samples.

    Views that never align raise a warning only, since the monitor's views may be at fault.

    Attributes:
        ceiling: The distance between views, as a share of that between samples, that is critical.
        rise: How many times its best level the distance must also be.
        patience: The bad checks in a row that make an alert critical.
        warmup: The check from which an alert can be critical.
    """

    name: ClassVar[str] = "misalignment"
    metrics: ClassVar[tuple[str, ...]] = ("alignment",)

    ceiling: float = 0.7
    rise: float = 2.0
    patience: int = 3
    warmup: int = 5

    def __post_init__(self) -> None:
        require_number(self, "ceiling", 0)
        require_number(self, "rise", 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Report) -> bool:
        return is_paired(report)

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        now = history[-1]
        if not is_paired(now):
            return None
        line = Timeline.of(history, is_paired, self.patience + self.warmup)
        distance = [view_distance(report) for report in line.reports]
        # The first checks set no level: BatchNorm's running statistics distort them.
        levels = held([-value for value in distance])[max(self.warmup - 1, 0) :]
        best = -max(levels, default=-float("inf"))
        warn_at = max(_WARNING_SHARE * self.ceiling, self.rise * best)
        if bad := streak([value > warn_at for value in distance]):
            lasting = streak([value > max(self.ceiling, warn_at) for value in distance])
            improving = is_rising([1 / value for value in distance[-bad:]], self.patience)
            return Finding(
                "critical" if lasting >= self.patience and not improving else "warning",
                f"Views have stopped aligning: {describe(now)}, up from {best:.0%}. {ADVICE}",
                line.checks(bad),
            )
        bad = streak([value > UNRELATED for value in distance])
        if min(bad, line.age()) >= max(2 * self.warmup, self.patience):
            message = f"Views are not aligning: {describe(now)}. {ADVICE}"
            return Finding("warning", message, line.checks(bad))
        return None
