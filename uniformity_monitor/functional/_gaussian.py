"""Log-determinant measures of the rows' Gaussian fit. Each is infinite for a singular Σ."""

from collections.abc import Callable

import torch
from torch import Tensor

from uniformity_monitor.functional import _spectra
from uniformity_monitor.functional._rows import as_result, prepare, require_matrix


def gaussian_kl(z: Tensor, *, normalize: bool = True) -> Tensor:
    """The Kullback-Leibler divergence from N(μ, Σ) to N(0, I/d) (Fang et al., 2024, Lemma 2).

    Lower is more uniform. Infinite if Σ is singular, as it is whenever N ≤ d.

    >>> round(gaussian_kl(torch.cat([torch.eye(4), -torch.eye(4)])).item(), 5)
    0.0
    >>> gaussian_kl(torch.eye(4)).item()
    inf
    """
    return _of_gaussian_fit(_kl, z, normalize)


def bhattacharyya(z: Tensor, *, normalize: bool = True) -> Tensor:
    """The Bhattacharyya distance between N(μ, Σ) and N(0, I/d) (Fang et al., 2024, Lemma 3).

    Lower is more uniform. Infinite if Σ is singular, as it is whenever N ≤ d.
    """
    return _of_gaussian_fit(_bhattacharyya, z, normalize)


def total_correlation(z: Tensor, *, normalize: bool = True) -> Tensor:
    """−½ log det of the correlation matrix of Σ, in nats (Kim et al., 2023, Theorem 2).

    0 for uncorrelated coordinates, which for Gaussian rows are independent. Infinite if Σ is
    singular: N ≤ d, a constant coordinate, or one that is a linear function of the others.
    """
    return _of_gaussian_fit(_total_correlation, z, normalize)


def _of_gaussian_fit(
    measure: Callable[[Tensor, Tensor], Tensor], z: Tensor, normalize: bool
) -> Tensor:
    """Return `measure(μ, Σ)`, or infinity with a zero gradient if Σ is singular."""
    rows = prepare(require_matrix(z), normalize=normalize)
    count, dim = z.shape
    if count <= dim:
        return as_result(rows.values.new_tensor(torch.inf), z, rows.finite)
    mean, centred = rows.centred()
    covariance = _spectra.gram(centred.T) / rows.count
    regular = _is_regular(mean.detach(), covariance.detach())
    # A stand-in keeps NaN out of the gradient of the branch that is not taken.
    covariance = torch.where(regular, covariance, _identity_like(covariance))
    return as_result(torch.where(regular, measure(mean, covariance), torch.inf), z, rows.finite)


def _is_regular(mean: Tensor, covariance: Tensor) -> Tensor:
    """Return whether Σ is regular, by its correlations, so that a small coordinate still counts."""
    varies = (covariance.diagonal() > _spectra.POINT_VARIANCE * mean.square()).all()
    correlation = _correlation(torch.where(varies, covariance, _identity_like(covariance)))
    spectrum: Tensor = torch.linalg.eigvalsh(correlation)
    return varies & (spectrum[0] > len(spectrum) * _spectra.NOISE * spectrum[-1])


def _kl(mean: Tensor, covariance: Tensor) -> Tensor:
    dim = len(mean)
    return (dim * (mean.square().sum() + covariance.trace() - 1) - _log_det(dim * covariance)) / 2


def _bhattacharyya(mean: Tensor, covariance: Tensor) -> Tensor:
    # In units of the target's variance 1/d, where the target's log det is 0.
    dim = len(mean)
    midway = (dim * covariance + _identity_like(covariance)) / 2
    shift: Tensor = dim * mean @ torch.linalg.solve_ex(midway, mean).result
    return shift / 8 + _log_det(midway) / 2 - _log_det(dim * covariance) / 4


def _total_correlation(mean: Tensor, covariance: Tensor) -> Tensor:
    return 0.0 - _log_det(_correlation(covariance)) / 2


def _correlation(covariance: Tensor) -> Tensor:
    scale = covariance.diagonal().rsqrt()
    return covariance * scale * scale[:, None]


def _log_det(positive_definite: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.cholesky_ex(positive_definite).L
    return 2 * factor.diagonal().log().sum()


def _identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
