"""How often an adapter runs a check."""

import math
from dataclasses import dataclass

from uniformity_monitor._adapters.arguments import require_count

_USUAL_INTERVAL = 500
AUTO = "auto"


@dataclass(frozen=True)
class Cadence:
    every_n_epochs: int
    every_n_steps: int | str | None
    """If set, it replaces the checks by epoch."""

    def __post_init__(self) -> None:
        if self.every_n_steps is None:
            require_count(self.every_n_epochs, "every_n_epochs")
        elif self.every_n_steps != AUTO:
            require_count(self.every_n_steps, "every_n_steps")

    @property
    def by_step(self) -> bool:
        return self.every_n_steps is not None

    def interval(self, total_steps: float, done: int = 0) -> int | None:
        """Return the steps between checks, or None if checks are made by epoch.

        "auto" makes 20 checks in a short run, and up to 200 in a long one. If the run's length is
        unknown, the interval doubles whenever the steps that are `done` have.
        """
        if not isinstance(self.every_n_steps, str):
            return self.every_n_steps
        if math.isinf(total_steps):
            return min(1 << (max(done // 8, 8).bit_length() - 1), 512)
        return int(max(1, min(total_steps // 20, max(_USUAL_INTERVAL, total_steps // 200))))

    def due_in_steps(self, before: int, now: int, total_steps: float) -> bool:
        """Return whether the step count, which may skip values, has passed a check's step."""
        n = self.interval(total_steps, before)
        return n is not None and now // n > before // n

    def due_in_epochs(self, first: int, last: int) -> bool:
        """Return whether any epoch from `first` to `last`, inclusive, ends in a check."""
        n = self.every_n_epochs
        return self.every_n_steps is None and (last + 1) // n > first // n


def automatic_samples(trained: float) -> int:
    """Return a check's size, such that 20 checks cost a few percent of `trained` samples."""
    return int(min(max(trained / 200, 512), 2048))
