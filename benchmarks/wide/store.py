"""The recorded runs: each one's baseline, and then its checks."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.records import FIXTURES, append_line, bare, read_lines
from uniformity_monitor import Report

FIXTURE = FIXTURES / "wide.jsonl.gz"


def append(path: Path, name: str, reports: Sequence[Report]) -> None:
    append_line(path, {"run": name, "reports": list(map(bare, reports))})


def read(path: Path = FIXTURE) -> dict[str, list[Report]]:
    return {line["run"]: [*map(Report.from_dict, line["reports"])] for line in read_lines(path)}
