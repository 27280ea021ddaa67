"""Sums over pairs of rows, in tiles, so that no list of all pairs is ever held."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uniformity_monitor.functional._rows import Rows, prepare, where_float64_works
from uniformity_monitor.functional._spectra import safe_sqrt

MAX_PLAIN_T = 4.0
"""Up to this t, the kernel of unit rows needs no log-sum-exp and is accurate in float32."""

_CPU_TILE = 768
_ACCELERATOR_TILE = 4096


@dataclass(frozen=True)
class KernelSums:
    """For each unit row i, the sum over j ≠ i of exp(−t‖uᵢ−uⱼ‖²)."""

    sums: Tensor
    usable: Tensor
    finite: Tensor

    @property
    def uniformity(self) -> Tensor:
        """Without a pair it is 0, as for a single point."""
        count = self.usable.sum()
        return torch.where(count > 1, self.sums.sum() / (count * (count - 1)), 1.0).log()


def kernel_sums(z: Tensor, t: float) -> KernelSums:
    """The fast path, without gradients.

    With c = u − m for any point m, the kernel factors as wᵢ·exp(2t⟨cᵢ,cⱼ⟩)·wⱼ, w = exp(−t‖c‖²).
    So a tile is one matrix product and one exponential. Taking m among the rows keeps it
    accurate when they nearly coincide.
    """
    z = where_float64_works(z.detach())
    dtype = _tile_dtype(z)
    x, weights, usable, finite, centre = [], [], [], [], None
    # Block by block, so that the float64 rows never leave the cache.
    for block in z.split(_tile_side(z)):
        rows = prepare(block, normalize=True)
        centre = rows.values.sum(0) / rows.count if centre is None else centre
        centred = rows.values.sub_(centre)
        x.append(centred.to(dtype))
        weights.append((-t * torch.linalg.vector_norm(centred, dim=1).square()).exp() * rows.usable)
        usable.append(rows.usable)
        finite.append(rows.finite)
    w = [weight.to(dtype) for weight in weights]
    sums = [torch.zeros_like(weight) for weight in weights]
    scratch = x[0].new_empty(len(x[0]) ** 2)
    with torch.autocast(z.device.type, enabled=False):
        for i, j in combinations_with_replacement(range(len(x)), 2):
            tile = scratch.narrow(0, 0, len(x[i]) * len(x[j])).view(len(x[i]), len(x[j]))
            tile.addmm_(x[i], x[j].T, beta=0, alpha=2 * t).exp_()
            if i == j:
                tile.diagonal().zero_()
            else:
                sums[j].add_(w[i] @ tile)
            sums[i].add_(tile @ w[j])
    return KernelSums(torch.cat(sums) * torch.cat(weights), torch.cat(usable), torch.cat(finite))


def log_mean_kernel(rows: Rows, t: float) -> Tensor:
    """Uniformity by log-sum-exp in float64: differentiable, and safe for any t and any scale."""
    side = _tile_side(rows.values)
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


def _tile_side(x: Tensor) -> int:
    return _CPU_TILE if x.device.type == "cpu" else _ACCELERATOR_TILE


def _tile_dtype(x: Tensor) -> torch.dtype:
    """float32 only where it pays and is known to be IEEE: TF32 and bf16 products are too coarse."""
    if x.dtype == torch.float64 or x.device.type != "cpu" or len(x) <= _CPU_TILE:
        return torch.float64
    if hasattr(torch.backends.mkldnn, "matmul"):
        exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    else:
        exact = torch.get_float32_matmul_precision() == "highest"
    return torch.float32 if exact else torch.float64
