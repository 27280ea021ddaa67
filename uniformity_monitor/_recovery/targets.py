"""The points that a run can be rolled back to, and whether going back would harm it."""

from dataclasses import dataclass

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.position import Position, order
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.training import Training
from uniformity_monitor._recovery.changes import Change, Trouble
from uniformity_monitor.rules._quality import has_risen
from uniformity_monitor.rules._readings import QUALITIES, is_pretrained

START = Position(0, 0)


@dataclass(frozen=True)
class Target:
    at: Position
    training: Training
    is_checked: bool = True
    """False for the weights that a run resumed with, if no check has measured just those."""
    path: str | None = None
    """Set if the weights come from the healthy checkpoint, and not from memory."""

    def was_trained_above(self, change: Change) -> bool:
        """Return whether these weights have seen a learning rate that is now thought too high."""
        rate, limit = self.training.rate, change.rate_limit
        return bool(rate and limit and rate.peak > limit[0])


def is_clearly_better(report: Measurement, other: Measurement | None) -> bool:
    metric = next((name for name in QUALITIES if name in report.metrics), "")
    return other is not None and has_risen(report, other, metric)


def why_it_would_harm(layer: str, trouble: Trouble, target: Target, record: Record) -> str:
    """An alert can be wrong, and a rollback would then throw away the best weights of the run."""
    baseline, history = record.baseline.get(layer), record.history_of(layer)
    is_the_start = target.at.step == 0
    if trouble.is_last and is_the_start and not (baseline and is_pretrained(baseline)):
        return "the run is over, and only its untrained weights were healthy"
    is_explained = trouble.cause in ("learning_rate", "weight_decay")
    is_sure = is_explained and trouble.is_critical and not trouble.is_last
    if trouble.is_non_finite or is_sure or not history:
        return ""
    point = order(target.at.epoch, target.at.step)
    earlier = [each for each in history if order(each.epoch, each.step) <= point]
    if is_clearly_better(history[-1], baseline if is_the_start else next(reversed(earlier), None)):
        return "these weights have a clearly higher quality than the last healthy ones"
    return ""
