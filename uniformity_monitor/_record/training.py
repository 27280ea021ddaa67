"""A summary of training's loss and optimiser settings that does not grow with the run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from uniformity_monitor._core.param_groups import groups_with_float_lr, planned_lr
from uniformity_monitor._core.position import moment

JUMP = 4
"""A setting has jumped if it suddenly exceeds its earlier peak by this factor."""
_FIRST_STEPS = 10
"""In these first steps, a warm-up from nearly zero multiplies the learning rate."""
_LOSSES_AT_AN_END = 16
_SMOOTHING = 8
_ROUNDING = 1.001


@dataclass(frozen=True)
class Setting:
    """The history of the learning rate or the weight decay, in the group where it is highest."""

    now: float = 0.0
    peak: float = 0.0
    peaked_after_checks: int = 0
    jumped_from: float = 0.0
    jumped_to: float = 0.0
    jumped_at: str = ""
    jumped_after_checks: int = 0

    def updated(self, value: float, when: str, checks: int, *, may_jump: bool) -> "Setting":
        later = replace(self, now=value)
        if value > self.peak:
            later = replace(later, peak=value, peaked_after_checks=checks)
        if not (may_jump and value > JUMP * self.peak):
            return later
        return replace(
            later,
            jumped_from=self.now,
            jumped_to=value,
            jumped_at=when,
            jumped_after_checks=checks,
        )


@dataclass(frozen=True)
class Training:
    checks: int = 0
    rate: Setting | None = None
    decay: Setting | None = None
    is_adaptive: bool = False
    """Whether a step moves each weight by about the learning rate, as Adam's does."""
    first_loss: float | None = None
    best_loss: float | None = None
    best_at_check: int = 0
    highest_loss: float | None = None
    loss: float | None = None
    """The loss shortly before the latest check that had a finite loss."""
    broke_at: int | None = None
    """The step since which the loss has not been finite."""
    broke_on_an_input: bool = False
    """Whether that step, or the one before, had an input that was not finite."""
    failed_rate: float | None = None
    """The highest learning rate up to the step since which the loss has been far above its best."""
    blown_up_rate: float | None = None
    """In a plain loop, the learning rate of a warm-up at which a weight had grown tenfold."""

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Training":
        settings: dict[str, Any] = {
            name: data[name] and Setting(**data[name]) for name in ("rate", "decay")
        }
        return Training(**data | settings)


@dataclass(frozen=True)
class TrainedBatch:
    """The step and the loss of one training batch."""

    step: int
    loss: float
    has_finite_inputs: bool
    peak_rate: float = 0.0
    """The highest learning rate so far, or 0 if only the check knows it."""


def with_optimiser_settings(
    training: Training, optimisers: Iterable[Any], epoch: int | None, step: int | None
) -> Training:
    """Add the optimisers' settings. A tensor learning rate is skipped, to avoid a device sync."""
    groups = groups_with_float_lr(optimisers)
    if not groups:
        return training
    fastest = max(groups, key=lambda group: group["lr"])
    decays = [group.get("weight_decay") for group in groups]
    decay = max((each for each in decays if isinstance(each, int | float)), default=0)
    may_jump = training.rate is not None and (step is None or step >= _FIRST_STEPS)

    def later(setting: Setting | None, value: float, planned: float = 0) -> Setting:
        """Update a setting. Leaps up to `planned` are a warm-up by epochs, and not jumps."""
        when, counts = moment(epoch if step is None else None, step), may_jump and value > planned
        return (setting or Setting()).updated(float(value), when, training.checks, may_jump=counts)

    return replace(
        training,
        rate=later(training.rate, fastest["lr"], _ROUNDING * planned_lr(fastest)),
        decay=later(training.decay, decay),
        is_adaptive="betas" in fastest or "eps" in fastest,
    )


def with_batches(training: Training, batches: Sequence[TrainedBatch]) -> Training:
    """Count a check, and add the losses of the batches since the previous one."""
    training = _with_non_finite_losses(replace(training, checks=training.checks + 1), batches)
    training = replace(training, failed_rate=_failed_rate(training, batches))
    losses = [each.loss for each in batches if math.isfinite(each.loss)]
    if not losses:
        return training
    few = min(math.ceil(len(losses) / 2), _LOSSES_AT_AN_END)
    # A collapse may take only a few steps, so the first loss is taken from very few.
    first = median(losses[: min(few, 3)]) if training.first_loss is None else training.first_loss
    now = median(losses[-few:])
    best = first if training.best_loss is None else training.best_loss
    return replace(
        training,
        first_loss=first,
        loss=now,
        best_loss=min(now, best),
        best_at_check=training.checks if now < best else training.best_at_check,
        highest_loss=max(*losses, training.highest_loss or first),
    )


def _failed_rate(training: Training, batches: Sequence[TrainedBatch]) -> float | None:
    failed, first, best = training.failed_rate, training.first_loss, training.best_loss
    average = training.loss
    for batch in batches:
        is_bad = not math.isfinite(batch.loss)
        if not is_bad:
            first = batch.loss if first is None else first
            average = (
                batch.loss if average is None else average + (batch.loss - average) / _SMOOTHING
            )
            best = average if best is None else min(best, average)
            is_bad = batch.loss > best + max(first - best, abs(first) / 2) / 2
        rate = batch.peak_rate or (training.rate.peak if training.rate else None)
        failed = (failed or rate) if is_bad else None
    return failed


def _with_non_finite_losses(training: Training, batches: Sequence[TrainedBatch]) -> Training:
    broke_at, on_an_input, had_finite_inputs = training.broke_at, training.broke_on_an_input, True
    for batch in batches:
        if math.isfinite(batch.loss):
            broke_at, on_an_input = None, False
        elif broke_at is None:
            broke_at, on_an_input = batch.step, not (batch.has_finite_inputs and had_finite_inputs)
        had_finite_inputs = batch.has_finite_inputs
    return replace(training, broke_at=broke_at, broke_on_an_input=on_an_input)
