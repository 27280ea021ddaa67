"""When a check is due."""

import math
from typing import Any

from uniformity_monitor._session.cadence import Cadence, automatic_interval


class Pace:
    """Follows the training batches, to tell how far off the next check is."""

    def __init__(self, trainer: Any, cadence: Cadence) -> None:
        self._trainer, self._cadence = trainer, cadence
        self._steps = math.inf
        self.step_before = 0
        self._steps_in_a_batch = 1
        self._batches_done = 0
        self._last_length = math.inf

    @property
    def _every_n_steps(self) -> int | None:
        given = self._cadence.every_n_steps
        return (
            automatic_interval(self._steps, self.step_before) if isinstance(given, str) else given
        )

    def training_start(self, *, at_each_validation: bool) -> float:
        """Settle the cadence, and return how many checks the run will have."""
        trainer = self._trainer
        steps = trainer.estimated_stepping_batches
        self._steps = steps = math.inf if steps < 0 else steps
        if self._every_n_steps:
            return float(steps / self._every_n_steps)
        batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
        if math.isinf(batches):
            return (
                trainer.max_epochs / self._cadence.every_n_epochs
                if (trainer.max_epochs or 0) > 0
                else math.inf
            )
        each = (trainer.val_check_batch if at_each_validation else batches) or 1
        return float(steps * accumulated / each / self._cadence.every_n_epochs)

    @property
    def batches(self) -> float:
        """Those that each rank trains on in the run, or infinity where that is not known."""
        return float(self._steps * self._trainer.accumulate_grad_batches)

    @property
    def epoch_length(self) -> float:
        """In batches. That of a stream is infinite until one epoch has ended."""
        length = self._trainer.num_training_batches
        return float(self._last_length if math.isinf(length) else length)

    def batch_start(self) -> None:
        self.step_before = self._trainer.global_step

    def batch_end(self, index: int) -> None:
        self._batches_done = index + 1
        self._steps_in_a_batch = max(self._trainer.global_step - self.step_before, 1)

    def epoch_end(self) -> None:
        self._last_length, self._batches_done = self._batches_done or math.inf, 0

    def step_is_due(self) -> bool:
        """Whether this batch passed a multiple: with two optimisers, steps come two at a time."""
        n = self._every_n_steps
        return n is not None and self._trainer.global_step // n > self.step_before // n

    def batches_to_check(self, *, epoch_is_due: bool) -> float:
        """The batches until the next check that is foreseen, with the one that begins now."""
        trainer, step = self._trainer, self._trainer.global_step
        steps = -step % self._every_n_steps if self._every_n_steps else math.inf
        batches = math.inf
        if epoch_is_due:
            batches = self.epoch_length - self._batches_done
            steps = min(steps, trainer.max_steps - step) if trainer.max_steps > 0 else steps
        return min(batches, steps / max(len(trainer.optimizers), self._steps_in_a_batch))
