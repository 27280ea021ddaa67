"""The run's log: one JSON object a line, a report or an alert."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import fsspec
from fsspec.core import url_to_fs

from uniformity_monitor._core.alert import read_alert
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.moments import is_dated, order
from uniformity_monitor._core.resume import Resume
from uniformity_monitor._core.versions import require_version
from uniformity_monitor._sinks.base import Update
from uniformity_monitor.report import Alert, Report

FORMAT_VERSION = 3

_RAN_TO_END = "Ended"
"""How a stored reason begins if the fit reached its own end. A stop's line holds only the text."""


@dataclass
class RunLog:
    """What a log holds."""

    history: dict[str, list[Report]] = field(default_factory=dict)
    alerts: list[Alert] = field(default_factory=list)
    stop_reason: str | None = None
    baseline: dict[str, Report] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    resumes: list[Resume] = field(default_factory=list)
    hyperparameters: dict[str, str] = field(default_factory=dict)
    ran_to_end: bool = False
    """Whether `stop_reason` is that of a fit that reached its own end with non-finite weights."""


def log_lines(
    history: Mapping[str, Sequence[Report]],
    alerts: Iterable[Alert],
    stop_reason: str | None,
    baseline: Mapping[str, Report] | None = None,
    diagnosis: Diagnosis | None = None,
) -> str:
    """Return reports, alerts and a stop as JSONL text, which can be appended to a log."""
    records: list[dict[str, object]] = [
        {"type": "baseline", "layer": layer, "report": report.to_dict()}
        for layer, report in (baseline or {}).items()
    ]
    records += [
        {"type": "report", "layer": layer, "report": report.to_dict()}
        for layer, reports in history.items()
        for report in reports
    ]
    if diagnosis:
        records.append({"type": "diagnosis", "diagnosis": diagnosis.to_dict()})
    records += [{"type": "alert", "alert": alert.to_dict()} for alert in alerts]
    if stop_reason:
        records.append({"type": "stop", "reason": stop_reason})
    return "".join(map(_line, records))


def _line(record: Mapping[str, object]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}) + "\n"


def _resume_line(resume: Resume, layers: Sequence[str]) -> str:
    """Return a line that voids what earlier lines hold of `layers` after the resumed step."""
    return _line({"type": "resume", "layers": list(layers), "resume": asdict(resume)})


def update_lines(update: Update) -> str:
    history = {layer: [report] for layer, report in update.reports.items()}
    rewind = _resume_line(update.rewind.resume, update.layers) if update.rewind else ""
    news = history, update.new_alerts, update.stop_reason, update.baseline, update.diagnosis
    fault = _line({"type": "fault", "traceback": update.fault}) if update.fault else ""
    return rewind + log_lines(*news) + fault


