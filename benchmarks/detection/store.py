"""The recorded runs: the metrics that rules and baselines read, as gzipped JSON lines."""

from __future__ import annotations

import gzip
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uniformity_monitor._measure.isotropic import isotropic_metrics
from uniformity_monitor.report import Report

FIXTURE = Path(__file__).parents[2] / "tests" / "fixtures" / "detection.jsonl.gz"
METRICS = (
    "effective_rank",
    "centred_effective_rank",
    "spread",
    "alignment",
    "rankme",
    "output_std",
    "zero_rows",
    "non_finite_rows",
    # Earlier rounds end here, and have no baseline.
    "view_retrieval",
    "knn_accuracy",
    "mean_norm",
    "distinct_rows",
    "row_perplexity",
)
_CHANCE = ("view_retrieval", "knn_accuracy")
_FIELDS = ("n_samples", "dim", "epoch", "step")


def append(path: Path, name: str, history: Mapping[str, Sequence[Report]]) -> None:
    """Add one run, with five significant digits of each metric."""
    layers = {layer: [_row(report) for report in reports] for layer, reports in history.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"run": name, "layers": layers}, separators=(",", ":")) + "\n"
    with path.open("ab") as file:
        file.write(gzip.compress(line.encode(), mtime=0))


def read(path: Path = FIXTURE) -> dict[str, dict[str, list[Report]]]:
    """Each run's history by layer."""
    with gzip.open(path, "rt") as file:
        records = [json.loads(line) for line in file]
    return {
        record["run"]: {layer: list(map(_report, rows)) for layer, rows in record["layers"].items()}
        for record in records
    }


def _row(report: Report) -> list[float | None]:
    values = [report.metrics.get(metric) for metric in METRICS]
    values += [report.reference.get(metric) for metric in _CHANCE]
    rounded = [None if value is None else float(f"{value:.5g}") for value in values]
    return [getattr(report, field) for field in _FIELDS] + rounded


def _report(row: list[Any]) -> Report:
    fields = dict(zip(_FIELDS, row, strict=False))
    values = zip(METRICS, row[len(_FIELDS) :], strict=False)
    chance = zip(_CHANCE, row[len(_FIELDS) + len(METRICS) :], strict=False)
    return Report(
        metrics={metric: value for metric, value in values if value is not None},
        spectrum=(),
        centred_spectrum=(),
        reference=isotropic_metrics(fields["n_samples"], fields["dim"])
        | {metric: value for metric, value in chance if value is not None},
        **fields,
    )
