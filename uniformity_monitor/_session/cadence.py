"""How often a front end checks."""

import math
from dataclasses import dataclass

from uniformity_monitor._session.settings import Settings, require_count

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

    def due_in_epochs(self, first: int, last: int) -> bool:
        """Whether one of these epochs, both included, ends in a check."""
        n = self.every_n_epochs
        return self.every_n_steps is None and (last + 1) // n > first // n


def automatic_interval(steps: float, done: int) -> int:
    """The steps between checks: 20 checks in a short run, and up to 200 in a long one.

    If the run's length is unknown, the interval doubles as the steps that are `done` do.
    """
    if math.isinf(steps):
        return min(1 << (max(done // 8, 8).bit_length() - 1), 512)
    return int(max(1, min(steps // 20, max(_USUAL_INTERVAL, steps // 200))))


def automatic_samples(trained: float) -> int:
    """The samples in each of 20 checks, so that these cost a few percent of `trained` samples."""
    return int(min(max(trained / 200, 512), 2048))


def too_few_checks(checks: float, settings: Settings) -> str:
    """A sentence for the user, if a run with this many checks could never be stopped."""
    needed = max((getattr(rule, "patience", 1) for rule in settings.rules), default=0)
    if not settings.stop_on_collapse or checks >= needed + 1:
        return ""
    return (
        f"This run has too few checks to be stopped before its end: {math.floor(checks)}, "
        f'and a stop comes after {needed} bad ones. Set every_n_steps="auto".'
    )
