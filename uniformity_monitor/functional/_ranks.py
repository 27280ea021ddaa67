"""Further measures of how many directions the raw rows use."""

import math

import torch
from torch import Tensor

from uniformity_monitor.functional import _spectra
from uniformity_monitor.functional._core import mean_and_covariance_spectrum
from uniformity_monitor.functional._rows import (
    Views,
    as_result,
    pooled,
    prepare,
    require_matrix,
    require_view_list,
)

_LIDAR_RIDGE = 1e-4
_FIRST_FITTED_RANK, _LAST_FITTED_RANK = 11, 100


def stable_rank(z: Tensor) -> Tensor:
    """‖Z‖²_F / σ₁² of raw, uncentred `z`: between 1 and its rank, and 1 if all of it is zero.

    >>> stable_rank(torch.diag(torch.tensor([2.0, 1.0, 1.0]))).item()
    1.5
    """
    rows = prepare(require_matrix(z), normalize=False)
    largest = _spectra.shares(_spectra.eigenvalues(_spectra.smaller_gram(rows.values)))[0]
    return as_result(1 / torch.where(largest > 0, largest, 1.0), z, rows.finite)


def alpha_req(z: Tensor) -> Tensor:
    """α in λᵢ ∝ i^−α, for the covariance of raw `z` (Agrawal et al., 2022). Higher decays faster.

    A least-squares line through log λᵢ against log i, weighted by 1/i, over the non-zero
    eigenvalues of ranks 11 to 100. Infinite if fewer than two are left. Needs N ≥ 13 and d ≥ 12.
    """
    count, dim = require_matrix(z).shape
    if min(count - 1, dim) <= _FIRST_FITTED_RANK:
        raise ValueError(
            f"`z` must have N ≥ {_FIRST_FITTED_RANK + 2} and d ≥ {_FIRST_FITTED_RANK + 1}, since "
            f"alpha_req fits a line from eigenvalue {_FIRST_FITTED_RANK} on, got shape "
            f"{tuple(z.shape)}. Use stable_rank or effective_rank for a smaller matrix."
        )
    rows = prepare(z, normalize=False)
    spectrum = mean_and_covariance_spectrum(rows)[1]
    tail = spectrum[_FIRST_FITTED_RANK - 1 : min(_LAST_FITTED_RANK, count - 1)]
    ranks = torch.arange(len(tail), dtype=tail.dtype, device=tail.device) + _FIRST_FITTED_RANK
    # One surviving noise eigenvalue would tilt the whole line, so the cut is wider than usual.
    live = tail > len(spectrum) * _spectra.NOISE * spectrum[0].detach()
    weights = _spectra.shares(live / ranks)
    x = ranks.log() - weights @ ranks.log()
    y = torch.where(live, tail, 1.0).log()
    fits = live.sum() > 1
    slope = (weights * x) @ y / torch.where(fits, weights @ x.square(), 1.0)
    return as_result(torch.where(fits, -slope, torch.inf), z, rows.finite)


def lidar(views: Views) -> Tensor:
    """exp H of the normalised eigenvalues of Σw^−½ Σb Σw^−½ (Thilak et al., 2024).

    It counts the directions that tell samples apart, discounting those that augmentation moves.
    Σb is the covariance of each sample's mean view. Σw is the covariance of the raw views around
    that mean, divided by N·V, plus 1e-4·I.

    Args:
        views: A sequence of V ≥ 2 tensors of shape N×d, or one V×N×d tensor.

    >>> z = torch.cat([torch.eye(3), -torch.eye(3)])
    >>> round(lidar([z, z]).item(), 4)
    3.0
    """
    checked = require_view_list(views)
    z = pooled(checked)
    rows = prepare(z, normalize=False)
    x = _in_own_span(rows.centred()[1]).unflatten(0, (len(checked), -1))
    means = x.mean(0)
    within = (x - means).flatten(0, 1) / math.sqrt(len(z))
    ridge = math.sqrt(_LIDAR_RIDGE) * torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
    # RᵀR = Σw. Factoring Σw itself would lose the ridge to rounding when the rows are large.
    stacked = torch.cat([within, ridge])
    root = torch.linalg.qr(stacked, mode="reduced" if stacked.requires_grad else "r").R
    whitened = torch.linalg.solve_triangular(root, means, upper=True, left=False)
    spectrum = _spectra.eigenvalues(_spectra.smaller_gram(whitened))
    return as_result(_spectra.perplexity(spectrum), z, rows.finite)


def _in_own_span(x: Tensor) -> Tensor:
    """Return the rows in at most N coordinates, with the same inner products and gradients."""
    if x.shape[1] <= x.shape[0]:
        return x
    basis: Tensor = torch.linalg.qr(x.detach().T).Q
    return x @ basis
