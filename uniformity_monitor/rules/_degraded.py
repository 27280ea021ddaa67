"""Degraded: measured quality has fallen by more than its sampling noise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import (
    NEVER,
    Condition,
    Conditional,
    Trouble,
    line_for_a_warning,
)
from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._opening import is_gaining
from uniformity_monitor.rules._quality import losses
from uniformity_monitor.rules._readings import QUALITIES, is_measurable
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import PATIENCE, QUALITY_LOST, STEPS_APART, WARMUP


def _lost(rule: Degraded, course: Course, held_before: bool) -> Trouble | None:
    # Either tower may be at fault when they lose each other, so the pair's own report tells it.
    own = [loss for loss in losses(course) if loss.metric != "pair_retrieval"]
    line = line_for_a_warning(rule.loss, held_before=held_before)
    found = [
        Trouble(loss.metric, str(loss), loss.level, loss.exceeds(rule.loss))
        for loss in own
        if loss.exceeds(line)
    ]
    return max(found, key=lambda trouble: trouble.is_grave, default=None)


def _unless_finding_its_feet(rule: Degraded, course: Course) -> float:
    """A network often loses what its random weights scored, before it has learnt anything."""
    lost = [loss for loss in losses(course) if loss.exceeds(rule.loss)]
    only_chance_gave_it = all(loss.from_baseline and not loss.is_owed for loss in lost)
    return NEVER if only_chance_gave_it and is_gaining(course) else 1


_CONDITIONS = {"lost": Condition(_lost, _unless_finding_its_feet, STEPS_APART // 4)}


@dataclass(frozen=True, kw_only=True)
class Degraded(Conditional):
    """kNN accuracy, or else view retrieval, has lost a share of what it had above chance.

    Attributes:
        loss: The share of the baseline's quality whose loss is critical. It is twice this from the
            run's best level, and from what an untrained network scored.
        patience: The bad checks in a row that make an alert critical.
        warmup: The checks that a layer gets to open out, or twice that if it is untrained.
    """

    name: ClassVar[str] = "degraded"
    title: ClassVar[str] = "Loss of quality"
    metrics: ClassVar[tuple[str, ...]] = QUALITIES
    judges_pairs: ClassVar[bool] = True
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS

    loss: float = QUALITY_LOST
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_number(self, "loss", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Measurement) -> bool:
        return is_measurable(report) and any(metric in report.metrics for metric in QUALITIES)
