"""The calls that the papers' code makes, written from the formulas."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize


def uniformity(z: Tensor) -> float:
    return torch.exp(-2 * torch.pdist(normalize(z)) ** 2).mean().log().item()


def wasserstein(z: Tensor) -> float:
    """A general eigendecomposition in NumPy, and from it the matrix square root of Σ."""
    mean, covariance = _gaussian_fit(z)
    values, vectors = np.linalg.eig(covariance.cpu().numpy())
    root = (vectors.real * np.sqrt(np.abs(values))) @ vectors.real.T
    return math.sqrt(_squared_distance(mean, covariance, float(np.trace(root))))


def wasserstein_loss(z: Tensor) -> Tensor:
    """The differentiable form, generously: a symmetric solver, and no square-root matrix."""
    mean, covariance = _gaussian_fit(z)
    root_trace = torch.linalg.eigvalsh(covariance).clamp_min(1e-8).sqrt().sum()
    return _squared_distance(mean, covariance, root_trace).sqrt()


def vne_by_eigh(z: Tensor) -> Tensor:
    u = normalize(z)
    return _entropy(torch.linalg.eigh(u.T @ u / len(u)).eigenvalues)


def vne_by_svd(z: Tensor) -> Tensor:
    return _entropy(torch.linalg.svd(normalize(z), full_matrices=False).S ** 2 / len(z))


def rankme(z: Tensor) -> float:
    sigma = torch.linalg.svdvals(z)
    return _entropy(sigma / sigma.sum()).exp().item()


def in_float64(z: Tensor) -> dict[str, float]:
    """The reference for errors: SVDs and all the distances, in float64."""
    u = normalize(z.double())
    n, d = u.shape
    centred = torch.linalg.svdvals(u - u.mean(0)) / math.sqrt(n)
    square = u.mean(0).square().sum() + 1 + centred.square().sum() - 2 * centred.sum() / d**0.5
    kernel = sum((-2 * torch.cdist(part, u).square()).exp().sum().item() for part in u.split(1024))
    return {
        "uniformity": math.log((kernel - n) / (n * (n - 1))),
        "wasserstein": square.sqrt().item(),
        "vne": _entropy(torch.linalg.svdvals(u) ** 2 / n).item(),
        "rankme": rankme(z.double()),
    }


def _gaussian_fit(z: Tensor) -> tuple[Tensor, Tensor]:
    u = normalize(z)
    return u.mean(0), torch.cov(u.T, correction=0)


def _squared_distance(mean: Tensor, covariance: Tensor, root_trace: Tensor | float) -> Tensor:
    return mean @ mean + 1 + covariance.trace() - 2 * root_trace / math.sqrt(len(mean))


def _entropy(p: Tensor) -> Tensor:
    return torch.special.entr(p.clamp_min(1e-30)).sum()
