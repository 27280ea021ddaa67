"""Points in training: their order, their wording, and the points that a run resumed from."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


def moment(epoch: int | None, step: int | None) -> str:
    """Return a point in training as text, such as "epoch 3 (step 16)"."""
    if epoch is None:
        return "this check" if step is None else f"step {step}"
    return f"epoch {epoch}" if step is None else f"epoch {epoch} (step {step})"


def is_from_training(entry: Any) -> bool:
    """Return whether a Report or Alert comes from training, not from an evaluation outside it."""
    return (entry.epoch, entry.step) != (None, None)


def order(epoch: int | None, step: int | None) -> tuple[int, int]:
    """Return a key that sorts points in training."""
    return step or 0, epoch or 0


@dataclass(frozen=True)
class Position:
    epoch: int | None
    step: int | None
    """The number of optimiser steps so far."""
    log_step: int = 0
    """The step that dashboards show, which some frameworks count differently."""

    @property
    def is_evaluation(self) -> bool:
        """Whether it lies outside training, as a call of `Trainer.test` does."""
        return not is_from_training(self)


@dataclass(frozen=True)
class RunLength:
    """How many checks and training batches a run will have. Each is infinite if unknown."""

    checks: float = math.inf
    batches: float = math.inf

    @property
    def batches_per_check(self) -> float:
        return self.batches / self.checks if 1 <= self.checks < math.inf else math.inf


def latest(positions: Iterable[Position]) -> Position:
    return max(positions, key=lambda each: order(each.epoch, each.step))


@dataclass(frozen=True)
class Resume:
    epoch: int | None
    step: int | None
    """The epoch and step of the checkpoint's last check. Later log entries are discarded."""
    after: str | None = None
    """The reason for the stop that this resume follows, if there was one."""
    rate: float | None = None
    """The peak learning rate that `resume_lr=` set."""

    def __str__(self) -> str:
        point = "the start" if self.step == 0 else moment(self.epoch, self.step)
        rate = f" at a peak learning rate of {self.rate:.3g}" if self.rate else ""
        if self.after is None:
            return f"Resumed from {point}{rate}."
        stop = re.split(r"[.:]\s", self.after)[0]
        return f"{stop}, and resumed from {point}{rate}. The checks in between no longer count."
