"""Small matrices on the host, where a diagnosis does its sums."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor._core.devices import host_copy
from uniformity_monitor.rules._thresholds import ROUNDING_SPREAD

Matrix = NDArray[np.float64]


def narrowed(rows: Tensor, width: int) -> Tensor:
    """Evenly spaced columns, which keep the angles between wide rows well enough."""
    return rows[:, :: math.ceil(rows.shape[1] / width)]


def on_host(batches: Sequence[Tensor]) -> Matrix:
    return host_copy(torch.cat([each.float() for each in batches])).double().numpy()


def centred_directions(rows: Matrix) -> Matrix:
    """Unit rows less their mean. One that is not finite counts as zero."""
    rows = np.where(np.isfinite(rows).all(1, keepdims=True), rows, 0)
    units = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    centred: Matrix = units - units.mean(0)
    return centred


def spread_and_rank(rows: Matrix) -> tuple[float, float]:
    centred = centred_directions(rows)
    spread = float(np.square(centred).sum(1).mean())
    if spread < ROUNDING_SPREAD:
        return 0.0, 0.0
    shares = np.square(np.linalg.svd(centred, compute_uv=False)) / (spread * len(rows))
    shares = shares[shares > 0]
    return spread, float(np.exp(-(shares * np.log(shares)).sum()))


def distances(first: Matrix, second: Matrix) -> Matrix:
    """The squared ones between the directions of each row of `first` and each of `second`."""
    both = centred_directions(np.concatenate([first, second]))
    a, b = both[: len(first)], both[len(first) :]
    squares: Matrix = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    return squares.clip(0)


def rivals_ahead(first: Matrix, second: Matrix) -> Matrix:
    """For each row, how many others of `second` are nearer than its own. A tie counts a half."""
    apart = distances(first, second)
    own = apart.diagonal()[:, None]
    is_tied = np.abs(apart - own) < ROUNDING_SPREAD
    ahead: Matrix = ((apart < own) & ~is_tied).sum(1) + (is_tied.sum(1) - 1) / 2
    return ahead
