"""Degraded: measured quality has fallen by more than its sampling noise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._conditions import NEVER, Condition, Conditional
from uniformity_monitor.rules._course import QUALITIES, Course
from uniformity_monitor.rules._quality import Loss, losses
from uniformity_monitor.rules._readings import RANK, is_measurable
from uniformity_monitor.rules._settings import require_count, require_number

_WARNING_SHARE = 0.6
_FEWEST_STEPS = 10
_MOST_OF_IT = 0.75


def _exceeds(loss: Loss | None, share: float) -> bool:
    # Either tower may be at fault when they lose each other, so the pair's own report tells it.
    own = loss is not None and loss.metric != "pair_retrieval"
    return loss is not None and own and loss.is_beyond_noise and loss.share >= share


def _is_adapting(course: Course) -> bool:
    """Whether the rows have opened out since the start, and most of the quality is left.

    They do while BatchNorm's statistics move to new data, and quality dips until they have.
    """
    start, now = course.trained_start, course.report
    opened = start is not None and all(now.metrics[m] > start.metrics[m] for m in ("spread", RANK))
    return opened and not _exceeds(losses(course)[0], _MOST_OF_IT)


def _has_lost(share: float, course: Course) -> bool:
    """A fall from the best level says less than one below the baseline, so it must go further."""
    first, best = losses(course)
    return (_exceeds(first, share) and not _is_adapting(course)) or _exceeds(
        best, min(2 * share, 0.95)
    )


def _words(rule: Degraded, course: Course) -> str:
    return str(next(loss for loss in losses(course) if loss and loss.is_beyond_noise))


def _patience(rule: Degraded, course: Course) -> float:
    """Checks at every step must span a few steps too."""
    onset = course
    for _ in range(_FEWEST_STEPS):
        if onset.previous is None or not _has_lost(rule.loss, onset.previous):
            break
        onset = onset.previous
    now, then = course.report, onset.report
    steps = (
        _FEWEST_STEPS
        if now.step is None or then.step is None or now.epoch != then.epoch
        else now.step - then.step
    )
    return 1 if steps >= _FEWEST_STEPS or rule.patience == 1 or not steps else NEVER


@dataclass(frozen=True, kw_only=True)
class Degraded(Conditional):
    """kNN accuracy, or else view retrieval, has lost a share of what it had above chance.

    Attributes:
        loss: The share of a trained baseline's quality whose loss is critical, and half that of the
            best level. A warning comes at 0.6 of it.
        patience: The bad checks in a row that make an alert critical.
        warmup: The check from which levels count. The baseline counts at once.
    """

    name: ClassVar[str] = "degraded"
    title: ClassVar[str] = "Loss of quality"
    metrics: ClassVar[tuple[str, ...]] = QUALITIES
    judges_pairs: ClassVar[bool] = True
    conditions: ClassVar[Mapping[str, Condition]] = {
        "slipped": Condition(
            lambda rule, course: _has_lost(_WARNING_SHARE * rule.loss, course),
            _words,
            every_check=True,
        ),
        "lost": Condition(
            lambda rule, course: _has_lost(rule.loss, course), _words, _patience, every_check=True
        ),
    }

    loss: float = 0.25
    patience: int = 3
    warmup: int = 5

    def __post_init__(self) -> None:
        require_number(self, "loss", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Report) -> bool:
        return is_measurable(report) and any(metric in report.metrics for metric in QUALITIES)
