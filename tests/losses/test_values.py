"""The losses against naive references, and their gradients on awkward input."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize

from uniformity_monitor.losses import (
    AlignmentUniformityLoss,
    IVNELoss,
    VNELoss,
    WassersteinLoss,
    linear_weight,
)

LOSSES = {
    "wasserstein": lambda z, z2, **options: WassersteinLoss(**options)(z, z2),
    "wasserstein, one view": lambda z, z2, **options: WassersteinLoss(**options)(z + z2),
    "vne+": lambda z, z2, **options: VNELoss(**options)(z, z2),
    "vne-": lambda z, z2, **options: VNELoss(raise_rank=False, **options)(z + z2),
    "ivne": lambda z, z2, **options: IVNELoss(**options)([z, z2, z + z2]),
    "align+uniform": lambda z, z2, **options: AlignmentUniformityLoss(**options)(z, z2),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def randn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def naive_vne(z):
    return torch.special.entr(torch.linalg.svdvals(normalize(z)) ** 2 / len(z)).sum()


def naive_wasserstein(z):
    u = normalize(z)
    sigma = torch.linalg.svdvals(u - u.mean(0)) / math.sqrt(len(u))
    return (2 - 2 * sigma.sum() / math.sqrt(z.shape[1])).sqrt()


def value_and_gradient(loss, z, z2):
    views = z.clone().requires_grad_(), z2.clone().requires_grad_()
    value = loss(*views)
    return value, torch.stack(torch.autograd.grad(value, views))


@pytest.mark.parametrize("shape", [(30, 8), (6, 20)])
def test_regularisers_pool_the_rows_of_both_views(shape):
    z, z2 = randn(2, *shape) + 0.3
    both = torch.cat([z, z2])
    torch.testing.assert_close(WassersteinLoss()(z), naive_wasserstein(z))
    torch.testing.assert_close(WassersteinLoss()(z, z2), naive_wasserstein(both))
    torch.testing.assert_close(VNELoss()(z, z2), -naive_vne(both))
    torch.testing.assert_close(VNELoss(raise_rank=False)(z), naive_vne(z))


@pytest.mark.parametrize(
    ("n_views", "pairs"),
    [(2, ["01"]), (6, ["01", "02", "03", "04", "05", "12", "13", "14", "15"])],
)
def test_ivne_pairs_the_first_two_views_with_every_later_one(n_views, pairs):
    views = randn(12, 8, seed=1) + randn(n_views, 12, 8)
    cosine = sum(cosine_similarity(views[int(i)], views[int(j)]).mean() for i, j in pairs)
    cosine, entropy = cosine / len(pairs), sum(map(naive_vne, views)) / n_views
    torch.testing.assert_close(IVNELoss()(views), -math.log(12) * cosine - entropy)
    weighted = IVNELoss(invariance_weight=0.5, entropy_weight=3)
    torch.testing.assert_close(weighted(list(views)), -0.5 * cosine - 3 * entropy)


def test_alignment_uniformity_matches_the_pairwise_formula():
    views = randn(2, 20, 8)
    u, u2 = normalize(views, dim=2)
    uniformity = sum((-3 * torch.pdist(x) ** 2).exp().mean().log() for x in (u, u2)) / 2
    loss = AlignmentUniformityLoss(uniformity_weight=0.5, alpha=1, t=3)
    torch.testing.assert_close(loss(*views), (u - u2).norm(dim=1).mean() + 0.5 * uniformity)


@each_loss
@pytest.mark.parametrize("shape", [(9, 3), (3, 9)], ids=["N>d", "N<d"])
def test_gradcheck(loss, shape):
    assert torch.autograd.gradcheck(loss, [z.clone().requires_grad_() for z in randn(2, *shape)])


@each_loss
def test_gradcheck_at_repeated_eigenvalues(loss):
    axes = torch.eye(4, dtype=torch.float64)
    z = torch.cat([axes, -axes, axes[:1]])
    assert torch.autograd.gradcheck(loss, [z.clone().requires_grad_(), (2 * z).requires_grad_()])


AWKWARD = {
    "dead dimensions": randn(64, 128) * (torch.arange(128) < 12),
    "dead dimensions, N>d": randn(64, 16) * (torch.arange(16) < 2),
    "nearly dead dimensions": randn(64, 16) * torch.logspace(0, -15, 16),
    "rank 4": randn(64, 4) @ randn(4, 128, seed=1),
    "exact isotropy": torch.cat([torch.eye(8), -torch.eye(8)]),
    "orthonormal rows": torch.eye(8, 32),
    "single point": randn(1, 16).repeat(32, 1),
    "nearly a single point": randn(1, 16) + 1e-7 * randn(32, 16, seed=1),
    "opposite points": randn(1, 16) * torch.tensor([[1], [-1]]).repeat(8, 1),
    "some zero rows": randn(32, 16) * (torch.arange(32) < 24)[:, None],
    "all zero": torch.zeros(32, 16),
}


@each_loss
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_gradients_stay_bounded(loss, case, dtype):
    z = normalize(AWKWARD[case]).to(dtype)
    value, gradient = value_and_gradient(loss, z, z)
    assert value.isfinite()
    # As a function of unit rows, W₂ is 1/√N-Lipschitz, and the others are of the same order.
    assert gradient.double().norm() < 1


@each_loss
def test_rounding_noise_gives_no_gradient_where_nothing_varies(loss):
    dead, point = AWKWARD["dead dimensions"], AWKWARD["single point"]
    assert value_and_gradient(loss, dead, dead)[1][..., 12:].abs().max() < 1e-9
    assert value_and_gradient(loss, point, point)[1].abs().max() < 1e-9


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_neither_value_nor_gradient(loss, dtype, autocast_dtype):
    views = (randn(2, 32, 4) @ randn(4, 64)).to(dtype)
    with torch.autocast("cpu", dtype=autocast_dtype):
        value = loss(*views.requires_grad_())
    value.backward()
    expected, gradient = value_and_gradient(loss, *views.detach())
    assert value.dtype == torch.float32
    assert torch.equal(value, expected)
    assert torch.equal(views.grad, gradient)


@each_loss
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("view", [0, 1])
def test_a_gradient_scaler_skips_a_step_with_a_non_finite_row(loss, bad, view):
    weight = torch.nn.Parameter(torch.ones(8))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu")
    views = randn(2, 16, 8).float()
    views[view, 5, 2] = bad
    value = loss(*(views + weight))
    scaler.scale(value).backward()
    scaler.step(optimizer)
    assert value.isnan()
    assert torch.equal(weight, torch.ones(8))


@each_loss
def test_gathering_changes_nothing_in_one_process(loss):
    views = randn(2, 16, 8)
    assert loss(*views, gather_distributed=True) == loss(*views)


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("kind", [WassersteinLoss, VNELoss, AlignmentUniformityLoss])
def test_bad_input_is_named(kind, gather):
    loss = kind(gather_distributed=gather)
    with pytest.raises(ValueError, match=r"`z` and `z2`.*\(8, 4\) and \(7, 4\)"):
        loss(randn(8, 4), randn(7, 4))
    with pytest.raises(ValueError, match=r"`z`.*\(0, 4\)"):
        loss(randn(0, 4), randn(0, 4))
    with pytest.raises(TypeError, match=r"`z2`.*int64"):
        loss(randn(8, 4), randn(8, 4).long())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: IVNELoss()(randn(8, 4)), ValueError, r"`views`.*\(8, 4\)"),
        (lambda: IVNELoss(entropy_weight=-1), ValueError, "`entropy_weight`.*-1"),
        (lambda: IVNELoss(invariance_weight=math.nan), ValueError, "`invariance_weight`.*nan"),
        (lambda: VNELoss(raise_rank=-1), TypeError, "`raise_rank`.*-1"),
        (lambda: AlignmentUniformityLoss(uniformity_weight=-1), ValueError, "`uniformity_weight`"),
        (lambda: linear_weight(0, math.inf, start=1, end=0), ValueError, "`total_steps`.*inf"),
        (lambda: linear_weight(0, -1, start=1, end=0), ValueError, "`total_steps`.*-1"),
        (lambda: linear_weight(-1, 10, start=1, end=0), ValueError, "`step`.*-1"),
    ],
)
def test_bad_settings_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_weight_falls_in_a_line_and_then_holds():
    weights = [linear_weight(step, 100, start=30, end=10) for step in (0, 25, 100, 500)]
    assert weights == [30, 25, 10, 10]


@pytest.mark.slow
def test_importing_losses_loads_neither_lightning_nor_matplotlib():
    code = "import sys, uniformity_monitor.losses; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "pytorch_lightning", "matplotlib"} & set(loaded)
