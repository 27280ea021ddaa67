"""The small CPU matrices that a diagnosis computes with."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor._core.devices import host_copy
from uniformity_monitor.functional._core import mean_and_covariance_spectrum
from uniformity_monitor.functional._neighbours import cosine_strips
from uniformity_monitor.functional._rows import prepare
from uniformity_monitor.functional._spectra import perplexity
from uniformity_monitor.functional._stack import Stack
from uniformity_monitor.rules._thresholds import ROUNDING_SPREAD

Matrix = NDArray[np.float64]


def thin_columns(rows: Tensor, width: int) -> Tensor:
    """Return evenly spaced columns, which roughly preserve the angles between wide rows."""
    return rows[:, :: math.ceil(rows.shape[1] / width)]


def on_host(batches: Sequence[Tensor]) -> Matrix:
    return host_copy(torch.cat([each.float() for each in batches])).double().numpy()


def spread_and_rank(rows: Matrix) -> tuple[float, float]:
    """Return the spread and the centred effective rank, which are both 0 for a single point."""
    _, spectrum = mean_and_covariance_spectrum(prepare(torch.from_numpy(rows), normalize=True))
    spread = float(spectrum.sum())
    return (spread, float(perplexity(spectrum))) if spread >= ROUNDING_SPREAD else (0.0, 0.0)


def distances(first: Matrix, second: Matrix) -> Matrix:
    """Return the squared distances between unit rows. An unusable row lies at the origin."""
    a, b = (Stack.of(torch.from_numpy(rows)) for rows in (first, second))
    cosines = torch.cat(list(cosine_strips(a, b)))
    return (a.usable.double()[:, None] + b.usable - 2 * cosines).clamp_min(0).numpy()


def nearer_than_partner(first: Matrix, second: Matrix) -> Matrix:
    """Count, for each row, the rows of `second` nearer than its partner. A tie counts as half."""
    apart = distances(first, second)
    own = apart.diagonal()[:, None]
    is_tied = np.abs(apart - own) < ROUNDING_SPREAD
    ahead: Matrix = ((apart < own) & ~is_tied).sum(1) + (is_tied.sum(1) - 1) / 2
    return ahead
