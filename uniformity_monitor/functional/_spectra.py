"""Eigenvalues of rows, and the metrics that are functions of eigenvalues."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._core import devices

EPS = torch.finfo(torch.float64).eps
NOISE = 4 * EPS
"""Eigenvalues below this share of the largest are the solver's rounding error."""
POINT_VARIANCE = (64 * EPS) ** 2
"""Variance this small, relative to the squared mean, is the rounding error of equal rows."""
ACTIVE_SHARE = 0.01
"""A direction is active if its singular value reaches this share of their root mean square."""

_GRAM_BLOCKS = 8
_LEAST_ON_THE_HOST, _LEAST_ON_A_DEVICE = 128, 512


class _Gram(torch.autograd.Function):
    """x·xᵀ with half the work of a plain product, both forward and backward."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return gram_of_blocks([x])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return (gradient + gradient.T).mm(x)


def gram_of_blocks(blocks: Iterable[Tensor]) -> Tensor:
    """Return x·xᵀ from blocks of the columns of x. Only the lower strips are multiplied out."""
    product = None
    for x in blocks:
        product = x.new_zeros(len(x), len(x)) if product is None else product
        for start, length in _strips(x):
            strip = product.narrow(0, start, length).narrow(1, 0, start + length)
            strip.addmm_(x.narrow(0, start, length), x.narrow(0, 0, start + length).T)
    assert product is not None
    for start, length in _strips(product):
        below = product.narrow(0, start, length).narrow(1, 0, start)
        product.narrow(0, 0, start).narrow(1, start, length).add_(below.T)
    return product


def _strips(x: Tensor) -> list[tuple[int, int]]:
    least, size = _LEAST_ON_THE_HOST if devices.is_host(x.device) else _LEAST_ON_A_DEVICE, len(x)
    height = max(least, size // _GRAM_BLOCKS)
    return [(start, min(height, size - start)) for start in range(0, size, height)]


def gram(x: Tensor) -> Tensor:
    """Return x·xᵀ, with gradients."""
    product: Tensor = _Gram.apply(x)  # type: ignore[no-untyped-call]
    return product


def smaller_gram(x: Tensor) -> Tensor:
    """Return the smaller of x·xᵀ and xᵀ·x, which share their non-zero eigenvalues."""
    return gram(x if x.shape[0] <= x.shape[1] else x.T)


def eigenvalues(symmetric: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """Return a positive semi-definite matrix's descending eigenvalues, with noise set to zero."""
    # The transpose is the same matrix, in the column order that LAPACK wants.
    return denoised(torch.linalg.eigvalsh(symmetric.T), floor)


def denoised(ascending: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """Return a solver's eigenvalues in descending order, with rounding errors set to zero."""
    values = ascending.flip(0)
    return torch.where(values > NOISE * values.detach().amax() + floor, values, 0.0)


def covariance_eigenvalues(covariance: Tensor, mean: Tensor) -> Tensor:
    """Return `eigenvalues`, but all zero for equal rows, whose rounded mean leaves a variance."""
    return eigenvalues(covariance, POINT_VARIANCE * mean.detach().square().sum())


def safe_sqrt(x: Tensor) -> Tensor:
    """Return √x, with a zero gradient at zero instead of an infinite one."""
    positive = x > 0
    return torch.where(positive, torch.where(positive, x, 1.0).sqrt(), 0.0)


def shares(weights: Tensor) -> Tensor:
    """Return the weights divided by their sum, or zeros if the sum is zero."""
    total = weights.sum()
    return weights / torch.where(total > 0, total, 1.0)


def entropy(p: Tensor) -> Tensor:
    """Return the Shannon entropy in nats, with 0·log 0 = 0 in both value and gradient."""
    return 0.0 - (p * torch.where(p > 0, p, 1.0).log()).sum()


def perplexity(weights: Tensor) -> Tensor:
    """Return exp H of the weights' shares, which is the effective number of weights."""
    return entropy(shares(weights)).exp()


def wasserstein(mean_square: Tensor, covariance_spectrum: Tensor, dim: int) -> Tensor:
    """Return W₂ from N(μ, Σ) to N(0, I/d), by a sum of squares that stays accurate near zero."""
    gaps = safe_sqrt(covariance_spectrum) - 1 / math.sqrt(dim)
    return safe_sqrt(mean_square + gaps.square().sum() + (dim - len(gaps)) / dim)


def isoscore(covariance_spectrum: Tensor, dim: int) -> Tensor:
    """Return (PR − 1)/(d − 1) for the participation ratio PR, or 0 if there is no variance."""
    concentration = shares(covariance_spectrum).square().sum()
    participation = 1 / torch.where(concentration > 0, concentration, 1.0)
    return (participation - 1) / max(dim - 1, 1)


def dims_95(covariance_spectrum: Tensor) -> Tensor:
    """Return how many eigenvalues make up 95% of the trace."""
    p = shares(covariance_spectrum)
    # The margin keeps rounding from deciding an exact tie, such as 19 of 20 equal values.
    return ((p.cumsum(0) - p < 0.95 - 1e-12) & (p > 0)).sum()


def active_dims(
    covariance_spectrum: Tensor, side: Tensor | int, mean_square: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return how many of the `side` = min(N, d) singular values reach `ACTIVE_SHARE` of their RMS.

    Rounding the rows to `dtype` adds variance in every direction. That must not count, and would
    if the rows were close to their mean.
    """
    variance = covariance_spectrum.sum()
    rounding = (torch.finfo(dtype).eps / 2) ** 2 * (mean_square + variance)
    least = torch.maximum(ACTIVE_SHARE**2 * variance, rounding) / side
    return ((covariance_spectrum >= least) & (variance > rounding)).sum()


def spectral_metrics(
    spectrum: Tensor,
    centred: Tensor,
    singular_values: Tensor,
    mean_square: Tensor,
    dim: int,
    dtype: torch.dtype = torch.float64,
) -> dict[str, float]:
    """Return the metrics that follow from eig ρ, eig Σ, σ(Z) and ‖μ‖² of rows of type `dtype`."""
    vne = entropy(shares(spectrum))
    values = {
        "wasserstein": wasserstein(mean_square, centred, dim),
        "vne": vne,
        "effective_rank": vne.exp(),
        "centred_effective_rank": perplexity(centred),
        "rankme": perplexity(singular_values),
        "spread": centred.sum(),
        "isoscore": isoscore(centred, dim),
        "dims_95": dims_95(centred),
        "active_dims": active_dims(centred, max(len(spectrum), 1), mean_square, dtype),
    }
    return {name: float(value) for name, value in values.items()}
