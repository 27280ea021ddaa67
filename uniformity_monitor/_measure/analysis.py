"""Compute a Report from Statistics."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core.devices import HOST
from uniformity_monitor._core.errors import without_frames
from uniformity_monitor._core.metric_table import EXACT_ROWS, SAVED_ROWS
from uniformity_monitor._measure.device import measure
from uniformity_monitor._measure.isotropic import isotropic_metrics
from uniformity_monitor._measure.parts.clumps import clump_metrics, probe
from uniformity_monitor._measure.parts.groups import measure_groups, recalls, worst_of
from uniformity_monitor._measure.parts.row_info import RowInfo, packed, rows_and_info
from uniformity_monitor._measure.parts.tokens import token_metrics
from uniformity_monitor._measure.quality import quality_metrics
from uniformity_monitor._measure.similarity import COSINE, Scorer, Similarity, why_unusable
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional import _spectra
from uniformity_monitor.functional._labels import as_labels
from uniformity_monitor.functional._rows import require_matrix, require_views
from uniformity_monitor.functional._stack import Stack
from uniformity_monitor.report import Report


def analyze(
    z: Any, z2: Any = None, *, labels: Any = None, similarity: str | Scorer | None = None
) -> Report:
    """Every default metric of the N×d tensor or NumPy array `z`.

    A second view `z2` adds alignment and view retrieval, and one label a row adds kNN accuracy.
    Both rank by `similarity`: "cosine" by default, "dot", "euclidean", or a function from N×d and
    M×d rows to their N×M scores.

    Zero and non-finite rows are counted and left out. Above 16,384 rows, uniformity, retrieval
    and kNN accuracy come from a sample, and `uniformity_stderr` is added; all else stays exact.

    >>> round(analyze(torch.eye(4)).metrics["effective_rank"], 6)
    4.0
    """
    if why := why_unusable(similarity):
        raise ValueError(why)
    z = require_matrix(_as_tensor(z))
    statistics = Statistics()
    if z2 is not None:
        z2 = _as_tensor(z2)
        require_views(z, z2)
        statistics.add_pairs(z, z2.to(z.device))
    classes = None if labels is None else as_labels(labels, len(z)).split(EXACT_ROWS)
    for index, block in enumerate(z.split(EXACT_ROWS)):
        statistics.add(block, None if classes is None else classes[index])
    report = summarise(statistics, similarity or COSINE)
    if lost := unpaired_rows(statistics, report):
        warnings.warn(
            f"Alignment leaves out {lost:,} of {report.n_samples:,} samples, whose rows in `z2` "
            "are zero or not finite.",
            RuntimeWarning,
            stacklevel=2,
        )
    return as_saved_rows(report)


def as_saved_rows(report: Report) -> Report:
    """Mark a report as that of rows from no known layer, which should use their whole width."""
    return replace(report, reference={**report.reference, SAVED_ROWS: 1})


def unpaired_rows(statistics: Statistics, report: Report) -> int:
    """Return how many of the report's samples have a second view that is zero or not finite."""
    return 0 if statistics.alignment is None else report.n_samples - int(statistics.alignment[1])


def summarise(statistics: Statistics, similarity: Similarity = COSINE) -> Report:
    """Return the report for all the rows that `statistics` has seen."""
    if not statistics.seen or statistics.dim is None:
        raise ValueError("There are no rows to report on. Add a batch of embeddings first.")
    try:
        return _summarise(statistics, statistics.dim, similarity)
    except RuntimeError as error:
        # Some cuSOLVER releases fail on low-rank input, and a full card has no room to work.
        without_frames(error)
    return _summarise(statistics.to(HOST), statistics.dim, similarity)


def warm_up(device: torch.device) -> None:
    """Load the solvers and allocate their workspace, before training has filled the device."""
    statistics = Statistics()
    statistics.add(torch.eye(8, device=device).cumsum(0))
    summarise(statistics)


