"""Sums over pairs of rows, in tiles, so that no list of all pairs is ever held."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uniformity_monitor.functional._rows import Rows
from uniformity_monitor.functional._spectra import safe_sqrt

MAX_PLAIN_T = 4.0
"""Up to this t, the kernel of unit rows needs no log-sum-exp and is accurate in float32."""

_CPU_TILE = 768
_ACCELERATOR_TILE = 4096


def kernel_row_sums(centred: Tensor, usable: Tensor, t: float, source: torch.dtype) -> Tensor:
    """For each row i, the sum over j ≠ i of exp(−t‖uᵢ−uⱼ‖²), given centred unit rows.

    The kernel factors as wᵢ·exp(2t⟨cᵢ,cⱼ⟩)·wⱼ with w = exp(−t‖c‖²), so a tile is one matrix
    product and one exponential. Centring keeps it accurate when the rows nearly coincide.
    """
    dtype = _tile_dtype(centred, source)
    weights = (-t * torch.linalg.vector_norm(centred, dim=1).square()).exp() * usable
    x, w = centred.to(dtype), weights.to(dtype)
    sums = torch.zeros_like(weights)
    side = min(_tile_side(x), len(x))
    scratch = x.new_empty(side * side)
    with torch.autocast(x.device.type, enabled=False):
        for i, j in _upper_tiles(x):
            a, b = x[i], x[j]
            tile = scratch[: len(a) * len(b)].view(len(a), len(b))
            tile.addmm_(a, b.T, beta=0, alpha=2 * t).exp_()
            if i == j:
                tile.diagonal().zero_()
            else:
                sums[j].add_(w[i] @ tile)
            sums[i].add_(tile @ w[j])
    return sums * weights


def log_mean_of_row_sums(sums: Tensor, usable: Tensor) -> Tensor:
    """Uniformity from `kernel_row_sums`. Without a pair it is 0, as for a single point."""
    count = usable.sum()
    return torch.where(count > 1, sums.sum() / (count * (count - 1)), 1.0).log()


def log_mean_kernel(rows: Rows, t: float) -> Tensor:
    """Uniformity by log-sum-exp in float64: differentiable, and safe for any t and any scale."""
    _, x = rows.centred()
    tiles = list(_upper_tiles(x))
    parts = []
    for i, j in tiles:
        arguments = (x[i], x[j], rows.usable[i], rows.usable[j], t, i == j)
        if len(tiles) > 1 and x.requires_grad:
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
    squares = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
    counted = use_a[:, None] & use_b
    # A finite stand-in for −inf, whose gradient would be NaN in a tile without pairs.
    exponents = torch.where(counted.triu(1) if same else counted, -t * squares, -1e300)
    return exponents.logsumexp((0, 1))


def _tile_side(x: Tensor) -> int:
    return _CPU_TILE if x.device.type == "cpu" else _ACCELERATOR_TILE


def _upper_tiles(x: Tensor) -> Iterator[tuple[slice, slice]]:
    side = _tile_side(x)
    for i in range(0, len(x), side):
        for j in range(i, len(x), side):
            yield slice(i, i + side), slice(j, j + side)


def _tile_dtype(x: Tensor, source: torch.dtype) -> torch.dtype:
    """float32 only where it pays and is known to be IEEE: TF32 and bf16 products are too coarse."""
    if source == torch.float64 or x.device.type != "cpu" or len(x) <= _CPU_TILE:
        return torch.float64
    if hasattr(torch.backends.mkldnn, "matmul"):
        exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    else:
        exact = torch.get_float32_matmul_precision() == "highest"
    return torch.float32 if exact else torch.float64
