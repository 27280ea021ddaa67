"""The recorded runs: each layer's baseline, and then its checks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.records import FIXTURES, append_line, bare, read_lines
from uniformity_monitor import Report

FIXTURE = FIXTURES / "parts.jsonl.gz"

Layers = Mapping[str, Sequence[Report]]


def append(path: Path, name: str, layers: Layers) -> None:
    reports = {layer: list(map(bare, own)) for layer, own in layers.items()}
    append_line(path, {"run": name, "layers": reports})


def read(path: Path = FIXTURE) -> dict[str, Layers]:
    return {
        line["run"]: {name: [*map(Report.from_dict, own)] for name, own in line["layers"].items()}
        for line in read_lines(path)
    }
