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
    Problem,
    warning_threshold,
)
from uniformity_monitor.rules._quality import quality_drops
from uniformity_monitor.rules._readings import QUALITIES, is_measurable
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import PATIENCE, QUALITY_LOST, STEPS_APART, WARMUP
from uniformity_monitor.rules._warmup import is_gaining


def _lost(rule: Degraded, run: RunState, was_warned: bool) -> Problem | None:
    # A drop in pair retrieval may be either tower's fault, so only the joint report tells of it.
    own = [drop for drop in quality_drops(run) if drop.metric != "pair_retrieval"]
    line = warning_threshold(rule.loss, was_warned=was_warned)
    found = [
        Problem(drop.metric, str(drop), drop.level, drop.exceeds(rule.loss))
        for drop in own
        if drop.exceeds(line)
    ]
    return max(found, key=lambda problem: problem.is_severe, default=None)


def _unless_starting_to_learn(rule: Degraded, run: RunState) -> float:
    """A network often loses what its random weights scored before it has learnt anything."""
    lost = [drop for drop in quality_drops(run) if drop.exceeds(rule.loss)]
    only_untrained_level = all(drop.from_baseline and not drop.must_keep for drop in lost)
    return NEVER if only_untrained_level and is_gaining(run) else 1


_CONDITIONS = {"lost": Condition(_lost, _unless_starting_to_learn, STEPS_APART // 4)}


@dataclass(frozen=True, kw_only=True)
class Degraded(Conditional):
    """kNN accuracy, or else view retrieval, has lost a share of what it had above chance.

    Attributes:
        loss: The share of the baseline's quality whose loss is critical. It is twice this from the
            run's best level, and from what an untrained network scored.
        patience: The bad checks in a row that make an alert critical.
        warmup: The checks that a layer gets to warm up, or twice that if it is untrained.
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
