"""The metrics that every report holds."""

import math

import torch
from torch import Tensor

from uniformity_monitor.functional import _pairs, _spectra
from uniformity_monitor.functional._rows import (
    Rows,
    as_result,
    measured_dtype,
    prepare,
    require_matrix,
    require_views,
)
from uniformity_monitor.functional._stack import Stack


def uniformity(z: Tensor, t: float = 2.0, *, normalize: bool = True) -> Tensor:
    """log of the mean over i<j of exp(−t‖uᵢ−uⱼ‖²) (Wang and Isola, 2020). Lower is more uniform.

    >>> round(uniformity(torch.eye(3)).item(), 5)
    -4.0
    """
    _require_positive(t, "t")
    differentiated = require_matrix(z).requires_grad and torch.is_grad_enabled()
    if differentiated or not normalize or t > _pairs.MAX_PLAIN_T:
        rows = prepare(z, normalize=normalize)
        return as_result(_pairs.log_mean_kernel(rows, t), z, rows.finite)
    stack = Stack.of(z)
    return as_result(_pairs.log_mean(_pairs.kernel_sums(stack, t), stack.count), z, stack.finite)


def alignment(z: Tensor, z2: Tensor, alpha: float = 2.0, *, normalize: bool = True) -> Tensor:
    """The mean of ‖uᵢ−uᵢ′‖^α over two views of each sample (Wang and Isola, 2020).

    >>> alignment(torch.eye(2), -torch.eye(2)).item()
    4.0
    """
    _require_positive(alpha, "alpha")
    require_views(z, z2)
    first, second = prepare(z, normalize=normalize), prepare(z2, normalize=normalize)
    total, count = _pairs.paired_distances(first, second, alpha)
    finite = first.finite & second.finite
    return as_result(as_result(total / count.clamp_min(1), z, finite), z2, finite)


def wasserstein_uniformity(z: Tensor, *, normalize: bool = True) -> Tensor:
    """W₂ between the rows' Gaussian fit and N(0, I/d) (Fang et al., 2024). Lower is more uniform.

    >>> round(wasserstein_uniformity(torch.ones(4, 8)).item() ** 2, 5)
    2.0
    """
    rows = prepare(require_matrix(z), normalize=normalize)
    mean, spectrum = mean_and_covariance_spectrum(rows)
    # Rows that are all zero count as a single point, which lies on the sphere.
    mean_square = torch.where(rows.usable.any(), mean.square().sum(), 1.0)
    return as_result(_spectra.wasserstein(mean_square, spectrum, z.shape[1]), z, rows.finite)


def von_neumann_entropy(z: Tensor, *, normalize: bool = True) -> Tensor:
    """The entropy, in nats, of the eigenvalues of ρ = UᵀU/N (Kim et al., 2023).

    With `normalize=False` the rows keep their lengths, and ρ is scaled to unit trace.

    >>> round(von_neumann_entropy(torch.eye(4)).exp().item(), 4)
    4.0
    """
    rows = prepare(require_matrix(z), normalize=normalize)
    return as_result(_entropy(rows), z, rows.finite)


def effective_rank(z: Tensor, *, normalize: bool = True) -> Tensor:
    """exp of the von Neumann entropy: how many directions the rows use."""
    rows = prepare(require_matrix(z), normalize=normalize)
    return as_result(_entropy(rows).exp(), z, rows.finite)


def rankme(z: Tensor) -> Tensor:
    """exp H(σ/Σσ) over the singular values of raw, uncentred `z` (Garrido et al., 2023)."""
    rows = prepare(require_matrix(z), normalize=False)
    singular_values = torch.linalg.svdvals(rows.values if len(z) >= z.shape[1] else rows.values.T)
    return as_result(_spectra.perplexity(singular_values), z, rows.finite)


def spread(z: Tensor, *, normalize: bool = True) -> Tensor:
    """tr Σ: 0 at a single point, and 1 for unit rows whose mean is zero."""
    rows = prepare(require_matrix(z), normalize=normalize)
    return as_result(rows.centred()[1].square().sum() / rows.count, z, rows.finite)


def isoscore(z: Tensor, *, normalize: bool = True) -> Tensor:
    """(PR − 1)/(d − 1), where PR is the participation ratio of eig Σ: 1 when Σ is isotropic."""
    rows = prepare(require_matrix(z), normalize=normalize)
    _, spectrum = mean_and_covariance_spectrum(rows)
    return as_result(_spectra.isoscore(spectrum, z.shape[1]), z, rows.finite)


def dims_95(z: Tensor, *, normalize: bool = True) -> Tensor:
    """How many eigenvalues of Σ make up 95% of its trace. A count, so its gradient is zero."""
    rows = prepare(require_matrix(z), normalize=normalize)
    return as_result(_spectra.dims_95(mean_and_covariance_spectrum(rows)[1]), z, rows.finite)


def active_dims(z: Tensor, *, normalize: bool = True) -> Tensor:
    """How many singular values of the centred rows reach 1% of their root mean square.

    Directions that hold only the rounding error of `z`'s dtype do not count. N rows have at most
    N − 1 directions. A count, so its gradient is zero.

    >>> active_dims(torch.eye(4)).item()
    3.0
    """
    rows = prepare(require_matrix(z), normalize=normalize)
    mean, spectrum = mean_and_covariance_spectrum(rows)
    side, dtype = rows.count.clamp_max(z.shape[1]), measured_dtype(z)
    return as_result(
        _spectra.active_dims(spectrum, side, mean.square().sum(), dtype), z, rows.finite
    )


def mean_and_covariance_spectrum(rows: Rows) -> tuple[Tensor, Tensor]:
    """Return μ and the min(N, d) largest eigenvalues of Σ."""
    mean, centred = rows.centred()
    return mean, _spectra.covariance_eigenvalues(_spectra.smaller_gram(centred) / rows.count, mean)


def _entropy(rows: Rows) -> Tensor:
    spectrum = _spectra.eigenvalues(_spectra.smaller_gram(rows.values))
    return _spectra.entropy(_spectra.shares(spectrum))


def _require_positive(value: float, name: str) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be a positive number, got {value!r}.")
