"""Misalignment: two views of a sample are no longer closer than two different samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._conditions import NEVER, Condition, Conditional
from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._quality import quality_holds
from uniformity_monitor.rules._readings import is_paired, view_distance
from uniformity_monitor.rules._settings import require_count, require_number

UNRELATED = 0.9

_WARNING_SHARE = 0.75


def describe(report: Report) -> str:
    """The numbers that show a misalignment."""
    return (
        f"alignment is {report.metrics['alignment']:.3g}, which is "
        f"{view_distance(report):.0%} of the squared distance between unrelated samples"
    )


def _is_over(course: Course, distance: float) -> bool:
    """In a fine-tune, quality decides. Views may part while the model learns its labels."""
    harmless = course.trained_start is not None and quality_holds(course)
    return is_paired(course.report) and view_distance(course.report) > distance and not harmless


def _parted(share: float) -> Callable[[Misalignment, Course], bool]:
    return lambda rule, course: _is_over(
        course, max(share * rule.ceiling, rule.rise * course.levels.distance)
    )


def _parting(rule: Misalignment, course: Course) -> str:
    return f"{describe(course.report)}, up from {course.levels.distance:.0%}"


_CONDITIONS = {
    "parting": Condition(_parted(_WARNING_SHARE), _parting),
    "parted": Condition(
        _parted(1),
        _parting,
        lambda rule, course: NEVER if course.trends["closeness"].is_rising(rule.patience) else 1,
    ),
    "never aligned": Condition(
        lambda rule, course: _is_over(course, UNRELATED),
        lambda rule, course: f"views are not aligning: {describe(course.report)}",
        spared=lambda rule, course: (
            course.age < 2 * rule.warmup or course.trends["closeness"].peak > 1 / UNRELATED
        ),
    ),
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
