"""Bring the record back from spawned or forked ranks, of which Lightning returns only metrics."""

import json
import multiprocessing
import os
import tempfile
import uuid
import weakref
from dataclasses import asdict
from pathlib import Path

from uniformity_monitor._capture.locate.layers import Layer
from uniformity_monitor._engine.record import Record
from uniformity_monitor._engine.verification import Verdict


class Handoff:
    """A file that a child process may leave for the process that made this object."""

    def __init__(self) -> None:
        self._file = Path(tempfile.gettempdir(), f"uniformity_monitor-{uuid.uuid4().hex}.json")
        self._parent = os.getpid()
        weakref.finalize(self, _remove, self._file, self._parent)

    def leave(self, record: Record) -> None:
        if getattr(multiprocessing.parent_process(), "pid", None) == self._parent:
            layers = {name: asdict(verdict.layer) for name, verdict in record.verdicts.items()}
            self._file.touch(0o600, exist_ok=False)
            self._file.write_text(json.dumps([record.state(), record.verified, layers]))

    def take(self, record: Record) -> None:
        if os.getpid() != self._parent or not self._file.exists():
            return
        state, record.verified, layers = json.loads(self._file.read_text())
        self._file.unlink()
        record.load(state)
        record.verdicts = {name: Verdict(Layer(**layer)) for name, layer in layers.items()}


def _remove(file: Path, parent: int) -> None:
    if os.getpid() == parent:
        file.unlink(missing_ok=True)
