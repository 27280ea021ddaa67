"""What the training loop needs to know about a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from benchmarks.detection.run import Run

HELD_OUT_ROWS = 512


@dataclass(frozen=True)
class Task:
    model: nn.Module
    held_out: Sequence[Any]
    """The monitor's batches."""
    loss: Callable[[int], Tensor]
    """From a step, counted from 1, to the loss on a fresh training batch."""
    score: Callable[[], float]
    """The outcome, on samples that neither training nor the monitor sees."""
    rates: Mapping[str, float] = field(default_factory=lambda: {"adam": 3e-3, "sgd": 0.1})
    """A sound learning rate for each optimiser."""
    monitor_options: Mapping[str, Any] = field(default_factory=dict)


def batches(*columns: Tensor, size: int = 256) -> list[tuple[Tensor, ...]]:
    return list(zip(*(column.split(size) for column in columns), strict=True))


def group_option(run: Run) -> dict[str, Any]:
    """Sort images into four groups by two of their pixels, if the run asks for groups."""

    def group_of(batch: Sequence[Tensor]) -> Tensor:
        images = batch[0]
        return 2 * (images[:, 0, 0, 0] > 0) + (images[:, 0, 7, 7] > 0.5)

    return {"groups": group_of} if run.groups else {}
