"""The recorded fine-tunes, as gzipped JSON lines."""

import gzip
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks.finetune.score import Recording
from uniformity_monitor import Report

FIXTURE = Path(__file__).parents[2] / "tests" / "fixtures" / "finetunes.jsonl.gz"


def append(path: Path, name: str, recording: Recording) -> None:
    bare = [
        replace(
            r,
            spectrum=(),
            centred_spectrum=(),
            spectrum_ranks=(),
            metrics=_rounded(r.metrics),
            reference=_rounded(r.reference),
        )
        for r in recording.reports
    ]
    line = {
        "run": name,
        "reports": [report.to_dict() for report in bare],
        "outcomes": [round(outcome, 5) for outcome in recording.outcomes],
        "released": recording.released,
    }
    with path.open("ab") as file:
        file.write(gzip.compress(json.dumps(line).encode() + b"\n", mtime=0))


def read(path: Path = FIXTURE) -> dict[str, Recording]:
    with gzip.open(path, "rt") as file:
        lines = [json.loads(line) for line in file]
    return {
        line["run"]: Recording(
            [*map(Report.from_dict, line["reports"])], line["outcomes"], line["released"]
        )
        for line in lines
    }


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.5g}") for name, value in values.items()}
