"""Misalignment: two views of a sample are no longer closer than two different samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import NEVER, Condition, Conditional, Problem
from uniformity_monitor.rules._quality import quality_holds
from uniformity_monitor.rules._readings import is_paired, view_distance
from uniformity_monitor.rules._run_state import CLOSENESS, RunState
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import (
    CEILING,
    PATIENCE,
    VIEWS_APART,
    WARMUP,
    WARNING_SHARE,
)


def describe(report: Measurement) -> str:
    """Return the numbers that show a misalignment, as text."""
    return (
        f"alignment is {report.metrics['alignment']:.3g}, which is "
        f"{view_distance(report):.0%} of the squared distance between unrelated samples"
    )


def are_unrelated(report: Measurement) -> bool:
    return is_paired(report) and view_distance(report) > CEILING


def _is_harmless(run: RunState) -> bool:
    """In a fine-tune, quality decides, since views may drift apart while labels are learnt."""
    return run.pretrained and quality_holds(run)


def _drifted_apart(rule: Misalignment, run: RunState, was_warned: bool) -> Problem | None:
    now, closest = run.report, run.past.best[CLOSENESS]
    if not is_paired(now) or not closest or (_is_harmless(run) and not was_warned):
        return None
    level, distance = 1 / closest, view_distance(now)
    line = max(WARNING_SHARE * rule.ceiling, rule.rise * level)
    if distance <= ((line + level) / 2 if was_warned else line):
        return None
    severe = distance > max(rule.ceiling, line)
    return Problem("alignment", f"{describe(now)}, up from {level:.0%}", is_severe=severe)


def _never_aligned(rule: Misalignment, run: RunState, was_warned: bool) -> Problem | None:
    had_time = run.age >= 2 * rule.warmup and run.past.best[CLOSENESS] <= 1 / CEILING
    if had_time and are_unrelated(run.report) and not _is_harmless(run):
        return Problem("alignment", f"views are not aligning: {describe(run.report)}")
    return None


def _unless_realigning(rule: Misalignment, run: RunState) -> float:
    realigning = run.past.trends[CLOSENESS].rises_to(run.now(CLOSENESS), within=PATIENCE - 1)
    return NEVER if realigning or _is_harmless(run) or run.spaced_checks < rule.warmup else 1


_CONDITIONS = {
    "drifted apart": Condition(_drifted_apart, _unless_realigning),
    "never aligned": Condition(_never_aligned),
}


@dataclass(frozen=True, kw_only=True)
class Misalignment(Conditional):
    """Views that the run had aligned are nearly as far apart as unrelated samples.

    Views that never align raise a warning only, since the monitor's views may be at fault.

    Attributes:
        ceiling: The distance between views, as a share of that between samples, that is critical.
        rise: The distance must also be this many times its best value so far.
        patience: The bad checks in a row that make an alert critical.
        warmup: The check from which an alert can be critical.
    """

    name: ClassVar[str] = "misalignment"
    title: ClassVar[str] = "Misalignment"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = ("alignment",)
    judges_pairs: ClassVar[bool] = True

    ceiling: float = VIEWS_APART
    rise: float = 2.0
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_number(self, "ceiling", 0)
        require_number(self, "rise", 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Measurement) -> bool:
        return is_paired(report)
