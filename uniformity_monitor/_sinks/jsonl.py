"""The sink that appends each update to the run's JSONL log."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fsspec.core import url_to_fs

from uniformity_monitor._record.log import (
    append,
    log_line,
    log_lines,
    read_log,
    recovery_line,
    resume_line,
)
from uniformity_monitor._record.record import Record
from uniformity_monitor._sinks.base import Update


def update_lines(update: Update) -> str:
    history = {layer: [report] for layer, report in update.reports.items()}
    rewind = resume_line(update.rewind.resume, update.layers) if update.rewind else ""
    news = history, update.new_alerts, update.stop_reason, update.baseline, update.diagnosis
    fault = log_line({"type": "fault", "traceback": update.fault}) if update.fault else ""
    rollback = recovery_line(update.recovery, update.layers) if update.recovery else ""
    return rewind + log_lines(*news) + rollback + fault


class JsonlSink:
    def __init__(self, path: str, hyperparameters: Mapping[str, object] | None = None) -> None:
        """`path` is local, or a URL of any store that fsspec knows."""
        self._path = path if "://" in path else os.path.abspath(path)
        store, name = url_to_fs(self._path)
        self._is_new = not store.exists(name)
        given = (hyperparameters or {}).items()
        self._unwritten = {str(k): str(v) for k, v in given if isinstance(v, str | int | float)}

    def begin_with(self, earlier: Record) -> None:
        """Copy the earlier history into a new log, since a resumed run often has a new folder."""
        if self._is_new and earlier.history:
            resumes = "".join(resume_line(each, []) for each in earlier.resumes)
            given = earlier.history, earlier.alerts, None, earlier.baseline, earlier.diagnosis
            rollbacks = "".join(recovery_line(each, []) for each in earlier.recoveries)
            append(self._path, resumes + log_lines(*given) + rollbacks)

    def stop_reason(self) -> str | None:
        """Return the stop reason that the log ends on, if the log is a local file."""
        with suppress(OSError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return read_log(Path(self._path)).stop_reason
        return None

    def write(self, update: Update) -> None:
        if text := update_lines(update):
            own, self._unwritten = self._unwritten, {}
            append(
                self._path, log_line({"type": "hyperparameters", "values": own}) * bool(own) + text
            )
