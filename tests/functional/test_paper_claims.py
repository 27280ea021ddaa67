"""The claims of Fang et al. (2024) and Kim et al. (2023) that need no trained network."""

import math
from itertools import pairwise

import numpy as np
import pytest
import scipy.stats
import torch
from click.testing import CliRunner
from matplotlib.image import imread
from torch.nn.functional import normalize, pad

from examples import paper_figures
from examples.paper_figures import ascent, distributions, gaussian
from uniformity_monitor import analyze
from uniformity_monitor.functional import (
    effective_rank,
    spread,
    total_correlation,
    uniformity,
    von_neumann_entropy,
    wasserstein_uniformity,
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def half_zeroed(seed):
    return gaussian(1000, 16, 32).double()


def both(z, **options):
    return uniformity(z, **options).item(), wasserstein_uniformity(z, **options).item()


def rising(values):
    return all(a < b for a, b in pairwise(values))


class TestFourProperties:
    """Both metrics are lower for more uniform rows. The figures are from the paper's notebooks."""

    def test_neither_depends_on_the_order_of_rows(self, half_zeroed):
        assert both(half_zeroed[torch.randperm(1000)]) == pytest.approx(both(half_zeroed))

    def test_only_uniformity_is_moved_by_cloned_rows(self, half_zeroed):
        (u, w2), (cloned_u, cloned_w2) = both(half_zeroed), both(half_zeroed.repeat(2, 1))
        assert cloned_w2 == pytest.approx(w2)
        assert cloned_u - u == pytest.approx(-3.4969 + 3.5130, abs=2e-4)

    def test_cloned_features_improve_uniformity_and_worsen_w2(self, half_zeroed):
        assert both(half_zeroed) == pytest.approx((-3.5131, 0.7675), abs=5e-3)
        cloned = both(half_zeroed.repeat(1, 2), normalize=False)
        assert cloned == pytest.approx((-6.1806, 1.2606), abs=0.02)

    def test_only_w2_sees_zero_columns(self, half_zeroed):
        padded_u, padded_w2 = both(pad(half_zeroed, (0, 32)))
        assert padded_u == pytest.approx(both(half_zeroed)[0])
        assert padded_w2 == pytest.approx(1.0012, abs=2e-3)


def test_w2_follows_the_degree_of_collapse_while_uniformity_barely_moves():
    u, w2 = zip(*(both(gaussian(2000, live, 200)) for live in (150, 100, 50, 2)), strict=True)
    assert w2 == pytest.approx([0.5177, 0.7656, 1.0000, 1.3416], abs=0.02)
    assert u[1:] == pytest.approx([-3.9201, -3.8405, -1.5751], abs=5e-3)
    assert rising(u)
    assert (u[2] - u[0]) / (u[3] - u[0]) < 0.1 < 0.5 < (w2[2] - w2[0]) / (w2[3] - w2[0])


def test_at_one_degree_of_collapse_only_uniformity_depends_on_dimension():
    u, w2 = zip(*(both(gaussian(2000, dim // 2, dim)) for dim in (128, 64, 32, 16)), strict=True)
    assert w2 == pytest.approx([math.sqrt(2 - math.sqrt(2))] * 4, abs=0.01)
    assert rising(u)
    assert u[-1] - u[0] > 0.7


def test_both_metrics_rank_distributions_alike_with_the_isotropic_gaussian_first():
    scores = {name: both(z) for name, z in distributions(1500, 256).items()}
    by_uniformity = sorted(scores, key=lambda name: scores[name][0])
    assert by_uniformity[0] == "N(0, I)"
    assert by_uniformity == sorted(scores, key=lambda name: scores[name][1])


@pytest.mark.parametrize("zeros", [32, 96])
def test_zero_padding_adds_zeros_to_an_unchanged_spectrum(zeros):
    z = gaussian(1000, 32)
    expected = (*np.linalg.eigvalsh(np.cov(z.numpy().T, bias=True))[::-1], *[0] * zeros)
    assert analyze(pad(z, (0, zeros))).centred_spectrum == pytest.approx(expected, rel=1e-5)


def test_a_large_mean_collapses_isotropic_rows_to_a_point():
    noise = torch.randn(2000, 2)
    w2 = [wasserstein_uniformity(noise + k) for k in (0, 0.5, 1, 2, 4, 8, 16, 32)]
    assert rising(w2)
    assert w2[-1] == pytest.approx(math.sqrt(2), abs=0.02)
    assert effective_rank(noise + 32) < 1.01
    # Across the mean, unit noise is divided by a length of 32·√2.
    assert spread(noise + 32) == pytest.approx(1 / (2 * 32**2), rel=0.1)


def test_a_coordinate_of_the_sphere_approaches_a_gaussian():
    divergences = []
    for dim in (256, 64, 16, 4):
        # The density of Lemma 4, proportional to (1 − y²)^((d−3)/2).
        exact = scipy.stats.beta((dim - 1) / 2, (dim - 1) / 2, loc=-1, scale=2)
        assert scipy.stats.kstest(gaussian(5000, dim)[:, 0], exact.cdf).pvalue > 1e-3
        y = np.linspace(-1, 1, 4001)
        limit = scipy.stats.norm(scale=dim**-0.5)
        divergences.append(scipy.special.rel_entr(exact.pdf(y), limit.pdf(y)).sum() * (y[1] - y[0]))
    assert rising([0, *divergences])
    assert divergences[0] < 1e-4


@pytest.mark.parametrize("rank", [2, 5, 32])
def test_vne_is_at_most_log_rank_with_equality_for_a_flat_spectrum(rank):
    basis = torch.linalg.qr(torch.randn(48, rank, dtype=torch.float64)).Q.T
    assert von_neumann_entropy(basis.repeat(3, 1)) == pytest.approx(math.log(rank))
    assert von_neumann_entropy(torch.cat([basis, basis[:1]])) < math.log(rank) - 1e-3
    assert von_neumann_entropy(torch.randn(96, rank).double() @ basis) < math.log(rank)


def test_maximal_vne_gives_zero_total_correlation_at_zero_mean():
    first, *_, last = (torch.cat([u, -u]) for u in ascent(128, 8, steps=200))
    assert total_correlation(first) > 1
    assert von_neumann_entropy(last) == pytest.approx(math.log(8), abs=1e-5)
    assert total_correlation(last) == pytest.approx(0, abs=1e-4)


def test_maximal_vne_alone_does_not_decorrelate_rows_with_a_mean():
    one_hot = torch.eye(8).repeat(4, 1)
    assert von_neumann_entropy(one_hot) == pytest.approx(math.log(8))
    assert total_correlation(one_hot) == math.inf


@pytest.mark.parametrize(("rows", "dim"), [(8, 8), (8, 32)])
def test_maximal_vne_gives_orthonormal_rows(rows, dim):
    first, *_, last = ascent(rows, dim, steps=200)
    identity = torch.eye(rows, dtype=torch.float64)
    assert torch.dist(first @ first.T, identity) > 1
    assert von_neumann_entropy(last) == pytest.approx(math.log(rows), abs=1e-5)
    torch.testing.assert_close(last @ last.T, identity, rtol=0, atol=5e-3)


@pytest.mark.parametrize("shape", [(100, 16), (16, 100)])
def test_the_covariance_and_svd_forms_agree(shape):
    u = normalize(torch.randn(shape, dtype=torch.float64) + 0.5)
    by_covariance = scipy.stats.entropy(np.linalg.eigvalsh(u.T @ u / len(u)).clip(0))
    by_svd = scipy.stats.entropy(np.linalg.svd(u, compute_uv=False) ** 2)
    assert [by_covariance, by_svd] == pytest.approx([von_neumann_entropy(u).item()] * 2)


@pytest.mark.slow
def test_the_script_draws_every_figure(tmp_path):
    arguments = ["--out", tmp_path, "--rows", "256"]
    result = CliRunner().invoke(paper_figures.main, arguments, catch_exceptions=False)
    paths = result.stdout.splitlines()
    assert len(paths) == 5
    for path in paths:
        picture = imread(path)
        assert (picture[..., 0] != picture[..., 2]).sum() > 200, "no coloured curve was drawn"
