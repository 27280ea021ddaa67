"""Two towers, each of which the loss compares with the other's momentum copy."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.locate.steps import Net, contrast, fitted, mlp, watched
from tests.models import X2, X
from tests.naive import assert_matches_one_view

IDS = torch.randint(50, (len(X), 6), generator=torch.Generator().manual_seed(0))


def slow_copy(module):
    """A copy with other weights, so that a test can tell which was measured."""
    copied = copy.deepcopy(module).requires_grad_(False)
    for weight in copied.parameters():
        weight.add_(torch.randn_like(weight))
    return copied


def towers(are_alike):
    torch.manual_seed(0)
    text = mlp(16, 8) if are_alike else nn.Sequential(nn.EmbeddingBag(50, 12), nn.Linear(12, 8))
    m = Net(image=mlp(16, 8), text=text)
    m.image_m, m.text_m = slow_copy(m.image), slow_copy(m.text)
    queue = torch.randn(8, 40)

    def term(z, slow):
        scores = F.normalize(z) @ torch.cat([F.normalize(slow).T, queue], 1)
        return F.cross_entropy(scores / 0.1, torch.arange(len(z)))

    def loss(images, texts):
        return term(m.image(images), m.text_m(texts)) + term(m.text(texts), m.image_m(images))

    return m, (X, X2 if are_alike else IDS), loss


@pytest.mark.parametrize(
    ("are_alike", "train"), [(False, watched), (False, fitted), (True, fitted)]
)
def test_a_pair_is_the_trained_towers(are_alike, train):
    m, batch, loss = towers(are_alike)
    monitor, reports = train(m, batch, loss, pair=("picture", "caption"))
    assert monitor.verified == {"picture": True, "caption": True}
    assert_matches_one_view(reports["picture"].metrics, m.image(batch[0]).detach())
    assert_matches_one_view(reports["caption"].metrics, m.text(batch[1]).detach())


@pytest.mark.parametrize("are_alike", [False, True])
@pytest.mark.filterwarnings("ignore:.*pair=")
def test_without_a_pair_no_copy_is_measured(are_alike):
    m, batch, loss = towers(are_alike)
    _, reports = fitted(m, batch, loss)
    assert_matches_one_view(reports.pop("projector").metrics, m.image(X).detach())
    for further in reports.values():
        assert_matches_one_view(further.metrics, m.text(batch[1]).detach())


@pytest.mark.filterwarnings("error:.*pair=")
def test_one_network_and_its_own_copy_are_not_two_towers():
    m, _, _ = towers(are_alike=True)

    def loss(a, b):
        return contrast(m.image(a), m.image_m(b)) + contrast(m.image(b), m.image_m(a))

    _, reports = fitted(m, (X, X2), loss)
    assert_matches_one_view(reports["projector"].metrics, m.image(X).detach())
