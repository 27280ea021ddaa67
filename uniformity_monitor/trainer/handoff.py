"""Bring the record back from spawned processes, of which Lightning returns only the metrics."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any


class Handoff:
    """A private folder that the parent makes, and that rank 0 leaves its state in."""

    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="uniformity_monitor-")
        self._file = Path(folder, "state.json")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def leave(self, state: dict[str, Any]) -> None:
        self._file.write_text(json.dumps(state))

    def take(self) -> dict[str, Any] | None:
        if not self._file.exists():
            return None
        state: dict[str, Any] = json.loads(self._file.read_text())
        self._file.unlink()
        return state
