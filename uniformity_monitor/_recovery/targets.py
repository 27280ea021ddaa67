"""The points that a run can be rolled back to, and the choice among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.position import Position, order
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import Training
from uniformity_monitor._recovery.changes import Change, Trouble
from uniformity_monitor.rules._quality import first_quality, has_risen
from uniformity_monitor.rules._readings import is_pretrained

_EARLY_CHECKS = 4
_FAR_ABOVE = 20
"""Weights that were trained at this many times a safe learning rate are not worth keeping."""


class Kind(Enum):
    START = auto()
    """A learning rate that is far too high does damage before a check can see it."""
    HEALTHY = auto()
    """The latest check that was healthy and as good as the best."""
    LATEST = auto()
    """A later check that was not healthy. One bad batch need undo no more."""


@dataclass(frozen=True)
class Target:
    kind: Kind
    at: Position
    training: Training
    is_checked: bool = True
    """False for the weights that a run resumed with, if no check has measured just those."""
    path: str | None = None
    """Set if the weights come from the healthy checkpoint, and not from memory."""

    @property
    def is_healthy(self) -> bool:
        return self.is_checked and self.kind is not Kind.LATEST


def needs_the_start(training: Training) -> bool:
    """Return whether the run is young, or its learning rate is still rising."""
    is_warming_up = training.rate and training.rate.peaked_after_checks >= training.checks - 1
    return training.checks <= _EARLY_CHECKS or bool(is_warming_up)


def choose_target(
    known: Mapping[Kind, Target], layer: str, trouble: Trouble, change: Change, record: Record
) -> Target | None:
    start, healthy, latest = (known.get(kind) for kind in Kind)
    if latest and trouble.is_non_finite and trouble.is_one_bad_batch and not change.rate_limit:
        return latest
    if (
        start
        and healthy
        and healthy.training.rate
        and change.rate_limit
        and not change.param_groups
    ):
        report = _report_at(healthy, layer, record)
        has_learnt = _is_clearly_better(report, record.baseline.get(layer))
        if healthy.training.rate.peak > change.rate_limit[0] * (_FAR_ABOVE if has_learnt else 1):
            return start
    return healthy or start


def why_it_would_harm(layer: str, trouble: Trouble, target: Target, record: Record) -> str:
    """An alert can be wrong, and a rollback would then throw away the best weights of the run."""
    baseline, history = record.baseline.get(layer), record.history_of(layer)
    if trouble.is_last and target.at.step == 0 and not (baseline and is_pretrained(baseline)):
        return "the run is over, and only its untrained weights were healthy"
    is_explained = trouble.cause in ("learning_rate", "weight_decay")
    is_sure = is_explained and trouble.is_critical and not trouble.is_last
    if trouble.is_non_finite or is_sure or not history:
        return ""
    if _is_clearly_better(history[-1], _report_at(target, layer, record)):
        return "these weights have a clearly higher quality than the last healthy ones"
    return ""


def _report_at(target: Target, layer: str, record: Record) -> Measurement | None:
    if target.at.step == 0:
        return record.baseline.get(layer)
    point, reports = order(target.at.epoch, target.at.step), reversed(record.history_of(layer))
    return next((each for each in reports if order(each.epoch, each.step) <= point), None)


def _is_clearly_better(report: Measurement | None, other: Measurement | None) -> bool:
    if report is None or other is None:
        return False
    return has_risen(report, other, first_quality(report))
