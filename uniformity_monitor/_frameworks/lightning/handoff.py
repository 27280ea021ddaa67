"""Bring the record back from spawned or forked ranks, of which Lightning returns only metrics."""

import json
import multiprocessing
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Handoff:
    """A file that a child process may leave for the process that made this object."""

    def __init__(self) -> None:
        self._file = Path(tempfile.gettempdir(), f"uniformity_monitor-{uuid.uuid4().hex}.json")
        self._parent = os.getpid()
        weakref.finalize(self, _remove, self._file, self._parent)

    def leave(self, state: Callable[[], dict[str, Any]]) -> None:
        if getattr(multiprocessing.parent_process(), "pid", None) == self._parent:
            self._file.write_text(json.dumps(state()))

    def take(self) -> dict[str, Any] | None:
        if os.getpid() != self._parent or not self._file.exists():
            return None
        state: dict[str, Any] = json.loads(self._file.read_text())
        self._file.unlink()
        return state


def _remove(file: Path, parent: int) -> None:
    if os.getpid() == parent:
        file.unlink(missing_ok=True)
