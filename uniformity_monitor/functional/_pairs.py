"""Sums over pairs of rows, in tiles, so that no list of all pairs is ever held."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uniformity_monitor.functional._rows import Rows, prepare, where_float64_works
from uniformity_monitor.functional._spectra import safe_sqrt

MAX_PLAIN_T = 4.0
"""Up to this t, the kernel of unit rows needs no log-sum-exp and is accurate in float32."""

Span = tuple[int, int]
"""A start and a length."""

_STRIPS = 8
_CPU_TILE = 1024
_FLOAT32_ABOVE_ROWS = 512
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
    side = _tile_side(z)
    blocks, weights, usable, finite, centre = [], [], [], [], None
    # Few rows at a time, so that their float64 copy never leaves the cache.
    for block in z.split(max(side * side // 4 // z.shape[1], 16)):
        rows = prepare(block, normalize=True)
        centre = rows.values.sum(0) / rows.count if centre is None else centre
        centred = rows.values.sub_(centre)
        blocks.append(centred.to(dtype))
        weights.append((-t * torch.linalg.vector_norm(centred, dim=1).square()).exp() * rows.usable)
        usable.append(rows.usable)
        finite.append(rows.finite)
    x, w = torch.cat(blocks), torch.cat(weights)
    sums, tile_w = torch.zeros_like(w), w.to(dtype)
    scratch = x.new_empty(min(side, len(x)) ** 2)
    with torch.autocast(z.device.type, enabled=False):
        for i, j in _lower_tiles(len(x), side):
            tile = scratch.narrow(0, 0, i[1] * j[1]).view(i[1], j[1])
            tile.addmm_(x.narrow(0, *i), x.narrow(0, *j).T, beta=0, alpha=2 * t).exp_()
            if sum(i) == sum(j):
                tile.tril_(i[0] - j[0] - 1)
            sums.narrow(0, *i).add_(tile @ tile_w.narrow(0, *j))
            sums.narrow(0, *j).add_(tile_w.narrow(0, *i) @ tile)
    return KernelSums(sums * w, torch.cat(usable), torch.cat(finite))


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


def _lower_tiles(size: int, side: int) -> Iterator[tuple[Span, Span]]:
    """The rows and columns of tiles that cover the pairs below the diagonal.

    Those on the diagonal are thin strips, so that little is computed above it.
    """
    for start in range(0, size, side):
        stop = min(start + side, size)
        for column in range(0, start, side):
            yield (start, stop - start), (column, side)
        for row in range(start, stop, side // _STRIPS):
            end = min(row + side // _STRIPS, stop)
            yield (row, end - row), (start, end - start)


def _tile_side(x: Tensor) -> int:
    return _CPU_TILE if x.device.type == "cpu" else _ACCELERATOR_TILE


def _tile_dtype(x: Tensor) -> torch.dtype:
    """float32 only where it pays and is known to be IEEE: TF32 and bf16 products are too coarse."""
    if x.dtype == torch.float64 or x.device.type != "cpu" or len(x) <= _FLOAT32_ABOVE_ROWS:
        return torch.float64
    if hasattr(torch.backends.mkldnn, "matmul"):
        exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    else:
        exact = torch.get_float32_matmul_precision() == "highest"
    return torch.float32 if exact else torch.float64
