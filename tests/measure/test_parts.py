"""Each measure of a part, against a naive reference."""

from itertools import permutations

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist, squareform
from torch import nn

from tests.models import loader_of, rows, trainer_with
from tests.naive import unit
from uniformity_monitor import Report, RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.statistics import Statistics


def largest_share(z, radius):
    """Around every row, and not only the probes."""
    u = unit(z)
    reach = radius * np.sqrt(2 * u.var(0).sum())
    return ((squareform(pdist(u)) <= reach).sum(1).max() - 1) / (len(u) - 1)


def one_minus_the_mean_cosine(z):
    return pdist(unit(z), "cosine").mean()


def report_of(z, groups, labels=None, z2=None, size=10**6, capacity=16_384):
    statistics = Statistics(capacity=capacity)
    for part in torch.arange(len(z)).split(size):
        statistics.add(z[part], None if labels is None else labels[part], groups=groups[part])
        if z2 is not None:
            statistics.add_pairs(z[part], z2[part], groups=groups[part])
    return summarise(statistics)


@pytest.mark.parametrize("offset", [0, 1, 20], ids=["isotropic", "ReLU-like", "a narrow cone"])
@pytest.mark.parametrize("shape", [(600, 32), (200, 512)], ids=["tall", "wide"])
@pytest.mark.parametrize("jitter", [0, 1e-4, 0.05])
def test_a_clump_is_found_wherever_the_rows_lie(offset, shape, jitter):
    z = rows(shape[0], width=shape[1])
    z[::9] = z[1] + jitter * z[::9]
    metrics = analyze(z + offset).metrics
    assert metrics["clump_share"] == pytest.approx(largest_share(z + offset, 1 / 6))
    assert metrics["point_share"] == pytest.approx(largest_share(z + offset, 1 / 100))
    assert metrics["clump_share"] > 0.1


def test_clumps_do_not_depend_on_the_order_of_rows_or_the_axes():
    z = rows(900, width=3).double()
    turned = z.flip(0) @ torch.linalg.qr(rows(3, width=3).double()).Q
    assert analyze(z).metrics["clump_share"] == analyze(turned).metrics["clump_share"] > 0


def test_a_tight_class_is_no_clump():
    z, labels = rows(500), torch.arange(500) % 5
    z[labels == 0] = z[0].clone()
    assert analyze(z, labels=labels).metrics["clump_share"] == 0
    assert analyze(z, labels=torch.arange(500) % 3).metrics["clump_share"] == 99 / 499


def test_equal_inputs_count_once():
    x = rows(200)
    x[:50] = x[0].clone()
    model = nn.Sequential(nn.Linear(16, 16))
    monitor = RepresentationMonitor(model, "0", held_out=x, groups=lambda b: b[0][:, 0] == x[0, 0])
    report = monitor.check()["0"]
    assert report.metrics["clump_share"] == 0
    assert [(g.n_samples, g.spread is None) for g in report.groups] == [(150, False), (1, True)]


def naive_rank(z):
    """tr Σ² from every four different rows."""
    u = unit(z)
    gram = u @ u.T
    i, j, k, m = np.array(list(permutations(range(len(u)), 4))).T
    squares = np.mean((gram[i, k] - gram[i, m] - gram[j, k] + gram[j, m]) ** 2) / 4
    return u.var(0, ddof=1).sum() ** 2 / squares


@pytest.mark.parametrize("width", [6, 100])
def test_each_groups_spread_and_rank(width):
    sizes = torch.tensor([8, 13, 3, 17, 16, 15, 14])
    groups = torch.arange(7).repeat_interleave(sizes)[rows(86)[:, 0].argsort()]
    z = rows(86, width=width) / torch.arange(1, width + 1) + groups[:, None] / 4
    report = report_of(z, groups, size=20)
    assert [group.n_samples for group in report.groups] == sizes.tolist()
    assert report.groups[2].spread is report.groups[2].rank is None
    for index, group in enumerate(report.groups):
        if index != 2:
            assert group.spread == pytest.approx(one_minus_the_mean_cosine(z[groups == index]))
            assert group.rank == pytest.approx(min(naive_rank(z[groups == index]), width))
    spreads = [group.spread for group in report.groups if group.spread]
    assert report.metrics["worst_group_spread"] == min(spreads)
    assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("capacity", [16_384, 1000])
