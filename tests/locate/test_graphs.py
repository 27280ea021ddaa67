"""Graph networks, whose last weight matrix comes before the sum over each node's neighbours."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.locate.steps import Net, repel
from tests.models import X
from tests.naive import assert_matches_one_view
from uniformity_monitor import RepresentationMonitor

NEIGHBOURS = torch.randint(len(X), (len(X), 3), generator=torch.Generator().manual_seed(0))
EDGES = torch.stack([NEIGHBOURS.flatten(), torch.arange(len(X)).repeat_interleave(3)])


def by_index_add(h, edges):
    return torch.zeros_like(h).index_add(0, edges[1], h.index_select(0, edges[0]))


def by_scatter(h, edges):
    places = edges[1, :, None].expand(-1, h.shape[1])
    return h.new_zeros(h.shape).scatter_add_(0, places, 0.5 * h[edges[0]]).tanh()


def by_a_table(h, edges):
    return h[edges[0].view(-1, 3)].mean(1)


def in_two_rounds(h, edges):
    return by_index_add(by_index_add(h, edges), edges)


class Convolution(nn.Module):
    def __init__(self, before, after, aggregate=by_index_add):
        super().__init__()
        self.matrix, self.aggregate = nn.Linear(before, after), aggregate

    def forward(self, x, edges):
        return self.aggregate(self.matrix(x), edges)


def links(z, edges):
    scores = (z.index_select(0, edges[0]) * z.index_select(0, edges[1])).sum(1)
    return -F.logsigmoid(scores).mean()


def assert_measures(model, loss, embed):
    held_out = [{"x": X, "edges": EDGES}]
    with RepresentationMonitor(model, held_out=held_out, strict=True) as monitor:
        loss(X, EDGES).backward()
        metrics = monitor.check(0)["projector"].metrics
    assert monitor.verified["projector"] is True
    assert_matches_one_view(metrics, embed(X, EDGES).detach(), tolerance=1e-4)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("loss", [links, lambda z, _: repel(z)], ids=["links", "pairs"])
@pytest.mark.parametrize("aggregate", [by_index_add, by_scatter, by_a_table, in_two_rounds])
def test_nodes_are_measured_after_their_neighbours_are_summed(aggregate, loss):
    m = Net(f=Convolution(16, 8, aggregate))
    assert_measures(m, lambda x, edges: loss(m.f(x, edges), edges), m.f)


def test_the_means_of_classes_are_not_nodes():
    m = Net(f=Convolution(16, 8))

    def loss(x, edges):
        z = m.f(x, edges)
        means = z.new_zeros(4, 8).index_add(0, torch.arange(40) % 4, z[torch.arange(40)])
        return torch.pdist(means).neg().mean()

    assert_measures(m, loss, m.f)


DRAWS = {
    "sum": lambda mean, scale: mean + torch.randn_like(scale) * scale,
    "addcmul": lambda mean, scale: torch.addcmul(mean, torch.randn_like(scale), scale),
    "rsample": lambda mean, scale: torch.distributions.Normal(mean, scale).rsample(),
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("has_a_trunk", [False, True])
def test_a_variational_encoder_is_measured_at_its_means(draw, has_a_trunk):
    m = Net(first=Convolution(16, 8), second=Convolution(16, 8))
    m.trunk = nn.Linear(16, 16) if has_a_trunk else nn.Identity()

    def loss(x, edges):
        h = m.trunk(x)
        log_scale, mean = m.first(h, edges), m.second(h, edges)
        divergence = -(1 + 2 * log_scale - mean**2 - log_scale.exp() ** 2).sum(1).mean()
        return links(DRAWS[draw](mean, log_scale.exp()), edges) + divergence

    assert_measures(m, loss, lambda x, edges: m.second(m.trunk(x), edges))
