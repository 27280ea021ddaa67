"""The recorded runs: the metrics that rules and baselines read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.records import FIXTURES, append_line, read_lines
from uniformity_monitor._measure.isotropic import isotropic_metrics
from uniformity_monitor.report import Report

FIXTURE = FIXTURES / "detection.jsonl.gz"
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
    append_line(path, {"run": name, "layers": layers})


def read(path: Path = FIXTURE) -> dict[str, dict[str, list[Report]]]:
    """Each run's history by layer."""
    return {
        record["run"]: {layer: list(map(_report, rows)) for layer, rows in record["layers"].items()}
        for record in read_lines(path)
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
