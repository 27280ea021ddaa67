"""What isotropic data would score at a given N and d, since small samples look collapsed."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_GRID = 4096


def isotropic_spectrum(n_samples: int, dim: int) -> NDArray[np.float64]:
    """Return the descending eigenvalues of ρ for uniform rows, by the Marchenko–Pastur law."""
    short, long = sorted((max(n_samples, 1), dim))
    ratio = short / long
    # With λ = 1 + y + 2√y·cos θ, the density is proportional to sin²θ/λ, which has no pole.
    edges = np.linspace(0, math.pi, _GRID + 1)
    angles = (edges[1:] + edges[:-1]) / 2
    density = np.sin(angles) ** 2 / (1 + ratio + 2 * math.sqrt(ratio) * np.cos(angles))
    cumulative = np.concatenate([[0], np.cumsum(density)]) / density.sum()
    quantiles = np.interp((np.arange(short) + 0.5) / short, cumulative, edges)
    values = 1 + ratio + 2 * math.sqrt(ratio) * np.cos(quantiles)
    return np.asarray(values / values.sum(), dtype=np.float64)


@lru_cache(maxsize=32)
def isotropic_metrics(n_samples: int, dim: int) -> dict[str, float]:
    """Return the expected metrics of `n_samples` independent Gaussian rows of width `dim`."""
    # Pictures need only the spectrum, and so no torch.
    import torch

    from uniformity_monitor.functional._spectra import spectral_metrics

    n = max(n_samples, 1)
    spectrum = torch.from_numpy(isotropic_spectrum(n, dim))
    centred = torch.from_numpy(isotropic_spectrum(n - 1, dim)) * (1 - 1 / n)
    mean_square = spectrum.new_tensor(1 / n)
    metrics = spectral_metrics(spectrum, centred, spectrum.sqrt(), mean_square, dim)
    return {"uniformity": _sphere_uniformity(dim), **metrics}


def _sphere_uniformity(dim: int, t: float = 2.0) -> float:
    """Return −2t + log ₀F₁(; d/2; t²), the sphere's uniformity (Wang and Isola, 2020)."""
    term = total = 1.0
    for k in range(40):
        term *= t * t / ((dim / 2 + k) * (k + 1))
        total += term
    return -2 * t + math.log(total)
