"""Sums over pairs of rows, in tiles, so that no list of all pairs is ever held."""

import math
from collections.abc import Iterable
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uniformity_monitor.functional._points import Points, Tile, lower_tiles, tile_side
from uniformity_monitor.functional._rows import Rows
from uniformity_monitor.functional._spectra import safe_sqrt
from uniformity_monitor.functional._stack import Stack

MAX_PLAIN_T = 4.0
"""Up to this t, the kernel of unit rows needs no log-sum-exp and is accurate in float32."""


def kernel_sums(stack: Stack, t: float, tiles: Iterable[Tile] | None = None) -> Tensor:
    """For each unit row i, the sum over j ≠ i of exp(−t‖uᵢ−uⱼ‖²). The fast path: no gradients.

    `tiles` hold the exponents, by `exponent_scale`, where another pass has need of them too.
    """
    sums = stack.lengths.new_zeros(len(stack) + tile_side(stack.lengths))
    for tile in tiles or lower_tiles(Points.around_their_mean(stack), exponent_scale(t)):
        sums.narrow(0, tile.top, len(tile.values)).add_(tile.values.exp2_().sum(1))
        sums.narrow(0, tile.left, tile.below.shape[1]).add_(tile.below.sum(0))
    return sums.narrow(0, 0, len(stack))


def exponent_scale(t: float) -> float:
    """Times uᵢ·uⱼ − 1, the kernel's exponent in base 2. MKL's exp is slow on AMD processors."""
    return 2 * t / math.log(2)


def log_mean(sums: Tensor, count: Tensor) -> Tensor:
    """Uniformity from `kernel_sums`. Without a pair it is 0, as for a single point."""
    return torch.where(count > 1, sums.sum() / (count * (count - 1)), 1.0).log()


def log_mean_kernel(rows: Rows, t: float) -> Tensor:
    """Uniformity by log-sum-exp in float64: differentiable, and safe for any t and any scale."""
    side = tile_side(rows.values)
    x, usable = rows.centred()[1].split(side), rows.usable.split(side)
    parts = []
    for i, j in combinations_with_replacement(range(len(x)), 2):
        arguments = (x[i], x[j], usable[i], usable[j], t, i == j)
        if len(x) > 1 and rows.values.requires_grad:
            # Recompute each tile in the backward pass instead of keeping all of them.
            part = checkpoint(_log_tile, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            part = _log_tile(*arguments)
        parts.append(part)
    pairs = rows.count * (rows.count - 1) / 2
    return torch.where(pairs > 0, torch.stack(parts).logsumexp(0) - pairs.clamp_min(1).log(), 0.0)


def paired_distances(first: Rows, second: Rows, alpha: float) -> tuple[Tensor, Tensor]:
    """The sum of ‖uᵢ−uᵢ′‖^α over the samples with two usable views, and their number."""
    paired = first.usable & second.usable
    squares = (first.values - second.values).square().sum(1)
    if alpha == 2:
        return (squares * paired).sum(), paired.sum()
    apart = paired & (squares > 0)
    return (torch.where(apart, safe_sqrt(squares), 1.0).pow(alpha) * apart).sum(), paired.sum()


def _log_tile(a: Tensor, b: Tensor, use_a: Tensor, use_b: Tensor, t: float, same: bool) -> Tensor:
    squares = a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T
    counted = use_a.unsqueeze(1) & use_b
    # A finite stand-in for −inf, whose gradient would be NaN in a tile without pairs.
    exponents = torch.where(counted.triu(1) if same else counted, -t * squares, -1e300)
    return exponents.logsumexp((0, 1))
