"""Choose what to change after a rollback, from the diagnosis."""

from collections.abc import Container
from dataclasses import dataclass, field

from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.digits import rounded
from uniformity_monitor._record.training import Training
from uniformity_monitor._recovery.step_log import Steps

_LOWER, _FAR_LOWER = 4, 10
"""Without a better value, these divide the learning rate: the second if the weights blew up."""
_LIGHT_DECAY = 5e-4
"""The share of each weight that a step removes in usual recipes, at most."""
_OF_THE_CODE = ("pairs", "loss", "optimizer", "teacher", "resume", "batch_norm")
_OF_A_BATCH = ("inputs", "loss", "batch_norm")
"""With non-finite weights, these causes mean that one batch has given a NaN."""


@dataclass(frozen=True)
class Trouble:
    """What is known of a run that may be rolled back."""

    diagnosis: Diagnosis | None
    training: Training
    is_critical: bool
    """Whether the run would be stopped."""
    is_non_finite: bool
    is_last: bool
    """Whether no more training follows."""
    miswired: Container[str] = ()
    """The causes that the checks of the wiring have found."""
    steps: Steps = field(default_factory=Steps)
    has_just_retried: bool = False
    """Whether a rollback has changed nothing, and the run has not got past the trouble since."""

    @property
    def cause(self) -> str | None:
        return next(iter(self.diagnosis.causes), None) if self.diagnosis else None

    @property
    def is_one_bad_batch(self) -> bool:
        """Whether the inputs were bad, or the weights went from their usual size to NaN."""
        if self.cause not in (None, *_OF_A_BATCH):
            return False
        if self.cause == "inputs" or not self.is_non_finite:
            return self.cause == "inputs"
        return bool(self.cause) or not self.steps.has_just_grown


@dataclass(frozen=True)
class Change:
    text: str
    rate_limit: tuple[float, float] | None = None
    """The highest learning rate from now on, and the scheduled one that is scaled to it."""
    weight_decay: float | None = None
    param_groups: tuple[int, ...] = ()
    """The only groups whose learning rate is limited. If it is empty, that of all is."""


def why_no_retry_helps(trouble: Trouble) -> str:
    """Return why a rollback would be of no use, or "" if it may be."""
    cause, decay = trouble.cause, trouble.training.decay
    if not (trouble.is_critical or trouble.is_last or trouble.steps.has_grown):
        return "the weights have not blown up, and the run may yet recover by itself"
    # Weights that have blown up can make sound code look wrong.
    is_in_doubt = trouble.is_one_bad_batch or trouble.steps.has_grown
    is_of_the_code = cause in _OF_THE_CODE and not is_in_doubt
    if is_of_the_code or (cause in trouble.miswired and cause != "inputs"):
        return "the cause is in the training code, and would come back"
    if cause == "weight_decay" and not (decay and decay.peak):
        return "the weights shrink under a penalty in the loss, which the monitor never changes"
    if cause == "inputs" and trouble.has_just_retried:
        return "the inputs are still bad after a rollback"
    return ""


def choose_change(trouble: Trouble) -> Change | None:
    """Return the change to make, or None if it is the learning rate and that is not known."""
    if trouble.is_last:
        return Change("The run ends with those weights.")
    if trouble.is_one_bad_batch and not trouble.has_just_retried:
        return Change("Nothing was changed, since one bad batch explains it.")
    training = trouble.training
    if trouble.cause == "weight_decay" and (decay := training.decay):
        light = _LIGHT_DECAY / training.rate.peak if training.rate and training.rate.peak else 1
        lower = rounded(decay.jumped_from if decay.jumped_at else min(decay.peak / 10, light))
        return Change(f"The weight decay is now at most {lower:g}.", weight_decay=lower)
    if groups := trouble.steps.jumped_groups:
        rate = rounded(max(trouble.steps.first_rates[index] for index in groups))
        text = f"The learning rate that jumped is now at most {rate:g}."
        return Change(text, rate_limit=(rate, rate), param_groups=groups)
    if (limit := _lower_rate(trouble)) is None:
        return None
    return Change(f"The learning rate is now at most {limit[0]:g}.", rate_limit=limit)


def _lower_rate(trouble: Trouble) -> tuple[float, float] | None:
    steps, training = trouble.steps, trouble.training
    rates = steps.rate, training.failed_rate, training.blown_up_rate
    if not steps.rate or (failed := min(filter(None, rates))) <= 0:
        return None
    safe = trouble.diagnosis.safe_rate if trouble.diagnosis else None
    divisor = _FAR_LOWER if steps.has_grown else _LOWER
    rate = rounded(min(safe, failed / 2) if safe else failed / divisor)
    # A spike is only cut off. To scale by its height would leave nothing of the later steps.
    return rate, rate if steps.has_left_its_plan else max(steps.scheduled_rate, rate)
