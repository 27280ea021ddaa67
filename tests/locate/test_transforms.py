"""Steps that run the model under the transforms of `torch.func`."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, jvp, vmap
from torch.nn import functional as F

from tests.locate.steps import LABELS, Net, contrast, fitted, mlp, repel, watched
from tests.models import X2, X
from tests.naive import assert_matches, assert_matches_one_view
from uniformity_monitor._embed.capture import snapshot
from uniformity_monitor._torch._compat import active_transforms, is_ordinary


def model():
    torch.manual_seed(0)
    return Net(encoder=mlp(16, 10), projector=mlp(10, 7))


def embed(m, x):
    return m.projector(m.encoder(x))


def under_jvp(m, a, b):
    z, slope = jvp(lambda x: embed(m, x), (a,), (torch.randn_like(a),))
    return contrast(z, embed(m, b)) + slope.square().mean()


def only_under_jvp(m, a, _):
    z, slope = jvp(lambda x: embed(m, x), (a,), (torch.randn_like(a),))
    return repel(z) + slope.square().mean()


def with_dual_tensors(m, a, b):
    with forward_ad.dual_level():
        z, slope = forward_ad.unpack_dual(embed(m, forward_ad.make_dual(a, torch.ones_like(a))))
    return contrast(z, embed(m, b)) + slope.square().mean()


def under_grad(m, a, b):
    slope, z = grad(lambda x: ((z := embed(m, x)).sum(), z), has_aux=True)(a)
    return contrast(z, embed(m, b)) + slope.square().mean()


def with_jacobians(m, a, b):
    penalty = vmap(jacrev(lambda x: embed(m, x)))(a).square().mean()
    return contrast(embed(m, a), embed(m, b)) + penalty


def by_functional_call(m, a, b):
    z = functional_call(m.projector, dict(m.projector.named_parameters()), m.encoder(a))
    return contrast(z, embed(m, b))


@pytest.mark.parametrize("train", [watched, fitted])
@pytest.mark.parametrize(
    "step",
    [under_jvp, only_under_jvp, with_dual_tensors, under_grad, with_jacobians, by_functional_call],
)
def test_the_route_calls_the_model_plainly(step, train):
    m, alone = model(), model()
    monitor, reports = train(m, (X, X2), lambda a, b: step(m, a, b))
    assert monitor.verified["projector"] is True
    pair = embed(alone, X).detach(), embed(alone, X2).detach()
    assert_matches(reports["projector"].metrics, pair[0], pair)


@pytest.mark.parametrize("step", [with_dual_tensors, under_grad, with_jacobians])
def test_the_gradients_are_those_of_a_step_that_is_not_traced(step):
    m, alone = model(), model()
    watched(m, (X, X2), lambda a, b: step(m, a, b))
    step(alone, X[-24:], X2[-24:]).backward()
    ours, theirs = ([each.grad for each in net.parameters()] for net in (m, alone))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("train", [watched, fitted])
def test_a_model_that_only_runs_under_vmap_is_measured_but_not_verified(train):
    m = model()
    monitor, reports = train(m, (X,), lambda x: repel(vmap(lambda row: embed(m, row))(x)))
    assert monitor.verified["projector"] is None
    assert_matches_one_view(reports["projector"].metrics, embed(m, X).detach())


@pytest.mark.parametrize(
    "run",
    [lambda f, x: jvp(f, (x,), (torch.ones_like(x),))[0], lambda f, x: vmap(f, 1)(x.T)],
    ids=["jvp", "vmap"],
)
@pytest.mark.parametrize("layers", [None, "inner.encoder"])
def test_a_transform_inside_a_module(run, layers):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.projector = model().children()

        def forward(self, x):
            return run(lambda rows: embed(self, rows), x)

    m = Net(inner=Outer())
    monitor, reports = watched(m, (X,), lambda x: repel(m.inner(x)), layers=layers)
    z = m.inner.encoder(X) if layers else embed(m.inner, X)
    assert monitor.verified[layers or "projector"] is True
    assert_matches_one_view(reports[layers or "projector"].metrics, z.detach())


@pytest.mark.parametrize("by_transform", [False, True])
def test_weights_adapted_in_an_inner_loop_stand_for_the_models_own(by_transform):
    torch.manual_seed(0)
    m = Net(net=nn.Sequential(mlp(16, 10), nn.Linear(10, 5)))

    def error(weights, x, y):
        return F.cross_entropy(functional_call(m.net, weights, x), y)

    def loss(x, y):
        weights = dict(m.net.named_parameters())
        for _ in range(2):
            if by_transform:
                slopes = grad(error)(weights, x, y).values()
            else:
                inner = error(weights, x, y)
                slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {k: w - 0.5 * s for (k, w), s in zip(weights.items(), slopes, strict=True)}
        return error(weights, x, y)

    monitor, reports = fitted(m, (X, LABELS), loss)
    assert monitor.verified["projector"] is True
    assert_matches_one_view(reports["projector"].metrics, m.net[0](X).detach())


def test_a_wrapped_tensor_is_copied_with_its_hidden_axes_in_front():
    seen = []

    def keep(row):
        seen.append((active_transforms(), snapshot(row)))
        return row

    def along_columns(matrix):
        return jvp(vmap(keep, 1), (matrix,), (matrix,))[0]

    cube = X.view(-1, 2, 4, 2)
    vmap(along_columns, 1)(cube)
    ((kinds, copy),) = seen
    assert kinds == ["Vmap", "Jvp", "Vmap"]
    assert is_ordinary(copy)
    assert torch.equal(copy, cube.permute(1, 2, 0, 3))