class JsonlSink:
    def __init__(self, path: str, hyperparameters: Mapping[str, object] | None = None) -> None:
        """`path` is local, or a URL of any store that fsspec knows."""
        self._path = path if "://" in path else os.path.abspath(path)
        store, name = url_to_fs(self._path)
        self._is_new = not store.exists(name)
        given = (hyperparameters or {}).items()
        self._unwritten = {str(k): str(v) for k, v in given if isinstance(v, str | int | float)}

    def begin_with(self, earlier: RunLog) -> None:
        """Copy the earlier history into a new log, since a resumed run often has a new folder."""
        if self._is_new and earlier.history:
            resumes = "".join(_resume_line(each, []) for each in earlier.resumes)
            given = earlier.history, earlier.alerts, None, earlier.baseline, earlier.diagnosis
            append(self._path, resumes + log_lines(*given))

    def stop_reason(self) -> str | None:
        """Return the stop reason that the log ends on, if the log is a local file."""
        with suppress(OSError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return read_log(Path(self._path)).stop_reason
        return None

    def write(self, update: Update) -> None:
        if text := update_lines(update):
            own, self._unwritten = self._unwritten, {}
            append(self._path, _line({"type": "hyperparameters", "values": own}) * bool(own) + text)


def append(path: Path | str, text: str) -> None:
    """Add `text` to the log, on a new line even if the last write was cut short."""
    if "://" in str(path):
        # Some file systems append only to a file that is there.
        files, place = fsspec.core.url_to_fs(path)
        with fsspec.open(path, "ab" if files.exists(place) else "wb") as remote:
            remote.write(text.encode())
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        if file.tell():
            file.seek(-1, 2)
            text = text if file.read(1) == b"\n" else "\n" + text
        file.write(text.encode())


def read_log(path: Path) -> RunLog:
    """Read the log at `path`. A line that a crash cut short is skipped with a warning."""
    log, damaged = RunLog(), []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except json.JSONDecodeError:
                damaged.append(number)
                continue
            require_version(record, FORMAT_VERSION, "log")
            try:
                if record["type"] == "report":
                    _add_report(log, record["layer"], Report.from_dict(record["report"]))
                elif record["type"] == "baseline":
                    log.baseline[record["layer"]] = Report.from_dict(record["report"])
                elif record["type"] == "alert":
                    log.alerts.append(read_alert(record["alert"]))
                elif record["type"] == "diagnosis":
                    log.diagnosis = Diagnosis.from_dict(record["diagnosis"])
                elif record["type"] == "resume":
                    _rewind(log, Resume(**record["resume"]), record["layers"])
                elif record["type"] == "hyperparameters":
                    log.hyperparameters = dict(record["values"])
                elif record["type"] == "stop":
                    log.stop_reason = record["reason"]
                    log.ran_to_end = str(log.stop_reason).startswith(_RAN_TO_END)
            except (KeyError, TypeError) as error:
                raise ValueError(f"Line {number} of {path} is not a log record.") from error
    if not log.history:
        raise ValueError(f"{path} holds no reports. Give the .jsonl file that a monitor wrote.")
    if damaged:
        warnings.warn(f"Skipped damaged lines of {path}: {damaged}.", stacklevel=2)
    return log


def _rewind(log: RunLog, resume: Resume, layers: Sequence[str]) -> None:
    def stands(entry: Report | Alert | Diagnosis) -> bool:
        return order(entry.epoch, entry.step) <= order(resume.epoch, resume.step)

    for layer in log.history.keys() & layers:
        log.history[layer] = list(filter(stands, log.history[layer]))
    log.history = {layer: reports for layer, reports in log.history.items() if reports}
    log.alerts = [alert for alert in log.alerts if alert.layer not in layers or stands(alert)]
    if log.diagnosis and log.diagnosis.layer in layers and not stands(log.diagnosis):
        log.diagnosis = None
    # Each of a run's monitors logs the same resume.
    log.resumes += [resume] if resume not in log.resumes[-1:] else []
    log.stop_reason = None


def _add_report(log: RunLog, layer: str, report: Report) -> None:
    """Add a report. It replaces any later ones, which a resume from a checkpoint has voided."""

    def superseded(entry: Report | Alert | Resume) -> bool:
        return order(entry.epoch, entry.step) >= order(report.epoch, report.step)

    reports = log.history.setdefault(layer, [])
    if is_dated(report):
        # Another monitor's report of the same weights does not undo a stop.
        latest = [other[-1].step for other in log.history.values() if other]
        if report.step is None or report.step not in latest:
            log.stop_reason = None
        if any(map(superseded, islice(filter(is_dated, reversed(reports)), 1))):
            reports[:] = [old for old in reports if not superseded(old)]
            log.alerts = [old for old in log.alerts if old.layer != layer or not superseded(old)]
            # No resume was logged, so this is a new run in the old run's file.
            log.diagnosis, log.resumes = (
                None,
                [each for each in log.resumes if not superseded(each)],
            )
    reports.append(report)
