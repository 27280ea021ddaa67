"""A Record as the JSONL log, which has one JSON object on each line."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec

from uniformity_monitor._core.alert import Alert, read_alert
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.metric_table import RESTORED, ROLLED_BACK
from uniformity_monitor._core.position import Resume, is_from_training, order
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._core.versions import require_version
from uniformity_monitor._record.record import Record, stored_ran_to_end, with_mark
from uniformity_monitor.report import Report
from uniformity_monitor.rules._history import is_undone
from uniformity_monitor.rules._status import MISWIRED

FORMAT_VERSION = 4
RUN_NAME = "run_name"
"""The hyperparameter that holds an MLflow run's name."""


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
    return "".join(map(log_line, records))


def log_line(record: Mapping[str, object]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}) + "\n"


def resume_line(resume: Resume, layers: Sequence[str]) -> str:
    """Return a line that discards the earlier entries of `layers` after the resumed step."""
    return log_line({"type": "resume", "layers": list(layers), "resume": asdict(resume)})


def recovery_line(recovery: Recovery, layers: Sequence[str]) -> str:
    """Return a line that rolls `layers` back, as `Record.rolled_back` does."""
    return log_line({"type": "recovery", "layers": list(layers), "recovery": asdict(recovery)})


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


def read_log(path: Path, name: str | None = None) -> Record:
    """Read the log at `path`, which messages call `name`.

    A line that a crash cut short is skipped with a warning.
    """
    record, damaged, name = Record(), [], name or str(path)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                require_version(line, FORMAT_VERSION, "log")
                record = _with_line(record, line)
            except json.JSONDecodeError:
                damaged.append(number)
            except (KeyError, TypeError) as error:
                raise ValueError(f"Line {number} of {name} is not a log record.") from error
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name}: {error}") from error
    if not record.history:
        raise ValueError(f"{name} holds no reports. Give the .jsonl file that a monitor wrote.")
    if damaged:
        warnings.warn(f"Skipped damaged lines of {name}: {damaged}.", stacklevel=2)
    return record


def _with_line(record: Record, line: Mapping[str, Any]) -> Record:
    match line["type"]:
        case "report":
            return _with_report(record, line["layer"], Report.from_dict(line["report"]))
        case "baseline":
            return _with_baseline(record, line["layer"], Report.from_dict(line["report"]))
        case "alert":
            record.add(alerts=[read_alert(line["alert"])])
        case "diagnosis":
            return replace(record, diagnosis=Diagnosis.from_dict(line["diagnosis"]))
        case "resume":
            return _rewound(record, Resume(**line["resume"]), line["layers"])
        case "recovery":
            return record.rolled_back(Recovery(**line["recovery"]), line["layers"])
        case "hyperparameters":
            return replace(record, hyperparameters=dict(line["values"]))
        case "stop":
            reason = line["reason"]
            return replace(record, stop_reason=reason, ran_to_end=stored_ran_to_end(reason))
    return record


def _rewound(record: Record, resume: Resume, layers: Sequence[str]) -> Record:
    """Drop what was logged of these layers after the point that the run went back to."""

    def is_kept(layer: str, entry: Report | Alert | Diagnosis | Recovery) -> bool:
        is_earlier = order(entry.epoch, entry.step) <= order(resume.epoch, resume.step)
        return is_earlier or layer not in layers

    recoveries = tuple(each for each in record.recoveries if is_kept(each.layer, each))
    last = max((order(each.epoch, each.step) for each in recoveries), default=(-1, -1))

    def as_resumed(report: Report) -> Report:
        """A checkpoint from before a rollback has the weights that it undid."""
        is_back = is_undone(report) and order(report.epoch, report.step) > last
        return with_mark(report, ROLLED_BACK, is_set=False) if is_back else report

    history = {
        key: [as_resumed(each) for each in own if is_kept(key, each)]
        for key, own in record.history.items()
    }
    diagnosis = record.diagnosis
    return replace(
        record,
        history={key: reports for key, reports in history.items() if reports},
        alerts=[alert for alert in record.alerts if is_kept(alert.layer, alert)],
        diagnosis=diagnosis if diagnosis and is_kept(diagnosis.layer, diagnosis) else None,
        # Each of a run's monitors logs the same resume.
        resumes=record.resumes if resume in record.resumes[-1:] else (*record.resumes, resume),
        recoveries=recoveries,
        stop_reason=None,
    )


def _with_baseline(record: Record, layer: str, report: Report) -> Record:
    """Add a baseline. An old run's `miswired` alerts come before any report could replace them."""
    stale = (layer, MISWIRED) if record.history.get(layer) else None
    alerts = [alert for alert in record.alerts if (alert.layer, alert.rule) != stale]
    return replace(record, baseline={**record.baseline, layer: report}, alerts=alerts)


def _with_report(record: Record, layer: str, report: Report) -> Record:
    """Add a report with its whole spectrum. It replaces any that were logged at later steps."""

    def is_replaced(entry: Report | Alert | Resume | Recovery) -> bool:
        return order(entry.epoch, entry.step) >= order(report.epoch, report.step)

    record = record.before_adding({layer: report})
    reports = record.history.setdefault(layer, [])
    if is_from_training(report) and RESTORED not in report.reference:
        # Another monitor's report of the same weights does not undo a stop.
        latest = [other[-1].step for other in record.history.values() if other]
        if record.stop_reason and (report.step is None or report.step not in latest):
            record = replace(record, stop_reason=None)
        if any(map(is_replaced, islice(filter(is_from_training, reversed(reports)), 1))):
            # No resume was logged, so this is a new run in the old run's file.
            reports[:] = [old for old in reports if not is_replaced(old)]
            record = replace(
                record,
                alerts=[old for old in record.alerts if old.layer != layer or not is_replaced(old)],
                diagnosis=None,
                resumes=tuple(each for each in record.resumes if not is_replaced(each)),
                recoveries=tuple(each for each in record.recoveries if not is_replaced(each)),
            )
    reports.append(report)
    return record
