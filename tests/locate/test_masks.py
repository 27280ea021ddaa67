"""Random masks are left out of a route, whatever draws them. Other masks stay."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.locate.steps import TOKENS, Net, contrast, fitted, mlp
from tests.models import X2
from tests.naive import assert_matches, assert_matches_one_view

TOKENS_2 = X2.view(-1, 4, 4)


class Encoder(nn.Module):
    """Its tokens mix, so a mask changes all of them."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Linear(4, 12), nn.Sequential(mlp(12, 12), mlp(12, 12))
        self.mask_token = nn.Parameter(torch.randn(12))

    def forward(self, x, mask=None):
        h = self.embed(x)
        if mask is not None:
            hidden = mask.unsqueeze(-1).float()
            h = (1 - hidden) * h + hidden * self.mask_token
        return h + self.block(h + h.mean(1, keepdim=True))

    def masked(self, x, mask):
        return self(x, mask=mask)


def by_torch(x):
    return torch.rand(x.shape[:2]).argsort(1) < 2


def by_slices(x):
    rows = [torch.zeros(4, dtype=torch.bool) for _ in x]
    for row in rows:
        start = random.randrange(3)
        row[start : start + 2] = True
    mask = x.new_zeros(x.shape[:2], dtype=torch.bool)
    mask[:] = torch.stack(rows)
    return mask


def by_numpy(x):
    return torch.from_numpy(np.random.rand(*x.shape[:2]) < 0.5)


def by_a_private_generator(x):
    return torch.tensor(np.random.default_rng(0).random(x.shape[:2]) < 0.5).float()


def one_for_all_samples(x):
    mask = torch.zeros(x.shape[:2], dtype=torch.bool)
    mask[:, random.sample(range(4), 2)] = True
    return mask


DRAWS = [by_torch, by_slices, by_numpy, by_a_private_generator, one_for_all_samples]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.mark.parametrize("method", ["forward", "masked"])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_masked_autoencoder_is_measured_on_whole_inputs(draw, method):
    m = Net(encoder=Encoder(), decoder=nn.Linear(12, 4))

    def loss(x):
        mask = draw(x)
        return F.l1_loss(m.decoder(getattr(m.encoder, method)(x, mask)), x)

    monitor, reports = fitted(m, (TOKENS,), loss)
    assert set(monitor.verified.values()) == {True}
    assert_matches(reports["projector"].metrics, m.encoder(TOKENS).mean(1).detach())


@pytest.mark.parametrize("draw", [by_torch, by_slices])
def test_one_head_for_the_class_token_the_masked_patches_and_small_crops(draw):
    m = Net(student=Encoder(), head=mlp(12, 6), prototypes=nn.Linear(6, 30, bias=False))
    m.teacher = copy.deepcopy(m.student).requires_grad_(False)

    def scores(h):
        return m.prototypes(F.normalize(m.head(h)))

    def loss(a, b, *small):
        large = torch.cat([a, b])
        mask = draw(large).bool()
        with torch.no_grad():
            taught = m.teacher(large)
            of_images, of_patches = scores(taught[:, 0]).softmax(1), scores(taught[mask]).softmax(1)
        tokens = m.student.masked(large, mask)
        patches, images = scores(tokens[mask]), scores(tokens[:, 0])
        images = torch.cat([images, scores(m.student(torch.cat(small))[:, 0])])
        targets = torch.cat([of_images.roll(len(a), 0), of_images, of_images])
        return F.cross_entropy(images, targets) + F.cross_entropy(patches, of_patches)

    crops = TOKENS[:, :2], TOKENS[:, 2:], TOKENS_2[:, :2], TOKENS_2[:, 2:]
    monitor, reports = fitted(m, (TOKENS, TOKENS_2, *crops), loss)
    first, second = (m.head(m.student(x)[:, 0]).detach() for x in (TOKENS, TOKENS_2))
    assert set(monitor.verified.values()) == {True}
    assert_matches(reports["projector"].metrics, first, (first, second))


def test_a_mask_that_the_step_writes_out_the_same_each_time_is_kept():
    m = Net(encoder=Encoder(), decoder=nn.Linear(12, 4))

    def encode(x):
        mask = torch.zeros(x.shape[:2], dtype=torch.bool)
        mask[:, -1] = True
        return m.encoder(x, mask)

    monitor, reports = fitted(m, (TOKENS,), lambda x: F.l1_loss(m.decoder(encode(x)), x))
    assert set(monitor.verified.values()) == {True}
    assert_matches(reports["projector"].metrics, encode(TOKENS).mean(1).detach())


def test_a_padding_mask_that_python_builds_is_not_taken_for_a_random_one():
    m = Net(encoder=Encoder(), decoder=nn.Linear(12, 4))

    def loss(x, lengths):
        random.random()
        mask = torch.tensor([[t >= length for t in range(4)] for length in lengths.tolist()])
        return F.l1_loss(m.decoder(m.encoder(x, mask)), x)

    monitor, _ = fitted(m, (TOKENS, torch.randint(1, 5, (len(TOKENS),))), loss)
    assert monitor.verified["projector"] is False


def test_an_augmenting_module_that_is_given_the_batch_itself():
    class Flip(nn.Module):
        def forward(self, x):
            return torch.where(torch.rand(len(x), 1) < 0.5, x.flip(1), x)

    m = Net(augmentation=Flip(), projector=mlp(16, 8))

    def loss(x):
        random.random()
        return contrast(*(m.projector(m.augmentation(x)) for _ in range(2)))

    monitor, reports = fitted(m, (X2,), loss)
    assert set(monitor.verified.values()) == {True}
    assert_matches_one_view(reports["projector"].metrics, m.projector(X2).detach())
    assert reports["projector"].metrics["alignment"] > 0
