"""Samples that have several rows: the frames of a video, or the regions of an image."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.locate.steps import TOKENS, Net, fitted, mlp, repel, watched
from tests.naive import assert_matches

DRAW = torch.Generator().manual_seed(0)
FRAMES, ACTIONS = (torch.randn(90, 5, *shape, generator=DRAW) for shape in ((3, 8, 8), (2,)))


class Dynamics(nn.Module):
    def __init__(self, *, embeds_actions=False):
        super().__init__()
        self.action = nn.Linear(2, 20) if embeds_actions else nn.Identity()
        self.net = mlp(32 if embeds_actions else 14, 12)

    def forward(self, z, action):
        return self.net(torch.cat([z, self.action(action)], -1))


def frame_encoder():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 12))


def by_view(encoder, x):
    batch, time = x.shape[:2]
    return encoder(x.view(batch * time, *x.shape[2:])).view(batch, time, 12)


def by_a_free_size(encoder, x):
    return encoder(x.reshape(-1, *x.shape[2:])).unflatten(0, x.shape[:2])


def time_first(encoder, x):
    batch, time = x.shape[:2]
    rows = encoder(x.transpose(0, 1).reshape(time * batch, *x.shape[2:]))
    return rows.view(time, batch, -1).transpose(0, 1)


def frame_by_frame(encoder, x):
    return torch.stack([encoder(x[:, t]) for t in range(x.shape[1])], 1)


def assert_measures_the_encoder(result, encoder, x):
    monitor, reports = result
    assert set(monitor.verified.values()) == {True}
    assert_matches(reports["projector"].metrics, frame_by_frame(encoder, x).mean(1).detach())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


# These batch sizes equal the frames' height, their channels and their number.
@pytest.mark.parametrize("rows", [8, 3, 5])
@pytest.mark.parametrize("encode", [by_view, by_a_free_size, time_first, frame_by_frame])
def test_frames_however_the_step_flattens_them(encode, rows):
    m = Net(encoder=frame_encoder(), predictor=Dynamics())

    def loss(x, actions):
        z = encode(m.encoder, x)
        return F.mse_loss(m.predictor(z[:, :-1], actions[:, :-1]), z[:, 1:].detach())

    assert_measures_the_encoder(fitted(m, (FRAMES, ACTIONS), loss, rows=rows), m.encoder, FRAMES)


def test_frames_that_a_plain_loop_flattens_before_the_models_first_call():
    m = Net(encoder=frame_encoder(), predictor=Dynamics())

    def loss(x, actions):
        z = by_view(m.encoder, x)
        return F.mse_loss(m.predictor(z[:, :-1], actions[:, :-1]), z[:, 1:])

    assert_measures_the_encoder(watched(m, (FRAMES, ACTIONS), loss), m.encoder, FRAMES)


def test_actions_are_no_second_view_of_states_with_as_many_axes():
    m = Net(encoder=mlp(192, 12), predictor=Dynamics())

    def loss(x, actions):
        z = by_view(m.encoder, x)
        return F.mse_loss(m.predictor(z[:, :-1], actions[:, :-1]), z[:, 1:])

    states = FRAMES.flatten(2)
    assert_measures_the_encoder(fitted(m, (states, ACTIONS), loss), m.encoder, states)


@pytest.mark.filterwarnings("error:.*pair=")
@pytest.mark.parametrize("embeds_actions", [False, True])
@pytest.mark.parametrize("target", ["detached", "teacher", "rollout"])
def test_a_predictor_is_known_by_the_action_that_it_takes(target, embeds_actions):
    m = Net(f=frame_encoder(), g=Dynamics(embeds_actions=embeds_actions))
    m.slow = copy.deepcopy(m.f).requires_grad_(False)

    def loss(x, actions):
        z = by_view(m.f, x)
        if target == "rollout":
            return F.mse_loss(m.g(m.g(z[:, 0], actions[:, 0]), actions[:, 1]), z[:, 2].detach())
        future = by_view(m.slow, x) if target == "teacher" else z.detach()
        return F.mse_loss(m.g(z[:, :-1], actions[:, :-1]), future[:, 1:])

    assert_measures_the_encoder(fitted(m, (FRAMES, ACTIONS), loss), m.f, FRAMES)


def test_a_transition_whose_target_has_a_gradient():
    m = Net(f=frame_encoder(), g=Dynamics())
    before, after = FRAMES[:, 0], FRAMES[:, 1]

    def loss(x, next_x, action):
        return F.mse_loss(m.g(m.f(x), action), m.f(next_x))

    monitor, reports = fitted(m, (before, after, ACTIONS[:, 0]), loss)
    pair = m.f(before).detach(), m.f(after).detach()
    assert set(monitor.verified.values()) == {True}
    assert_matches(reports["projector"].metrics, pair[0], pair)


def test_regions_are_averaged_though_the_first_and_last_are_empty():
    m = Net(projector=mlp(4, 8))
    regions = TOKENS * torch.tensor([0.0, 1, 1, 0])[:, None]
    result = watched(m, (regions,), lambda x: repel(m.projector(x.flatten(0, 1))))
    assert_measures_the_encoder(result, m.projector, regions)
