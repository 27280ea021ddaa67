"""Write and read recorded runs. A suite's file is gzipped JSON lines, with one run on each."""

import gzip
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from uniformity_monitor import Report
from uniformity_monitor._core.metric_table import WEIGHT_SPIKE
from uniformity_monitor._core.parts import Group
from uniformity_monitor._measure.isotropic import isotropic_metrics
from uniformity_monitor._measure.weights import weight_spike

_FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
FILES = {
    "scratch": _FIXTURES / "detection.jsonl.gz",
    "finetune": _FIXTURES / "finetunes.jsonl.gz",
    "wide": _FIXTURES / "wide.jsonl.gz",
    "parts": _FIXTURES / "parts.jsonl.gz",
    "backbones": _FIXTURES / "backbones.jsonl.gz",
}

_ROW_FIELDS = ("n_samples", "dim", "epoch", "step")
ROW_METRICS = (
    "effective_rank",
    "centred_effective_rank",
    "spread",
    "alignment",
    "rankme",
    "output_std",
    "zero_rows",
    "non_finite_rows",
    # The rows of the earlier seeds end here, and those runs have no baseline.
    "view_retrieval",
    "knn_accuracy",
    "mean_norm",
    "distinct_rows",
    "row_perplexity",
)
_ROW_CHANCE_LEVELS = ("view_retrieval", "knn_accuracy")


@dataclass(frozen=True)
class Recording:
    """One recorded run."""

    layers: Mapping[str, Sequence[Report]]
    """Each layer's baseline, if the run has one, and then its checks."""
    task_scores: Sequence[float] = ()
    """A fine-tune's score above chance at each report, on samples that the monitor never sees."""

    @property
    def reports(self) -> Sequence[Report]:
        return self.layers["projector"]


Recorded = Mapping[str, Recording]
"""A suite's recordings by run name."""


def run_name(run: Any) -> str:
    """Return a run's name: its first two fields, then each field that is not at its default."""
    first, second, *options = fields(run)
    changed = [f.name for f in options if getattr(run, f.name) != f.default]
    settings = (f"{name}={getattr(run, name)}" for name in changed)
    return " ".join([getattr(run, first.name), getattr(run, second.name), *settings])


def with_weight_spike(baseline: Report, model: torch.nn.Module) -> Report:
    """Return the baseline with the model's weight spike, as a monitor would record it."""
    return replace(baseline, reference={**baseline.reference, WEIGHT_SPIKE: weight_spike(model)})


def as_dict(report: Report) -> dict[str, Any]:
    """Encode a report without its spectra, and with five significant digits of each metric."""
    metrics, reference = (
        {name: _rounded(value, 5) for name, value in values.items()}
        for values in (report.metrics, report.reference)
    )
    groups = tuple(Group(*map(_rounded, astuple(group), repeat(3))) for group in report.groups)
    classes = tuple(replace(each, value=_rounded(each.value, 3)) for each in report.classes)
    report = replace(report, groups=groups, classes=classes)
    no_spectra = {"spectrum": (), "centred_spectrum": (), "spectrum_ranks": ()}
    return replace(report, metrics=metrics, reference=reference, **no_spectra).to_dict()


def as_row(report: Report) -> list[float | None]:
    """Encode only the numbers that the score reads, to keep a file of hundreds of runs small."""
    values = [getattr(report, field) for field in _ROW_FIELDS]
    values += [report.metrics.get(metric) for metric in ROW_METRICS]
    values += [report.reference.get(metric) for metric in _ROW_CHANCE_LEVELS]
    return [_rounded(value, 5) for value in values]


def append(
    path: Path, name: str, recording: Recording, encode: Callable[[Report], Any] = as_dict
) -> None:
    """Add one run to the file at `path`."""
    layers = {layer: list(map(encode, reports)) for layer, reports in recording.layers.items()}
    line = {"run": name, "layers": layers}
    if recording.task_scores:
        line["outcomes"] = [round(score, 5) for score in recording.task_scores]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        text = json.dumps(line, separators=(",", ":")) + "\n"
        file.write(gzip.compress(text.encode(), mtime=0))


def read(path: Path) -> dict[str, Recording]:
    """Return the runs in the file at `path` by name. A missing file has none."""
    if not path.exists():
        return {}
    with gzip.open(path, "rt") as file:
        return {line["run"]: _recording(line) for line in map(json.loads, file)}


def _recording(line: Mapping[str, Any]) -> Recording:
    # A run of one layer may list its reports without naming the layer.
    stored = line["layers"] if "layers" in line else {"projector": line["reports"]}
    layers = {layer: list(map(_report, reports)) for layer, reports in stored.items()}
    return Recording(layers, line.get("outcomes", ()))


def _report(encoded: dict[str, Any] | list[Any]) -> Report:
    if isinstance(encoded, dict):
        return Report.from_dict(encoded)
    given = dict(zip(_ROW_FIELDS, encoded, strict=False))
    values = encoded[len(_ROW_FIELDS) :]
    metrics = zip(ROW_METRICS, values, strict=False)
    chance_levels = zip(_ROW_CHANCE_LEVELS, values[len(ROW_METRICS) :], strict=False)
    return Report(
        metrics={metric: value for metric, value in metrics if value is not None},
        spectrum=(),
        centred_spectrum=(),
        reference=isotropic_metrics(given["n_samples"], given["dim"])
        | {metric: value for metric, value in chance_levels if value is not None},
        **given,
    )


def _rounded(value: Any, digits: int) -> Any:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
