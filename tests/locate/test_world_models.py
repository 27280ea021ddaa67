"""A predictor that also takes an action is not the embedding, however the action enters it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.locate.steps import Net, fitted, mlp, watched
from tests.naive import assert_matches_one_view

DRAW = torch.Generator().manual_seed(0)
STATES, ACTIONS = (torch.randn(90, 5, width, generator=DRAW) for width in (16, 2))


def joined(name):
    return {name: mlp(14, 12)}, lambda m, z, a: getattr(m, name)(torch.cat([z, a], -1))


def embedded(name):
    parts = {name: mlp(32, 12), "act": mlp(2, 20)}
    return parts, lambda m, z, a: getattr(m, name)(torch.cat([m.act(a), z], -1))


def added(name):
    return {name: mlp(12, 12), "act": mlp(2, 12)}, lambda m, z, a: getattr(m, name)(z + m.act(a))


def residual(name):
    return {name: mlp(14, 12)}, lambda m, z, a: z + getattr(m, name)(torch.cat([z, a], -1))


def bilinear(name):
    return {name: nn.Bilinear(12, 2, 12)}, lambda m, z, a: getattr(m, name)(z, a)


def rows(encoder, x):
    return encoder(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def sliced_before(m, predict, x, actions):
    z = rows(m.f, x)
    return F.mse_loss(predict(m, z[:, :-1], actions[:, :-1]), z[:, 1:])


def sliced_after(m, predict, x, actions):
    z = rows(m.f, x)
    return F.mse_loss(predict(m, z, actions)[:, :-1], z[:, 1:].detach())


def all_frames_at_once(m, predict, x, actions):
    z = m.f(x)
    return F.mse_loss(predict(m, z, actions)[:, :-1], z[:, 1:].detach())


def with_a_teacher(m, predict, x, actions):
    return F.mse_loss(predict(m, m.f(x), actions)[:, :-1], m.slow(x)[:, 1:])


@pytest.mark.filterwarnings("error:.*pair=")
@pytest.mark.parametrize(
    ("make", "name", "step"),
    [
        (joined, "predictor", sliced_after),
        (joined, "g", all_frames_at_once),
        (embedded, "predictor", with_a_teacher),
        (embedded, "g", sliced_after),
        (added, "predictor", all_frames_at_once),
        (residual, "g", sliced_before),
        (bilinear, "g", all_frames_at_once),
    ],
)
def test_the_encoder_of_frames_is_measured(make, name, step):
    torch.manual_seed(0)
    parts, predict = make(name)
    m = Net(f=mlp(16, 12), **parts)
    m.slow = copy.deepcopy(m.f).requires_grad_(False)
    monitor, reports = fitted(m, (STATES, ACTIONS), lambda *batch: step(m, predict, *batch))
    assert monitor.verified["projector"] is True
    assert_matches_one_view(reports["projector"].metrics, m.f(STATES).mean(1).detach())


@pytest.mark.parametrize("detaches", [False, True])
@pytest.mark.parametrize(
    ("make", "name"),
    [(joined, "predictor"), (added, "predictor"), (residual, "g"), (bilinear, "g")],
)
def test_the_encoder_of_a_transition_is_measured(make, name, detaches):
    torch.manual_seed(0)
    parts, predict = make(name)
    m = Net(f=mlp(16, 12), **parts)

    def loss(x, next_x, action):
        target = m.f(next_x).detach() if detaches else m.f(next_x)
        return F.mse_loss(predict(m, m.f(x), action), target)

    monitor, reports = watched(m, (STATES[:, 0], STATES[:, 1], ACTIONS[:, 0]), loss)
    assert monitor.verified["projector"] is True
    assert_matches_one_view(reports["projector"].metrics, m.f(STATES[:, 0]).detach())