def _summarise(statistics: Statistics, dim: int, similarity: Similarity) -> Report:
    on_device = measure(statistics, similarity)
    stack, parts = parts_on_the_device(statistics)
    host = _to_host(on_device.values | parts)
    if not all(host[name].isfinite().all() for name in ("spectrum", "centred")):
        raise RuntimeError("The eigensolver gave values that are not finite.")
    count, non_finite = int(host["usable"]), int(host["non_finite"])
    spectrum, centred = host["spectrum"][:count], host["centred"][:count]
    raw = on_device.raw
    singular_values = raw.singular_values(spectrum) if raw else host["singular_values"]
    if not singular_values.isfinite().all():
        raise RuntimeError("The eigensolver gave singular values that are not finite.")
    # With no usable row, the report is that of a single point, which lies on the sphere.
    mean_square = host["mean_square"] if count else torch.ones_like(host["mean_square"])

    metrics = {"uniformity": float(host["uniformity"])}
    if "kernel_moments" in host:
        by_row, by_pair, sampled = host["kernel_moments"].tolist()
        metrics["uniformity_stderr"] = _standard_error(by_row, by_pair, sampled, count)
    if "alignment" in host and host["alignment"][1]:
        metrics["alignment"] = float(host["alignment"][0] / host["alignment"][1])
    metrics |= _spectra.spectral_metrics(
        spectrum, centred, singular_values, mean_square, dim, statistics.rows.dtype
    )
    metrics["dead_dims"] = float(host["dead"])
    metrics["zero_rows"] = statistics.seen - count - non_finite
    metrics["non_finite_rows"] = non_finite
    quality, chance = quality_metrics(host, count, float(mean_square))
    report = Report(
        metrics=metrics | quality,
        spectrum=tuple(spectrum.tolist()),
        centred_spectrum=tuple(centred.tolist()),
        n_samples=count,
        dim=dim,
        reference=isotropic_metrics(count, dim) | chance,
    )
    return with_parts(report, stack, host, statistics.group_names)


def _to_host(values: dict[str, Tensor]) -> dict[str, Tensor]:
    packed = torch.cat([value.double().flatten() for value in values.values()]).cpu()
    parts = packed.split([value.numel() for value in values.values()])
    return {
        name: part.view(value.shape)
        for (name, value), part in zip(values.items(), parts, strict=True)
    }


def _standard_error(row_variance: float, pair_variance: float, n: float, total: int) -> float:
    """Return the error of log Uₙ as an estimate of log U, by Hoeffding's decomposition.

    Both variances are relative to the squared mean of the kernel. The second-order term matters:
    on isotropic data every row has the same expected kernel, and the first-order term vanishes.
    """
    total = max(total, 1)
    first = max(row_variance - pair_variance / n, 0.0)
    second = max(pair_variance - 2 * first, 0.0)
    return math.sqrt(max(4 * first * (1 / n - 1 / total) + 2 * second * (n**-2 - total**-2), 0.0))


def _as_tensor(z: Any) -> Any:
    if not isinstance(z, np.ndarray) or z.dtype.kind not in "biufc":
        return z
    # torch takes only native byte order, positive strides and writable memory.
    return torch.from_numpy(np.require(z, z.dtype.newbyteorder("="), ["C", "W"]))


def parts_on_the_device(statistics: Statistics) -> tuple[Stack, dict[str, Tensor]]:
    """Return the rows for the measures of parts, and the values that `with_parts` needs."""
    stack, values = rows_and_info(statistics)
    values |= probe(stack, values["order"], values["row_count"])
    pairs, groups = statistics.pairs, statistics.groups_of_pairs
    if groups.seen == pairs.seen > 1:
        values["groups_of_pairs"] = packed(groups.batches(pairs.limit(statistics.capacity))[0])
    if statistics.tokens is not None:
        values["tokens"] = statistics.tokens
    return stack, values


def with_parts(
    report: Report, stack: Stack, host: Mapping[str, Tensor], names: Mapping[int, str]
) -> Report:
    """Return the report with clumps, groups, classes and tokens. `names` are the groups'."""
    info = RowInfo.of(host)
    metrics, reference = clump_metrics(host, info, report.metrics["spread"])
    groups = measure_groups(stack, info, host, names)
    metrics |= worst_of(groups)
    if "tokens" in host:
        metrics |= token_metrics(host["tokens"].numpy())
    return replace(
        report,
        metrics={**report.metrics, **metrics},
        reference={**report.reference, **reference},
        groups=groups,
        classes=recalls(host, info),
    )
