"""Embeddings that become zero: a collapse under some losses, and the solution under others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import loader_of
from tests.rules.histories import CLASSIFIER, CONTRASTIVE, DOT_PRODUCT, State, after
from uniformity_monitor import RepresentationMonitor

AUTOENCODER = {**CLASSIFIER, "supervised": 0}


def is_stopped(before, now, loss):
    return ("critical", 3) in after(State(20, non_zero=before), State(20, non_zero=now), loss)


@pytest.mark.parametrize("loss", [CONTRASTIVE, DOT_PRODUCT])
@pytest.mark.parametrize(
    ("before", "now", "stops"),
    [(1, 0.34, False), (1, 0.32, True), (0.6, 0.19, True), (0.2, 0.2, False)],
)
def test_a_loss_that_compares_embeddings_needs_a_third_of_those_it_had(before, now, stops, loss):
    assert is_stopped(before, now, loss) == stops


@pytest.mark.parametrize("loss", [CLASSIFIER, AUTOENCODER])
@pytest.mark.parametrize(("now", "stops"), [(0.03, False), (0.009, True)])
def test_a_head_needs_one_embedding_in_a_hundred(now, stops, loss):
    assert is_stopped(1, now, loss) == stops


@pytest.mark.parametrize(("now", "stops"), [(0.11, False), (0.09, True)])
def test_an_unknown_loss_needs_one_in_ten(now, stops):
    assert is_stopped(1, now, {}) == stops


def train(model, data, loss_of, before_epoch=lambda epoch: None):
    held_out = loader_of(*(each[:1024] for each in data), batch_size=256)
    monitor = RepresentationMonitor(
        model, "encoder", held_out=held_out, stop_on_collapse=True, strict=True
    )
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(12):
        before_epoch(epoch)
        for batch in loader_of(*(each[1024:] for each in data), batch_size=128):
            optimiser.zero_grad()
            loss_of(*batch).backward()
            optimiser.step()
        if monitor.check(epoch) and monitor.stop_reason:
            break
    return monitor


def zero_share(monitor):
    return monitor.history["encoder"][-1].metrics["zero_rows"] / 1024


def with_a_head(width, outputs):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.encoder = nn.Sequential(nn.Linear(16, width), nn.ReLU())
    model.head = nn.Linear(width, outputs)
    return model


def test_a_sparse_autoencoder_of_mostly_empty_signals_is_not_stopped():
    model = with_a_head(32, 16)
    signal = torch.rand(4096, 16) * (torch.rand(4096, 16) < 0.015)
    x = 4 * signal + 0.01 * torch.randn(4096, 16)

    def loss_of(x):
        code = model.encoder(x)
        return (model.head(code) - x).square().sum(1).mean() + 0.1 * code.sum(1).mean()

    monitor = train(model, [x], loss_of)
    assert zero_share(monitor) > 0.7
    assert loss_of(x) < x.square().sum(1).mean() / 3
    assert monitor.stop_reason is None


def test_a_classifier_may_send_all_but_its_rare_classes_to_zero():
    model = with_a_head(32, 9)
    y = torch.randint(1, 9, (4096,)) * (torch.rand(4096) < 0.06)
    x = 4 * F.one_hot(y, 16) * (y[:, None] > 0) + 0.05 * torch.randn(4096, 16)
    with torch.no_grad():
        model.head.bias[0] = 8

    def loss_of(x, y):
        code = model.encoder(x)
        return F.cross_entropy(model.head(code), y) + 0.02 * code.sum(1).mean()

    monitor = train(model, [x, y], loss_of)
    assert zero_share(monitor) > 0.9
    assert (model(x).argmax(1) == y).float().mean() > 0.99
    assert monitor.stop_reason is None


def test_a_contrastive_run_whose_units_die_is_stopped():
    model = with_a_head(32, 1)
    del model.head
    x = torch.randn(4096, 16)

    def loss_of(x):
        a, b = (F.normalize(model.encoder(x + 0.1 * torch.randn_like(x))) for _ in range(2))
        return F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))

    def kill_units(epoch):
        if epoch == 6:
            linear = model.encoder[0].requires_grad_(False)
            linear.bias -= linear(x).amax(1).quantile(0.8)
            model.encoder.register_forward_hook(lambda module, _, z: z.requires_grad_())

    monitor = train(model, [x], loss_of, kill_units)
    assert 0.7 < zero_share(monitor) < 0.9
    assert "the share that is not zero" in monitor.stop_reason
    assert monitor.history["encoder"][-1].epoch == 8
