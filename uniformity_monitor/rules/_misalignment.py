"""Misalignment: two views of a sample are no longer closer than two different samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import NEVER, Condition, Conditional, Trouble
from uniformity_monitor.rules._course import CLOSENESS, Course
from uniformity_monitor.rules._quality import quality_holds
from uniformity_monitor.rules._readings import is_paired, view_distance
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import (
    CEILING,
    PATIENCE,
    VIEWS_APART,
    WARMUP,
    WARNING_SHARE,
)


def describe(report: Measurement) -> str:
    """The numbers that show a misalignment."""
    return (
        f"alignment is {report.metrics['alignment']:.3g}, which is "
        f"{view_distance(report):.0%} of the squared distance between unrelated samples"
    )


def are_unrelated(report: Measurement) -> bool:
    return is_paired(report) and view_distance(report) > CEILING


def _is_harmless(course: Course) -> bool:
    """In a fine-tune, quality decides. Views may part while the model learns its labels."""
    return course.pretrained and quality_holds(course)


def _parted(rule: Misalignment, course: Course, held_before: bool) -> Trouble | None:
    now, closest = course.report, course.past.best[CLOSENESS]
    if not is_paired(now) or not closest or (_is_harmless(course) and not held_before):
        return None
    level, distance = 1 / closest, view_distance(now)
    line = max(WARNING_SHARE * rule.ceiling, rule.rise * level)
    if distance <= ((line + level) / 2 if held_before else line):
        return None
    grave = distance > max(rule.ceiling, line)
    return Trouble("alignment", f"{describe(now)}, up from {level:.0%}", is_grave=grave)


def _never_aligned(rule: Misalignment, course: Course, held_before: bool) -> Trouble | None:
    had_time = course.age >= 2 * rule.warmup and course.past.best[CLOSENESS] <= 1 / CEILING
    if had_time and are_unrelated(course.report) and not _is_harmless(course):
        return Trouble("alignment", f"views are not aligning: {describe(course.report)}")
    return None


def _unless_closing(rule: Misalignment, course: Course) -> float:
    closing = course.past.trends[CLOSENESS].rises_to(course.now(CLOSENESS), within=PATIENCE - 1)
    return NEVER if closing or _is_harmless(course) or course.spaced_checks < rule.warmup else 1


_CONDITIONS = {
    "parted": Condition(_parted, _unless_closing),
    "never aligned": Condition(_never_aligned),
}


@dataclass(frozen=True, kw_only=True)
class Misalignment(Conditional):
    """Views that the run had aligned are nearly as far apart as unrelated samples.

    Views that never align raise a warning only, since the monitor's views may be at fault.

    Attributes:
        ceiling: The distance between views, as a share of that between samples, that is critical.
        rise: How many times its best level the distance must also be.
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
