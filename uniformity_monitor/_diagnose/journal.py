"""Each batch's loss, and whether its inputs were finite. They stay on the device until a check."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._core.devices import detached
from uniformity_monitor._record.training import TrainedBatch
from uniformity_monitor._torch._compat import is_ordinary, largest_of_each
from uniformity_monitor._torch.containers import leaves

_INPUTS = 4
_LOOSE_NUMBERS = 1024
"""A device gives each of them a block of its own, so more are joined."""


class Journal:
    def __init__(self) -> None:
        self._batches: list[tuple[int, int, float]] = []
        """Each one's step, how many of its inputs' largest values follow its loss, and a factor."""
        self._numbers: list[Tensor] = []
        self._joined: list[Tensor] = []
        self._largest: list[Tensor] = []

    def begin_batch(self, batch: Any) -> None:
        inputs = [t for t in leaves(batch) if t.is_floating_point() and is_ordinary(t)]
        with torch.no_grad():
            self._largest = largest_of_each(
                [t for t in inputs if t.ndim > 1 and t.numel()][:_INPUTS]
            )

    def end_batch(self, step: int, loss: Any, factor: float = 1) -> None:
        """`factor` undoes the framework's division of the loss among accumulated batches."""
        largest, self._largest = self._largest, []
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not is_ordinary(loss):
            return
        loss = detached(loss)
        self._numbers += [loss.reshape(()) if loss.ndim else loss, *largest]
        self._batches.append((step, len(largest), factor))

    def tidy(self) -> None:
        """One operation now and then. Call it in a step that has few others."""
        if len(self._numbers) > _LOOSE_NUMBERS:
            self._join()

    def take(self) -> list[TrainedBatch]:
        """The batches since the last call, in one wait."""
        try:
            self._join()
            values = iter(_together(self._joined).tolist() if self._joined else ())
            return [
                TrainedBatch(
                    step, next(values) * factor, math.isfinite(sum(next(values) for _ in range(n)))
                )
                for step, n, factor in self._batches
            ]
        finally:
            self._batches, self._numbers, self._joined = [], [], []

    def _join(self) -> None:
        if self._numbers:
            with torch.autocast(self._numbers[0].device.type, enabled=False):
                self._joined.append(torch.stack(_on_one_device(self._numbers)))
            self._numbers = []


def _together(parts: Sequence[Tensor]) -> Tensor:
    with torch.autocast(parts[0].device.type, enabled=False):
        return torch.cat(_on_one_device(parts))


def _on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A model that is split over devices takes its inputs on one, and gives its loss on another."""
    device = tensors[0].device
    return [each if each.device == device else each.to(device) for each in tensors]
