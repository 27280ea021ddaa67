"""How far a Lightning fit is from its next check."""

import math
from typing import Any

from uniformity_monitor._adapters.cadence import Cadence
from uniformity_monitor._adapters.lightning.environment import total_steps
from uniformity_monitor._core.position import RunLength


class CheckSchedule:
    """Counts the training batches, to tell how far away the next check is."""

    def __init__(self, trainer: Any, cadence: Cadence) -> None:
        self._trainer, self._cadence = trainer, cadence
        self._steps = math.inf
        self.step_before = 0
        self._steps_in_a_batch = 1
        self._batches_done = 0
        self._last_length = math.inf

    @property
    def _every_n_steps(self) -> int | None:
        return self._cadence.interval(self._steps, self.step_before)

    def on_train_start(self, *, at_each_validation: bool) -> RunLength:
        """Return the run's length, which also determines an automatic interval."""
        self._steps = total_steps(self._trainer)
        batches = self._steps * self._trainer.accumulate_grad_batches
        return RunLength(self._count_checks(at_each_validation), batches)

    def _count_checks(self, at_each_validation: bool) -> float:
        trainer, steps = self._trainer, self._steps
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
    def epoch_length(self) -> float:
        """The batches in an epoch. For a stream it is infinite until one epoch has ended."""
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
        return self._cadence.due_in_steps(self.step_before, self._trainer.global_step, self._steps)

    def batches_to_check(self, *, epoch_is_due: bool) -> float:
        """Return the number of batches until the next expected check, counting this one."""
        trainer, step = self._trainer, self._trainer.global_step
        interval = self._every_n_steps
        steps = interval - step % interval if interval else math.inf
        batches = math.inf
        if epoch_is_due:
            batches = self.epoch_length - self._batches_done
            steps = min(steps, trainer.max_steps - step) if trainer.max_steps > 0 else steps
        return min(batches, steps / max(len(trainer.optimizers), self._steps_in_a_batch))
