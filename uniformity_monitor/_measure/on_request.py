"""The metrics that a report holds only on request."""

import torch
from torch import Tensor

from uniformity_monitor import functional
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional._rows import pooled
from uniformity_monitor.functional._stack import Stack


def requested_metric(name: str, statistics: Statistics) -> dict[str, float]:
    """Return the metric over the usable rows, or an empty dict if there are too few."""
    if METRICS[name].needs != "two views":
        rows = statistics.sample()
        rows = rows[_usable(rows)]
    elif statistics.pairs.seen:
        first, second, *_ = statistics.pairs.batches(statistics.capacity)
        rows = pooled(list(map(as_rows, [*first, *second]))).unflatten(0, (2, -1))
        rows = rows[:, torch.logical_and(*map(_usable, rows))]
    else:
        return {}
    return {name: float(getattr(functional, name)(rows))} if rows.shape[-2] > 1 else {}


def _usable(rows: Tensor) -> Tensor:
    return Stack.of(rows).usable.to(rows.device)
