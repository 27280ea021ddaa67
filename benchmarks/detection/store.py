"""Write and read recorded runs. A split's file is gzipped JSON lines, with one run on each."""

import gzip
import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from benchmarks.detection.run import Run
from uniformity_monitor import Alert, Report
from uniformity_monitor._core.parts import Group, Recall

FILES = {
    "tuning": Path(__file__).parents[2] / "tests" / "fixtures" / "detection-tuning.jsonl.gz",
    "test": Path(__file__).with_name("test.jsonl.gz"),
}

_COUNTS = ("n_samples", "dim", "epoch", "step")


@dataclass(frozen=True)
class Recording:
    """What the monitor saw of one run, and the outcome that it did not see."""

    run: Run
    baseline: Mapping[str, Report]
    history: Mapping[str, Sequence[Report]]
    """Each key's checks."""
    wiring_alerts: Sequence[Alert]
    """The `miswired` alerts. The monitor raises them itself, so no replay can."""
    score_before: float
    score_after: float

    @property
    def miswired(self) -> bool:
        return bool(self.wiring_alerts)

    @property
    def gain(self) -> float:
        return self.score_after - self.score_before


Recorded = Mapping[str, Recording]
"""Recordings by the names of their runs."""


def read(split: str | Path) -> dict[str, Recording]:
    """Return the runs of a split, or of the file at a path. A missing file has none."""
    path = _path(split)
    if not path.exists():
        return {}
    with gzip.open(path, "rt") as file:
        return {each.run.name: each for each in map(_recording, map(json.loads, file))}


def encode(recording: Recording) -> str:
    """Return a run's line, without the newline."""
    line = {
        "run": recording.run.settings,
        "scores": [_rounded(recording.score_before), _rounded(recording.score_after)],
        "miswired": [alert.to_dict() for alert in recording.wiring_alerts],
        "keys": {
            key: _table([recording.baseline[key], *checks])
            for key, checks in recording.history.items()
        },
    }
    return json.dumps(line, separators=(",", ":"))


def append(split: str | Path, line: str) -> None:
    """Add an encoded run to a split, or to the file at a path."""
    # One unbuffered write keeps the file readable while it grows.
    with _path(split).open("ab", buffering=0) as file:
        file.write(gzip.compress(f"{line}\n".encode(), mtime=0))


def _path(split: str | Path) -> Path:
    return split if isinstance(split, Path) else FILES[split]


def _table(reports: Sequence[Report]) -> dict[str, Any]:
    """Encode the reports by column, which compresses far better than by row."""
    return {
        "counts": {name: [getattr(report, name) for report in reports] for name in _COUNTS},
        "metrics": _columns([report.metrics for report in reports]),
        "reference": _columns([report.reference for report in reports]),
        "groups": [_parts(report.groups) for report in reports],
        "classes": [_parts(report.classes) for report in reports],
    }


def _columns(rows: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """A value that never changes is stored once, and one that a row lacks is None."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [_rounded(row.get(name)) for row in rows] for name in names}
    return {name: own[0] if len(set(own)) == 1 else own for name, own in columns.items()}


def _parts(parts: Sequence[Group] | Sequence[Recall]) -> list[list[Any]]:
    return [[_rounded(value, 3) for value in astuple(part)] for part in parts]


def _rounded(value: Any, digits: int = 4) -> Any:
    if not isinstance(value, float):
        return value
    # Counts and hashes must stay exact.
    is_whole = value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else float(f"{value:.{digits}g}")


def _recording(line: Mapping[str, Any]) -> Recording:
    reports = {
        key: [_report(table, index) for index in range(len(table["counts"]["step"]))]
        for key, table in line["keys"].items()
    }
    return Recording(
        Run(**line["run"]),
        {key: own[0] for key, own in reports.items()},
        {key: own[1:] for key, own in reports.items()},
        [Alert(**alert) for alert in line["miswired"]],
        *line["scores"],
    )


def _report(table: Mapping[str, Any], index: int) -> Report:
    def row(columns: Mapping[str, Any]) -> dict[str, Any]:
        values = {k: v[index] if isinstance(v, list) else v for k, v in columns.items()}
        return {name: value for name, value in values.items() if value is not None}

    return Report(
        metrics=row(table["metrics"]),
        reference=row(table["reference"]),
        spectrum=(),
        centred_spectrum=(),
        groups=tuple(Group(*group) for group in table["groups"][index]),
        classes=tuple(Recall(*recall) for recall in table["classes"][index]),
        **row(table["counts"]),
    )
