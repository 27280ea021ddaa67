"""One rollback, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

from uniformity_monitor._core.position import Resume, moment


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """A rollback that `recover=` has made. It prints as a few sentences.

    Attributes:
        epoch, step: When the run was rolled back. Its counters went on from there.
        to_epoch, to_step: When the restored weights had been found healthy. Step 0 is the start.
        layer, rule: The alert that would have stopped the run.
        cause: The diagnosis's likeliest cause, such as "learning_rate", or None if it is unknown.
        reason: The evidence for that cause, or else what was measured.
        change: What was changed, in words.
        learning_rate: The highest learning rate from then on, or None if it was not lowered.
        weight_decay: The same for the weight decay.
        param_groups: If only some groups' learning rate had jumped, their places among those of
            all optimisers. Only they are limited.
    """

    epoch: int | None
    step: int | None
    to_epoch: int | None
    to_step: int | None
    layer: str
    rule: str
    cause: str | None
    reason: str
    change: str
    learning_rate: float | None = None
    weight_decay: float | None = None
    param_groups: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # JSON gives a list.
        object.__setattr__(self, "param_groups", tuple(self.param_groups))

    @property
    def headline(self) -> str:
        target = "the start" if self.to_step == 0 else moment(self.to_epoch, self.to_step)
        return f"Rolled back from {moment(self.epoch, self.step)} to {target}."

    def __str__(self) -> str:
        return f"{self.headline} {self.reason} {self.change}"


def describe_detours(resumes: Sequence[Resume], recoveries: Sequence[Recovery]) -> str:
    """Describe the rollbacks, and the resumes that followed a stop or set a learning rate."""
    resumed = [str(each) for each in resumes if each.after or each.rate]
    return " ".join([*resumed, *(f"{each.headline} {each.change}" for each in recoveries)])
