"""Bring the record back from spawned or forked ranks, of which Lightning returns only metrics."""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path

import torch

from uniformity_monitor._session.record import Record


class Handoff:
    """A file that a child process may leave for the process that made this object."""

    def __init__(self) -> None:
        # The folder is this user's alone, since the file is a pickle.
        self._folder = Path(tempfile.gettempdir(), f"uniformity_monitor-{uuid.uuid4().hex}")
        self._file = self._folder / "record.pt"
        self._parent = os.getpid()
        weakref.finalize(self, _remove, self._file, self._parent)

    def leave(self, record: Record) -> None:
        if getattr(multiprocessing.parent_process(), "pid", None) == self._parent:
            self._folder.mkdir(0o700)
            contents = [record.state(), record.verified, record.step_routes, record.kept]
            torch.save(contents, self._file)

    def take(self, record: Record) -> None:
        if os.getpid() != self._parent or not self._file.exists():
            return
        state, record.verified, record.step_routes, kept = torch.load(
            self._file, "cpu", weights_only=False
        )
        _remove(self._file, self._parent)
        record.load(state)
        record.kept = kept


def _remove(file: Path, parent: int) -> None:
    if os.getpid() == parent and file.exists():
        file.unlink()
        file.parent.rmdir()
