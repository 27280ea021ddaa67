"""The recorded fine-tunes."""

from pathlib import Path

from benchmarks.finetune.score import Recording
from benchmarks.records import FIXTURES, append_line, bare, read_lines
from uniformity_monitor import Report

FIXTURE = FIXTURES / "finetunes.jsonl.gz"


def append(path: Path, name: str, recording: Recording) -> None:
    line = {
        "run": name,
        "reports": list(map(bare, recording.reports)),
        "outcomes": [round(outcome, 5) for outcome in recording.outcomes],
    }
    append_line(path, line)


def read(path: Path = FIXTURE) -> dict[str, Recording]:
    return {
        line["run"]: Recording([*map(Report.from_dict, line["reports"])], line["outcomes"])
        for line in read_lines(path)
    }
