"""The metrics from their definitions, in NumPy float64, sharing no code with the package."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import entropy


def unit(z):
    z = np.asarray(z.detach().cpu().double())
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def naive_metrics(z, pair=None):
    u = unit(z)
    n, d = u.shape
    mean = u.mean(0)
    rho = np.linalg.svd(u, compute_uv=False) ** 2 / n
    sigma = np.linalg.svd(u - mean, compute_uv=False) ** 2 / n
    raw = np.linalg.svd(np.asarray(z.detach().cpu().double()), compute_uv=False)
    metrics = {
        "uniformity": np.log(np.exp(-2 * pdist(u, "sqeuclidean")).mean()),
        "wasserstein": np.sqrt(mean @ mean + 1 + sigma.sum() - 2 * np.sqrt(sigma).sum() / d**0.5),
        "vne": entropy(rho),
        "effective_rank": np.exp(entropy(rho)),
        "centred_effective_rank": np.exp(entropy(sigma)),
        "rankme": np.exp(entropy(raw)),
        "spread": sigma.sum(),
        "isoscore": (sigma.sum() ** 2 / (sigma**2).sum() - 1) / (d - 1),
        "active_dims": (np.sqrt(sigma) >= 0.01 * np.sqrt(sigma.mean())).sum(),
        "dims_95": np.searchsorted(sigma.cumsum(), 0.95 * sigma.sum()) + 1,
    }
    if pair is not None:
        metrics["alignment"] = ((unit(pair[0]) - unit(pair[1])) ** 2).sum(1).mean()
    return metrics


def naive_retrieval(scores, answers=None):
    """The mean reciprocal rank of each row's answer, which by default lies on the diagonal."""
    scores = np.asarray(scores)
    own = scores[np.arange(len(scores)), np.arange(len(scores)) if answers is None else answers]
    return (1 / (scores >= own[:, None]).sum(1)).mean()


def assert_matches(metrics, z, pair=None, *, prefix="", tolerance=1e-5, relative=0.0):
    expected = naive_metrics(z, pair)
    actual = {name: float(metrics[prefix + name]) for name in expected}
    assert actual == pytest.approx(expected, abs=tolerance, rel=relative), (actual, expected)
    assert (prefix + "alignment" in metrics) == (pair is not None)


def assert_matches_one_view(metrics, z, **options):
    """For a report whose second view is random."""
    assert_matches({k: v for k, v in metrics.items() if k != "alignment"}, z, **options)
