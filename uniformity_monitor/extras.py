"""The metrics that a report holds only on request."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from uniformity_monitor import functional
from uniformity_monitor.functional._rows import prepare

_OF_ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "alpha_req": functional.alpha_req,
    "bhattacharyya": functional.bhattacharyya,
    "gaussian_kl": functional.gaussian_kl,
    "stable_rank": functional.stable_rank,
    "total_correlation": functional.total_correlation,
}
OF_VIEWS = "lidar"
NAMES = tuple(sorted([*_OF_ROWS, OF_VIEWS]))


def extra_metric(name: str, rows: Tensor, pairs: Tensor | None) -> float | None:
    """The metric over the usable rows, or None if too few are. `pairs` is 2×N×d."""
    if name != OF_VIEWS:
        rows = rows[_usable(rows)]
        return float(_OF_ROWS[name](rows)) if len(rows) > 1 else None
    if pairs is None:
        return None
    pairs = pairs[:, torch.logical_and(*map(_usable, pairs))]
    return float(functional.lidar(pairs)) if pairs.shape[1] > 1 else None


def _usable(rows: Tensor) -> Tensor:
    return prepare(rows, normalize=True).usable.to(rows.device)
