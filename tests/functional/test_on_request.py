"""The metrics that are computed on request, against closed forms and naive references."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.distributions import MultivariateNormal, kl_divergence

from uniformity_monitor import functional as F

GAUSSIAN = [F.gaussian_kl, F.bhattacharyya, F.total_correlation]


def lidar_of_halves(z):
    return F.lidar(z.chunk(2))


ALL = [*GAUSSIAN, F.alpha_req, F.stable_rank, lidar_of_halves]


def randn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def skewed(n, d):
    return randn(n, d) @ (torch.eye(d) + 0.2 * randn(d, d, seed=1)) + 0.5


def fit(z, normalize):
    u = z / z.norm(dim=1, keepdim=True) if normalize else z
    return u.mean(0), u.T.cov(correction=0)


def with_covariance_spectrum(spectrum, n, d):
    noise = randn(n, len(spectrum))
    left = torch.linalg.qr(noise - noise.mean(0)).Q
    right = torch.linalg.qr(randn(d, len(spectrum), seed=1)).Q
    return left * (n * spectrum).sqrt() @ right.T + 0.1


def naive_lidar(views):
    x = views.numpy()
    between = np.cov(x.mean(0).T, bias=True)
    within = np.mean([np.cov(x[:, i].T, bias=True) for i in range(x.shape[1])], axis=0)
    values = scipy.linalg.eigvalsh(between, within + 1e-4 * np.eye(x.shape[2]))
    p = values[values > 0] / values.sum()
    return math.exp(-(p * np.log(p)).sum())


@pytest.mark.parametrize("normalize", [True, False])
def test_kl_matches_torch_distributions(normalize):
    z = skewed(200, 6)
    target = MultivariateNormal(torch.zeros(6).double(), torch.eye(6).double() / 6)
    expected = kl_divergence(MultivariateNormal(*fit(z, normalize)), target)
    torch.testing.assert_close(F.gaussian_kl(z, normalize=normalize), expected)


@pytest.mark.parametrize("normalize", [True, False])
def test_bhattacharyya_matches_the_integral_that_defines_it(normalize):
    z = skewed(200, 2)
    axis = torch.linspace(-10, 10, 401, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    target = MultivariateNormal(torch.zeros(2).double(), torch.eye(2).double() / 2)
    log_root = (MultivariateNormal(*fit(z, normalize)).log_prob(grid) + target.log_prob(grid)) / 2
    expected = -(log_root.exp().sum() * 0.05**2).log()
    torch.testing.assert_close(F.bhattacharyya(z, normalize=normalize), expected)


@pytest.mark.parametrize("normalize", [True, False])
def test_total_correlation_is_the_divergence_from_the_product_of_marginals(normalize):
    z = skewed(200, 6)
    mean, covariance = fit(z, normalize)
    marginals = MultivariateNormal(mean, covariance.diag().diag())
    expected = kl_divergence(MultivariateNormal(mean, covariance), marginals)
    torch.testing.assert_close(F.total_correlation(z, normalize=normalize), expected)


def test_a_small_coordinate_is_not_a_dead_one():
    z = skewed(200, 4)
    small = z * torch.tensor([1, 1, 1, 1e-12], dtype=torch.float64)
    expected = F.total_correlation(z, normalize=False)
    torch.testing.assert_close(F.total_correlation(small, normalize=False), expected)


SINGULAR = {
    "as many rows as columns": randn(16, 16),
    "dead column": torch.cat([randn(64, 15), torch.zeros(64, 1)], 1),
    "cloned column": randn(64, 15)[:, [0, *range(15)]],
    "rotated subspace": randn(64, 15) @ randn(15, 16, seed=1),
    "rank 4 in float32": (randn(64, 4) @ randn(4, 16, seed=1)).float(),
    "single point": randn(1, 16).repeat(64, 1),
    "all zero": torch.zeros(64, 16),
}


@pytest.mark.parametrize("metric", GAUSSIAN)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("case", SINGULAR)
def test_a_singular_covariance_is_infinitely_far(metric, normalize, case):
    assert metric(SINGULAR[case], normalize=normalize) == math.inf


@pytest.mark.parametrize("metric", ALL)
@pytest.mark.parametrize("case", SINGULAR)
def test_degenerate_rows_give_no_nan_and_finite_gradients(metric, case):
    z = SINGULAR[case].clone().requires_grad_()
    value = metric(z)
    value.backward()
    assert not value.isnan()
    assert z.grad.isfinite().all()


@pytest.mark.parametrize("metric", GAUSSIAN)
def test_sphere_metrics_ignore_scale_and_zero_rows(metric):
    z = skewed(50, 5)
    torch.testing.assert_close(metric(torch.cat([100 * z, torch.zeros(3, 5)])), metric(z))


@pytest.mark.parametrize(("n", "d", "rank"), [(300, 128, 128), (60, 300, 59), (300, 128, 30)])
@pytest.mark.parametrize("alpha", [0.0, 1.0, 2.5])
def test_alpha_req_recovers_a_power_law(n, d, rank, alpha):
    z = with_covariance_spectrum(torch.arange(1.0, rank + 1).double() ** -alpha, n, d)
    assert F.alpha_req(z).item() == pytest.approx(alpha, abs=1e-8)


def test_alpha_req_fits_ranks_11_to_100_weighted_by_their_inverse():
    spectrum = torch.exp(-torch.arange(128.0).double() / 20)
    ranks = np.arange(11, 101)
    slope, _ = np.polyfit(np.log(ranks), spectrum[10:100].log().numpy(), 1, w=ranks**-0.5)
    assert F.alpha_req(with_covariance_spectrum(spectrum, 300, 128)).item() == pytest.approx(-slope)


def test_alpha_req_without_a_tail():
    assert F.alpha_req(randn(64, 4) @ randn(4, 32)) == math.inf
    with pytest.raises(ValueError, match=r"d ≥ 12.*\(64, 8\)"):
        F.alpha_req(randn(64, 8))


@pytest.mark.parametrize("shape", [(40, 8), (8, 40)])
def test_stable_rank_matches_the_norms(shape):
    z = skewed(*shape)
    expected = (torch.linalg.matrix_norm(z) / torch.linalg.matrix_norm(z, 2)) ** 2
    torch.testing.assert_close(F.stable_rank(z), expected)


@pytest.mark.parametrize(("v", "n", "d"), [(2, 60, 8), (5, 10, 20), (3, 6, 40)])
@pytest.mark.parametrize("noise", [0.01, 0.5])
def test_lidar_matches_the_generalised_eigenproblem(v, n, d, noise):
    views = skewed(n, d) + noise * randn(v, n, d, seed=2)
    assert F.lidar(views).item() == pytest.approx(naive_lidar(views), rel=1e-7)
    assert F.lidar(list(views)) == F.lidar(views)


def test_lidar_survives_rows_that_dwarf_its_ridge():
    views = randn(60, 4) + 0.3 * randn(3, 60, 4, seed=1)
    embedded = 1e8 * views @ torch.linalg.qr(randn(16, 4)).Q.T
    assert F.lidar(embedded).item() == pytest.approx(naive_lidar(1e8 * views), rel=1e-5)


@pytest.mark.parametrize("metric", ALL)
def test_wide_rows_need_no_d_by_d_matrix(metric):
    z = randn(16, 32)
    wide = torch.nn.functional.pad(z, (0, 65_536 - 32))
    torch.testing.assert_close(metric(wide), metric(z))


@pytest.mark.parametrize("metric", ALL)
@pytest.mark.parametrize("shape", [(30, 13), (14, 18)])
def test_gradcheck(metric, shape):
    if metric in GAUSSIAN and shape[0] <= shape[1]:
        shape = (6, 3)  # They are infinite for N ≤ d.
    assert torch.autograd.gradcheck(metric, skewed(*shape).requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("metric", ALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_low_precision_and_autocast_give_the_float64_value(metric, dtype):
    z = skewed(64, 16).to(dtype)
    with torch.autocast("cpu"):
        value = metric(z)
    torch.testing.assert_close(value, metric(z.double()).float())


@pytest.mark.parametrize("metric", ALL)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(64, 16), (16, 64)])
def test_a_non_finite_entry_gives_nan(metric, bad, shape):
    z = randn(*shape)
    z[-1, 2] = bad
    assert metric(z).isnan()


@pytest.mark.parametrize("metric", [*GAUSSIAN, F.alpha_req, F.stable_rank])
def test_bad_matrices_are_named(metric):
    with pytest.raises(ValueError, match=r"`z`.*\(1, 16\)"):
        metric(randn(1, 16))
    with pytest.raises(TypeError, match=r"`z`.*int64"):
        metric(torch.ones(20, 16, dtype=torch.int64))


@pytest.mark.parametrize(
    ("views", "error", "message"),
    [
        (randn(8, 4), ValueError, r"`views`.*shape \(8, 4\)"),
        ([randn(8, 4)], ValueError, "`views`.*length 1"),
        ([randn(8, 4), randn(7, 4)], ValueError, r"`views`.*\(8, 4\), \(7, 4\)"),
        ([randn(8, 4), randn(8, 4).long()], TypeError, r"`views\[1\]`.*int64"),
        (None, TypeError, "`views`.*NoneType"),
    ],
)
def test_bad_views_are_named(views, error, message):
    with pytest.raises(error, match=message):
        F.lidar(views)
