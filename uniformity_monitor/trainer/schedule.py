"""When a check is due."""

from __future__ import annotations

import math
from dataclasses import dataclass

from uniformity_monitor.settings import require_count


@dataclass(frozen=True)
class Schedule:
    every_n_epochs: int
    every_n_steps: int | None
    """If set, it replaces the checks by epoch."""

    def __post_init__(self) -> None:
        if self.every_n_steps is None:
            require_count(self.every_n_epochs, "every_n_epochs")
        else:
            require_count(self.every_n_steps, "every_n_steps")

    def due_in_epoch(self, epoch: int) -> bool:
        return self.every_n_steps is None and (epoch + 1) % self.every_n_epochs == 0

    def due_between(self, earlier_step: int, step: int) -> bool:
        """Whether a multiple was passed: with two optimisers, steps come two at a time."""
        n = self.every_n_steps
        return n is not None and step // n > earlier_step // n

    def steps_to_check(self, earlier_step: int, step: int) -> float:
        if self.every_n_steps is None:
            return math.inf
        return 0 if self.due_between(earlier_step, step) else -step % self.every_n_steps
