"""The metrics against published values, a naive reference, and inputs that break others."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import hyp0f1

from tests.measure.inputs import FUNCTIONS, INPUTS, by_function, cuda_matmul_precision, zeroed
from tests.models import rows
from tests.naive import assert_matches, naive_metrics, unit
from uniformity_monitor import analyze
from uniformity_monitor import functional as F
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.statistics import Statistics

SINGLE_POINT = {"uniformity": 0, "wasserstein": 2**0.5, "vne": 0, "effective_rank": 1, "spread": 0}


def streamed(z, batch_size, capacity):
    statistics = Statistics(capacity=capacity)
    for batch in z.split(batch_size):
        statistics.add(batch)
    return summarise(statistics)


# From the notebooks of Fang et al. (2024), in statsle/WassersteinSSL, at N=50,000.
@pytest.mark.parametrize(
    ("d", "share", "uniformity", "wasserstein"),
    [
        (16, 0, -3.5130, 0.0100),
        (128, 0, -3.9375, 0.0254),
        (1024, 0, -3.9922, 0.0718),
        (32, 0.25, -3.6708, 0.5177),
        (32, 0.5, -3.5130, 0.7654),
        (32, 0.75, -3.0826, 1.0000),
        (200, 0.5, -3.9201, 0.7656),
        (200, 0.75, -3.8405, 1.0000),
        (200, 0.99, -1.5751, 1.3416),
    ],
)
def test_published_values(d, share, uniformity, wasserstein):
    z = zeroed(50_000, d, share)
    assert F.wasserstein_uniformity(z).item() == pytest.approx(wasserstein, abs=2e-3)
    # Uniformity does not depend on N, and a tenth of the rows takes a hundredth of the time.
    assert F.uniformity(z[:5000]).item() == pytest.approx(uniformity, abs=2e-3)


def test_published_properties():
    z = torch.from_numpy(unit(zeroed(1000, 32, 0.5)))
    before = F.uniformity(z).item(), F.wasserstein_uniformity(z).item()
    cloned, padded = torch.cat([z, z]), torch.cat([z, 0 * z], 1)
    assert F.uniformity(cloned).item() - before[0] == pytest.approx(3.5130 - 3.4969, abs=2e-4)
    assert F.wasserstein_uniformity(cloned).item() == pytest.approx(before[1])
    assert F.uniformity(padded).item() == pytest.approx(before[0])
    assert F.wasserstein_uniformity(padded).item() == pytest.approx(1.0012, abs=2e-3)
    doubled = torch.from_numpy(unit(zeroed(4000, 32, 0.5))).repeat(1, 2)
    assert F.uniformity(doubled, normalize=False).item() == pytest.approx(-6.1806, abs=1e-2)
    w2 = F.wasserstein_uniformity(doubled, normalize=False)
    assert w2.item() == pytest.approx(1.2606, abs=2e-3)


@pytest.mark.parametrize("kind", INPUTS)
def test_against_the_naive_reference(kind):
    z = INPUTS[kind]()
    z2 = z.roll(1, 0) + z
    expected = naive_metrics(z, (z, z2))
    assert analyze(z, z2).metrics.keys() >= expected.keys()
    assert_matches(analyze(z, z2).metrics, z, (z, z2))
    # A float32 result has seven digits.
    expected_of = {name: pytest.approx(expected[name], abs=1e-5, rel=2e-7) for name in expected}
    assert by_function(z) == {name: expected_of[name] for name in FUNCTIONS}
    assert F.alignment(z, z2).item() == expected_of["alignment"]


@pytest.mark.parametrize(
    "kind", ["tall", "90% dead columns", "rank 4 in 512", "one point and noise"]
)
def test_folded_moments_are_exact(kind):
    z = INPUTS[kind]()
    expected = {**analyze(z).metrics, **naive_metrics(z)}
    metrics = dict(streamed(z, 97, capacity=100).metrics)
    error = abs(metrics.pop("uniformity") - expected.pop("uniformity"))
    assert error < 5 * metrics.pop("uniformity_stderr")
    for name in OF_A_SAMPLE:
        assert metrics.pop(name) == pytest.approx(expected.pop(name), abs=0.15)
    assert metrics == pytest.approx(expected, abs=1e-5)


def test_both_spectra():
    z = rows(40, width=8) + 1
    report, u = analyze(z), unit(z)
    assert report.spectrum == pytest.approx(np.linalg.eigvalsh(u.T @ u / 40)[::-1])
    assert report.centred_spectrum == pytest.approx(np.linalg.eigvalsh(np.cov(u.T, ddof=0))[::-1])
    assert (report.n_samples, report.dim) == (40, 8)


OF_A_SAMPLE = ("clump_share", "point_share")
"""Past the capacity these come from the sample, as uniformity does."""

matrices = st.builds(
    lambda n, d, seed, offset: rows(n, seed, d).double() + offset,
    st.integers(3, 40),
    st.integers(2, 24),
    st.integers(0, 10_000),
    st.sampled_from([0.0, 1.0, 30.0]),
)


def assert_same_metrics(a, b, ignoring=()):
    first, second = ({k: v for k, v in r.metrics.items() if k not in ignoring} for r in (a, b))
    assert first == pytest.approx(second, abs=1e-6)


@given(matrices, st.randoms())
def test_row_order_does_not_matter(z, random):
    assert_same_metrics(analyze(z), analyze(z[random.sample(range(len(z)), len(z))]))


@given(matrices, st.sampled_from([1e-200, 1e-20, 0.01, 100, 1e20, 1e200]))
def test_scale_does_not_matter(z, scale):
    scaled = analyze(z * scale)
    assert_same_metrics(analyze(z), scaled, ignoring=["mean_norm"])
    assert scaled.metrics["mean_norm"] / scale == pytest.approx(z.norm(dim=1).mean().item())
    assert by_function(z * scale) == pytest.approx(by_function(z), abs=1e-6)


@given(matrices)
def test_rotation_does_not_matter(z):
    rotation = torch.linalg.qr(rows(z.shape[1], width=z.shape[1]).double()).Q
    assert_same_metrics(analyze(z), analyze(z @ rotation))


@given(matrices, st.sampled_from([1, 7, 100]), st.sampled_from([8, 1000]))
def test_batch_size_does_not_matter(z, batch_size, capacity):
    whole, batched = streamed(z, len(z), capacity), streamed(z, batch_size, capacity)
    assert_same_metrics(whole, batched)
    estimated = ["uniformity", "uniformity_stderr", *OF_A_SAMPLE * (len(z) > capacity)]
    assert_same_metrics(analyze(z), batched, ignoring=estimated)


@pytest.mark.parametrize("capacity", [32, 1000])
def test_statistics_merge_exactly(capacity):
    z, z2 = rows(300) + 2, rows(300, 1)
    z[7], z[250] = 0, torch.nan
    merged = Statistics(capacity=capacity)
    for stream, (a, b) in enumerate(zip(*(v.split([200, 0, 9, 91]) for v in (z, z2)), strict=True)):
        part = Statistics(stream, capacity)
        part.add(a)
        part.add_pairs(a, b)
        merged.merge(part.to(torch.device("cpu")))
    estimated = ["uniformity", "uniformity_stderr", "view_retrieval"] if capacity < 300 else []
    assert_same_metrics(summarise(merged), analyze(z, z2), ignoring=estimated)


@pytest.mark.slow
@pytest.mark.parametrize("clustered", [False, True])
def test_the_standard_error_is_calibrated(clustered):
    z = rows(1200, width=32)
    if clustered:
        z[:300] = z[0] + 0.2 * z[:300]
    exact = naive_metrics(z)["uniformity"]
    scores = []
    for stream in range(150):
        statistics = Statistics(stream, capacity=300)
        statistics.add(z)
        metrics = summarise(statistics).metrics
        scores.append((metrics["uniformity"] - exact) / metrics["uniformity_stderr"])
    # Over 150 draws the root mean square of a standard score is 1 ± 0.06.
    assert 0.8 < np.sqrt(np.mean(np.square(scores))) < 1.2
    assert np.mean(np.abs(scores) < 1.96) > 0.9


def test_autocast_and_reduced_matmul_precision_change_nothing():
    z = INPUTS["rank 4 in 512"]()
    torch.set_float32_matmul_precision("medium")
    try:
        assert_matches(analyze(z).metrics, z)
    finally:
        torch.set_float32_matmul_precision("highest")
    plain = by_function(z)
    with torch.autocast("cpu"):
        assert_matches(analyze(z).metrics, z)
        assert by_function(z) == plain


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Older releases have no such switch.")
def test_the_newer_tf32_switch_changes_nothing():
    z = INPUTS["tall"]()
    with cuda_matmul_precision("tf32"):
        assert_matches(analyze(z).metrics, z)


def test_one_point_and_noise_has_rank_one():
    metrics = analyze(INPUTS["one point and noise"]()).metrics
    assert metrics["effective_rank"] == pytest.approx(1, abs=1e-5)
    assert metrics["centred_effective_rank"] > 100


def test_two_opposite_points():
    metrics = analyze(torch.cat([rows(1), -rows(1)]).repeat(10, 1)).metrics
    assert metrics["effective_rank"] == pytest.approx(1)
    assert metrics["spread"] == pytest.approx(1)
    assert metrics["uniformity"] == pytest.approx(math.log((90 + 100 * math.exp(-8)) / 190))


@pytest.mark.parametrize("z", [rows(1).repeat(777, 1), rows(1).repeat(3, 1), torch.zeros(9, 16)])
def test_equal_or_zero_rows_are_a_single_point(z):
    expected = SINGLE_POINT | {"rankme": 1, "isoscore": 0, "dims_95": 0, "active_dims": 0}
    assert by_function(z) == pytest.approx(expected, abs=1e-6)
    metrics = analyze(z).metrics
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (metrics["dead_dims"], metrics["zero_rows"]) == (16, 0 if z.any() else 9)


def test_bad_rows_are_counted_and_left_out():
    good = zeroed(50, 16, 0.25)
    bad = torch.tensor([0, torch.nan, torch.inf])[:, None].expand(3, 16)
    z, z2 = torch.cat([bad, good]), rows(53, 1)
    report = analyze(z, z2)
    assert_matches(report.metrics, good, (good, z2[3:]))
    counts = [report.metrics[name] for name in ("zero_rows", "non_finite_rows", "dead_dims")]
    assert (report.n_samples, counts) == (50, [1, 2, 4])
    assert by_function(torch.cat([bad[:1], good])) == pytest.approx(by_function(good), rel=1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_function_of_a_non_finite_input_is_nan(value):
    z = rows()
    z[3, 5] = value
    assert all(map(math.isnan, by_function(z).values()))
    assert F.alignment(rows(), z).isnan()


@pytest.mark.slow
def test_50_000_rows_need_no_list_of_pairs():
    program = """if True:
        import resource, torch
        from uniformity_monitor import analyze, functional
        z = torch.randn(50_000, 16, generator=torch.Generator().manual_seed(0))
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        before = peak()
        print(functional.uniformity(z).item(), analyze(z).metrics["uniformity"], peak() - before)
    """
    exact, estimate, megabytes = map(
        float, subprocess.check_output([sys.executable, "-c", program]).split()
    )
    assert [exact, estimate] == pytest.approx([-3.5130] * 2, abs=2e-3)
    assert sys.platform != "linux" or megabytes < 300


@pytest.mark.parametrize(("t", "normalize"), [(2.0, True), (0.5, False), (300.0, True)])
def test_uniformity_over_several_tiles_with_gradients(t, normalize):
    z = rows(1100, width=4).double().requires_grad_()
    u = torch.nn.functional.normalize(z) if normalize else z
    exponents = -t * torch.pdist(u).square()
    expected = exponents.logsumexp(0) - math.log(len(exponents))
    actual = F.uniformity(z, t, normalize=normalize)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, z) for value in (actual, expected)))


@pytest.mark.parametrize(("n", "d"), [(256, 2048), (2000, 64), (500, 500)])
def test_the_isotropic_reference_is_what_gaussian_rows_score(n, d):
    report = analyze(rows(n, width=d))
    scores = {name: value for name, value in report.reference.items() if name != "saved_rows"}
    assert scores == pytest.approx(
        {name: report.metrics[name] for name in scores}, rel=0.03, abs=1e-4
    )
    assert report.reference["uniformity"] == pytest.approx(-4 + math.log(hyp0f1(d / 2, 4)))
    m, big = sorted((n, d))
    assert report.reference["effective_rank"] == pytest.approx(m * math.exp(-m / 2 / big), rel=0.01)


@pytest.mark.parametrize("function", [analyze, *FUNCTIONS.values()])
@pytest.mark.parametrize(
    ("z", "error", "quoted"),
    [
        (rows(1), ValueError, r"\(1, 16\)"),
        (rows(0), ValueError, r"\(0, 16\)"),
        (torch.ones(5), ValueError, r"\(5,\)"),
        (torch.ones(5, 3, dtype=torch.long), TypeError, "int64"),
        ([[1.0, 2.0]], TypeError, "list"),
    ],
)
def test_bad_input_is_named_and_quoted(function, z, error, quoted):
    with pytest.raises(error, match=f"`z`.*{quoted}"):
        function(z)


@pytest.mark.parametrize("function", [analyze, F.alignment])
def test_unequal_views(function):
    with pytest.raises(ValueError, match=r"`z2`.*\(5, 16\) and \(4, 16\)"):
        function(rows(5), rows(4))


def test_numpy_arrays_of_any_layout():
    z = rows()
    assert analyze(z.numpy().astype(">f4")[::-1][::-1]) == analyze(z)


def test_float8():
    z = rows().to(torch.float8_e4m3fn)
    assert analyze(z, z) == analyze(z.float(), z.float())
    assert by_function(z) == pytest.approx(by_function(z.float()))


@pytest.mark.slow
def test_the_mathematics_imports_no_framework():
    program = (
        "import sys; from uniformity_monitor import analyze, functional, losses, rules;"
        "print([m for m in ('lightning', 'matplotlib', 'mlflow') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
