"""A point in training, and the length of a run."""

import math
from dataclasses import dataclass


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
        return self.epoch is None and self.step is None


@dataclass(frozen=True)
class RunLength:
    """How many checks and training batches a run will have. Each is infinite if unknown."""

    checks: float = math.inf
    batches: float = math.inf

    @property
    def batches_per_check(self) -> float:
        return self.batches / self.checks if 1 <= self.checks < math.inf else math.inf
