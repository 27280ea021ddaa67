"""Tell whether a checkpoint on disk belongs to this run.

Each start of a run draws a token, and the monitor's state inside a healthy checkpoint holds the
token of the start that wrote it. No path is ever taken from a checkpoint.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from uniformity_monitor._checkpoints.files import stamp_of

ReadStates = Callable[[str], Sequence[Mapping[str, Any]]]
"""A function that returns the states of the monitors in the checkpoint at a path."""


@dataclass(frozen=True)
class SavedCheckpoint:
    """A healthy checkpoint that this process has written, or has found to belong to its run."""

    path: str
    epoch: int | None
    step: int | None
    token: str
    stamp: tuple[Any, ...] | None
    """It is None if a plugin keeps the checkpoint, so that there is no file."""
    read_states: ReadStates

    def is_intact(self) -> bool:
        """Return whether the checkpoint still exists and no other start has replaced it."""
        with suppress(OSError):
            if self.stamp is None or self.stamp == stamp_of(self.path):
                return True
        now = written_by(self.token, self.path, self.read_states)
        return now is not None and (now.epoch, now.step) == (self.epoch, self.step)


def written_by(
    token: str, path: str, read_states: ReadStates, baseline: Mapping[str, Any] | None = None
) -> SavedCheckpoint | None:
    """Return the checkpoint at `path` if the start with this token wrote it, or else None.

    In state version 3 the token is a path, which two runs may share. Their baselines differ.
    """
    # Any file may have that name, and one that cannot be read is not this run's.
    with suppress(Exception):
        stamp = stamp_of(path)
        for state in read_states(path):
            epoch, step, own = state.get("healthy_checkpoint") or (None, None, None)
            if own == token and (not baseline or state.get("baseline") in (None, {}, baseline)):
                return SavedCheckpoint(path, epoch, step, token, stamp, read_states)
    return None
