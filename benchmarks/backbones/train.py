"""Train one run from scratch, and keep its backbone's reports."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks.detection.store import Recording
from benchmarks.scratch import train as scratch
from benchmarks.scratch.methods import TOKEN_WIDTH, WIDTH
from benchmarks.scratch.runs import Run
from uniformity_monitor import Report
from uniformity_monitor._core.metric_table import ALLOWED_DIMS, BACKBONE, WARNS_ONLY, WEIGHT_SPIKE

_UNREAD = ("uniformity", "wasserstein", "vne", "isoscore", "dims_95", "mean_cosine", "output_std")
"""No default rule reads these, so they are left out to keep the file small."""


def record(run: Run) -> Recording:
    return as_a_further_layer(run, scratch.record(run, layers=[BACKBONE]).layers[BACKBONE])


def as_a_further_layer(run: Run, reports: Sequence[Report]) -> Recording:
    """Add the reference values that a monitor would. Every run starts from random weights."""
    allowed = TOKEN_WIDTH if run.encoder.startswith("vit") else WIDTH
    added = {WARNS_ONLY: 1, ALLOWED_DIMS: allowed}
    baseline, *checks = (
        replace(r, metrics=_read(r.metrics), reference=_read(r.reference) | added) for r in reports
    )
    baseline = replace(baseline, reference={**baseline.reference, WEIGHT_SPIKE: 1})
    return Recording({BACKBONE: [baseline, *checks]})


def _read(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in _UNREAD}
