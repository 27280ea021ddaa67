"""Sums over all pairs of rows, computed in tiles so that no N×N matrix is held."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uniformity_monitor._core import devices
from uniformity_monitor.functional._rows import Rows
from uniformity_monitor.functional._spectra import safe_sqrt
from uniformity_monitor.functional._stack import Stack

GROUPS = 32
"""The sides of every tile are multiples of this."""

_STRIPS = 8
_CPU_TILE = 1024
_ACCELERATOR_TILE = 4096
_FLOAT32_ABOVE_ROWS = 512

MAX_PLAIN_T = 4.0
"""Up to this t, the kernel of unit rows needs no log-sum-exp and is accurate in float32."""


@dataclass(frozen=True)
class CentredRows:
    """Rows c = u − m, for which uᵢ·uⱼ − 1 = cᵢ·cⱼ + bᵢ + bⱼ with b = −‖c‖²/2.

    With the centre m among the rows, float32 stays accurate however nearly they coincide.
    """

    values: Tensor
    bias: Tensor
    """b, or −inf for a row that is unusable or only fills the last tile."""

    @staticmethod
    def of(stack: Stack, centre: Tensor, dtype: torch.dtype) -> CentredRows:
        size, start = -(-len(stack) // GROUPS) * GROUPS, 0
        values, lengths = stack.lengths.new_empty(size, stack.dim, dtype=dtype), []
        for part in stack.parts():
            centred = part.unit().sub_(centre)
            lengths.append(torch.linalg.vector_norm(centred, dim=1))
            torch.ops.aten.copy_(values.narrow(0, start, len(part)), centred)
            start += len(part)
        values.narrow(0, start, size - start).zero_()
        squares = torch.cat(lengths).square().masked_fill_(stack.usable.logical_not(), torch.inf)
        squares = torch.nn.functional.pad(squares, (0, size - start), value=torch.inf)
        return CentredRows(values, squares.to(dtype) / -2)

    @staticmethod
    def around_their_mean(stack: Stack) -> CentredRows:
        return CentredRows.of(stack, centre_of(stack), product_dtype(stack))

    @property
    def half_squares(self) -> Tensor:
        """‖c‖²/2, to which the rounding error of a product is proportional."""
        return self.bias.nan_to_num(0, 0, 0).neg()


@dataclass(frozen=True)
class Tile:
    """A multiple of uᵢ·uⱼ − 1 from row `top` and column `left` on, and −inf where i = j."""

    top: int
    left: int
    values: Tensor

    @property
    def below(self) -> Tensor:
        """The part below the diagonal block, which also counts for its mirror image."""
        return self.values.narrow(1, 0, min(self.top - self.left, self.values.shape[1]))


def lower_tiles(points: CentredRows, scale: float = 1.0) -> Iterator[Tile]:
    """Yield tiles that cover every pair of rows. Each is overwritten by the next."""
    x, bias, side = points.values, points.bias * scale, tile_side(points.values)
    scratch = x.new_empty(min(side, len(x)) ** 2)
    for top, height, left, width in _places(len(x), side):
        tile = scratch.narrow(0, 0, height * width).view(height, width)
        torch.add(bias.narrow(0, top, height).unsqueeze(1), bias.narrow(0, left, width), out=tile)
        # Autocast does not cast an in-place product.
        tile.addmm_(x.narrow(0, top, height), x.narrow(0, left, width).T, alpha=scale)
        if top < left + width:
            tile.diagonal(top - left).fill_(-torch.inf)
        yield Tile(top, left, tile)


def centre_of(stack: Stack) -> Tensor:
    return next(stack.parts(least=16)).mean()


def tile_side(x: Tensor) -> int:
    return _CPU_TILE if devices.is_host(x.device) else _ACCELERATOR_TILE


def product_dtype(stack: Stack) -> torch.dtype:
    """Return float32 where it is faster and known to be IEEE. TF32 and bf16 are too coarse."""
    z = stack.batches[0]
    small = max(len(stack), stack.dim) <= _FLOAT32_ABOVE_ROWS
    if z.dtype == torch.float64 or not devices.is_host(z.device) or small:
        return torch.float64
    if hasattr(torch.backends.mkldnn, "matmul"):
        exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    else:
        exact = torch.get_float32_matmul_precision() == "highest"
    return torch.float32 if exact else torch.float64


def _places(size: int, side: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each tile's top, height, left and width. Thin ones on the diagonal waste little."""
    for start in range(0, size, side):
        stop = min(start + side, size)
        for left in range(0, start, side):
            yield start, stop - start, left, side
        for top in range(start, stop, side // _STRIPS):
            end = min(top + side // _STRIPS, stop)
            yield top, end - top, start, end - start


def kernel_sums(stack: Stack, t: float, tiles: Iterable[Tile] | None = None) -> Tensor:
    """Return the sum over j ≠ i of exp(−t‖uᵢ−uⱼ‖²) for each unit row i, without gradients.

    Pass `tiles`, scaled by `exponent_scale`, to share the products with another computation.
    """
    sums = stack.lengths.new_zeros(len(stack) + tile_side(stack.lengths))
    for tile in tiles or lower_tiles(CentredRows.around_their_mean(stack), exponent_scale(t)):
        sums.narrow(0, tile.top, len(tile.values)).add_(tile.values.exp2_().sum(1))
        sums.narrow(0, tile.left, tile.below.shape[1]).add_(tile.below.sum(0))
    return sums.narrow(0, 0, len(stack))


def exponent_scale(t: float) -> float:
    """Return the factor from uᵢ·uⱼ − 1 to a base-2 exponent. MKL's exp is slow on AMD CPUs."""
    return 2 * t / math.log(2)


def log_mean(sums: Tensor, count: Tensor) -> Tensor:
    """Return uniformity from `kernel_sums`. Without a pair it is 0, as for a single point."""
    return torch.where(count > 1, sums.sum() / (count * (count - 1)), 1.0).log()


def log_mean_kernel(rows: Rows, t: float) -> Tensor:
    """Return uniformity by log-sum-exp in float64: differentiable, and safe at any t or scale."""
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
    """Return the sum of ‖uᵢ−uᵢ′‖^α over the samples with two usable views, and their number."""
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
