"""Return the record from spawned or forked ranks, from which Lightning returns only metrics."""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from dataclasses import replace
from pathlib import Path

import torch

from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._record.record import Record


class Handoff:
    """A file that a child process may leave for the process that made this object."""

    def __init__(self) -> None:
        # Only this user may access the folder, since the file is a pickle.
        self._folder = Path(tempfile.gettempdir(), f"uniformity_monitor-{uuid.uuid4().hex}")
        self._file = self._folder / "record.pt"
        self._parent = os.getpid()
        weakref.finalize(self, _remove, self._file, self._parent)

    def leave(self, record: Record, traced: TracedStep) -> None:
        if getattr(multiprocessing.parent_process(), "pid", None) == self._parent:
            self._folder.mkdir(0o700)
            torch.save((replace(record, tracks={}), traced), self._file)

    def take(self) -> tuple[Record, TracedStep] | None:
        if os.getpid() != self._parent or not self._file.exists():
            return None
        record, traced = torch.load(self._file, "cpu", weights_only=False)
        _remove(self._file, self._parent)
        return record, traced


def _remove(file: Path, parent: int) -> None:
    if os.getpid() == parent and file.exists():
        file.unlink()
        file.parent.rmdir()