def test_a_large_groups_rank_is_that_of_its_covariance(capacity):
    groups, z = torch.arange(3000) % 2, rows(3000, width=40)
    z[groups == 1, 8:] = 0
    wide, narrow = report_of(z, groups, size=700, capacity=capacity).groups
    assert (wide.rank, narrow.rank) == pytest.approx((40, 8), rel=0.15)
    assert wide.n_samples + narrow.n_samples == min(capacity, 3000)


@pytest.mark.parametrize("n", [120, 700])
def test_each_groups_and_classs_quality(n):
    groups, labels = torch.arange(n) % 3, torch.arange(n) % 2
    z = rows(n) + labels[:, None] * groups[:, None] / 2
    z2 = z + rows(n, seed=1) * (1 + groups[:, None])
    cosines = unit(z) @ unit(z).T - 9 * np.eye(n)
    votes = labels.numpy()[np.argsort(-cosines)[:, :5]].mean(1) > 0.5
    right = votes == labels.numpy()
    scores = unit(z) @ unit(z2).T
    found = 1 / (scores >= scores.diagonal()[:, None]).sum(1)
    for given, expected in ((labels, right), (None, found)):
        qualities = [group.quality for group in report_of(z, groups, given, z2, size=50).groups]
        assert qualities == pytest.approx([expected[index::3].mean() for index in range(3)])
    recalls = [(c.label, c.n_samples, c.value) for c in analyze(z, labels=labels).classes]
    assert recalls == [(index, n // 2, right[index::2].mean()) for index in range(2)]


def naive_token_metrics(samples):
    """From each sample's list of compared tokens."""
    within = np.mean([one_minus_the_mean_cosine(each) for each in samples if len(each) > 1])
    places = [[each[p] for each in samples if len(each) > p] for p in range(6)]
    across = [pdist(unit(torch.stack(each)), "cosine") for each in places if len(each) > 1]
    return {"token_spread": within, "token_dependence": np.concatenate(across).mean()}


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)

    def forward(self, input_ids, attention_mask=None):
        return self.embed(input_ids) + self.embed(input_ids[:, :1] * 0)


def token_metrics_of(model, held_out, **settings):
    monitor = RepresentationMonitor(model, "output", held_out=held_out, strict=True, **settings)
    metrics = monitor.check()["output"].metrics
    return {name: value for name, value in metrics.items() if name.startswith("token_")}


@pytest.mark.parametrize("pool", ["mean", "cls", "max", "flatten", "each", lambda t: t.sum(1)])
@torch.no_grad()
def test_tokens_whatever_the_pooling(pool):
    model, ids = Tokens(), torch.randint(50, (70, 6), generator=torch.Generator().manual_seed(0))
    expected = naive_token_metrics(list(model(ids)))
    assert token_metrics_of(model, loader_of(ids), pool=pool) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padding_is_no_token(side):
    draw, model = torch.Generator().manual_seed(0), Tokens()
    texts = [torch.randint(1, 50, (1 + index % 21,), generator=draw) for index in range(63)]
    batches = []
    for start in range(0, 63, 9):
        ids = nn.utils.rnn.pad_sequence(texts[start : start + 9], True, padding_side=side)
        batches.append({"input_ids": ids, "attention_mask": (ids > 0).long()})
    expected = naive_token_metrics([model(text[None])[0, 1::3][:6] for text in texts])
    assert token_metrics_of(model, batches) == pytest.approx(expected, abs=1e-6)


class Pooled(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.maps, self.head = nn.Conv2d(1, 8, 2), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.maps(x).square().mean((2, 3)))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("layer", [None, "maps"])
@pytest.mark.parametrize("is_overheard", [False, True])
def test_maps_that_the_model_pools_itself(layer, is_overheard):
    model, x = Pooled(), rows(64, width=12).view(64, 1, 3, 4)
    data = loader_of(x, torch.arange(64) % 2)
    monitor = UniformityMonitor(layer, held_out=None if is_overheard else data, strict=True)
    trainer_with(monitor).fit(model, data, data)
    metrics = monitor.history[layer or "projector"][-1].metrics
    expected = naive_token_metrics(list(model.maps(x).detach().flatten(2).mT))
    assert all(monitor.verified.values())
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
