"""A step that augments its one view into a pair gives a check the same kind of pair."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.console import printed
from tests.locate.loops import (
    alignment,
    in_a_plain_loop,
    in_a_transformers_trainer,
    in_lightning,
    reciprocal_rank,
)
from tests.locate.steps import Net, contrast, mlp
from tests.models import Validated, loader_of, rows, trainer_with
from tests.naive import assert_matches_one_view
from uniformity_monitor import UniformityMonitor, analyze

X = rows(500, seed=1)
TRAIN = [{"x": X[:20]}, {"x": X[20:40]}]
HELD_OUT = [{"x": part} for part in X.split(144)]


def noisy(x):
    return x + 0.5 * torch.randn_like(x)


def masked(x):
    return x * (torch.rand(x.shape) > 0.3)


def corrupted(x):
    """As in SCARF, some features are taken from other samples."""
    donors = x.gather(0, torch.randint(len(x), x.shape))
    return torch.where(torch.rand_like(x) < 0.3, donors, x)


def swapped(x):
    return torch.where(torch.rand_like(x) < 0.3, x[torch.randperm(len(x))], x)


def written_to(x):
    x = x.clone()
    x[torch.rand_like(x) < 0.3] = 0
    return x


class InTrainMode(nn.Module):
    def forward(self, x):
        return noisy(x) if self.training else x


class ByPython(nn.Module):
    """Scales each feature of each sample by a number from NumPy, whatever the mode."""

    def forward(self, x):
        return x * torch.from_numpy(np.random.uniform(0.2, 1.8, x.shape)).float()


class Augmenting(nn.Module):
    """An encoder that augments in its own `forward`."""

    def __init__(self):
        super().__init__()
        self.net = mlp(16, 12)

    def forward(self, x):
        return self.net(noisy(x) if self.training else x)


def twice(augment):
    return lambda m, b: contrast(*(m.encoder(augment(b["x"])) for _ in range(2)))


def by_module(m, b):
    return contrast(*(m.encoder(m.augment(b["x"])) for _ in range(2)))


def itself(x):
    return x


def net(**parts):
    torch.manual_seed(0)
    return Net(**{"encoder": mlp(16, 12), **parts})


@torch.no_grad()
def assert_pairs_like(monitor, embed, first, second):
    """The clean view is measured, and the pair is as close as an independent draw of it."""
    metrics = monitor.history["projector"][-1].metrics
    assert metrics["spread"] == pytest.approx(analyze(embed(X)).metrics["spread"], abs=1e-5)
    torch.manual_seed(7)
    pairs = [(embed(first(X)), embed(second(X))) for _ in range(4)]
    assert metrics["alignment"] == pytest.approx(np.mean([alignment(*p) for p in pairs]), rel=0.15)
    expected = np.mean([reciprocal_rank(*pair) for pair in pairs])
    assert metrics["view_retrieval"] == pytest.approx(expected, abs=0.06)
    assert monitor.baseline["projector"].metrics["alignment"] == metrics["alignment"]


STEPS = {
    "noise": (twice(noisy), noisy, noisy),
    "a mask": (twice(masked), masked, masked),
    "a mask that is written in place": (twice(written_to), written_to, written_to),
    "dropout of the input": (
        twice(lambda x: F.dropout(x, 0.3)),
        *[lambda x: F.dropout(x, 0.3)] * 2,
    ),
    "features of other samples": (twice(corrupted), corrupted, corrupted),
    "one clean copy": (
        lambda m, b: contrast(m.encoder(b["x"]), m.encoder(swapped(b["x"]))),
        itself,
        swapped,
    ),
    "copies that are joined": (
        lambda m, b: contrast(*m.encoder(torch.cat([noisy(b["x"]), masked(b["x"])])).chunk(2)),
        noisy,
        masked,
    ),
    "repeated rows": (
        lambda m, b: contrast(
            (z := m.encoder(noisy(b["x"].repeat_interleave(2, 0))))[::2], z[1::2]
        ),
        noisy,
        noisy,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", STEPS)
def test_operations_in_the_step(case, capsys):
    model, (loss, *copies) = net(), STEPS[case]
    monitor = in_lightning(model, loss, TRAIN, HELD_OUT)
    assert_pairs_like(monitor, model.encoder, *copies)
    assert "2 copies for alignment, augmented as in training." in printed(capsys)


def test_a_fixed_scaling_is_applied_once():
    model = net()
    monitor = in_lightning(model, twice(lambda x: noisy(x) / 3), TRAIN, HELD_OUT)
    assert_pairs_like(monitor, lambda x: model.encoder(x / 3), noisy, noisy)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [in_lightning, in_a_plain_loop, in_a_transformers_trainer])
@pytest.mark.parametrize("module", [InTrainMode, ByPython])
def test_an_augmenting_module_is_called_again(module, loop, capsys):
    model = net(augment=module())
    monitor = loop(model, by_module, TRAIN, HELD_OUT)
    assert_pairs_like(monitor, model.encoder, module(), module())
    assert "augmented as in training." in printed(capsys)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [in_lightning, in_a_plain_loop])
@pytest.mark.parametrize("encoder", [Augmenting, lambda: nn.Sequential(InTrainMode(), mlp(16, 12))])
def test_an_encoder_that_augments_in_train_mode(encoder, loop):
    model = net(encoder=encoder())
    monitor = loop(model, twice(itself), TRAIN, HELD_OUT)
    assert_pairs_like(monitor, model.encoder.eval(), noisy, noisy)


def test_the_second_copy_may_go_to_a_teacher():
    model = net(teacher=mlp(16, 12).requires_grad_(False), predictor=nn.Linear(12, 12))

    def loss(m, b):
        predicted = m.predictor(m.encoder(noisy(b["x"])))
        return -F.cosine_similarity(predicted, m.teacher(masked(b["x"]))).mean()

    assert_pairs_like(in_lightning(model, loss, TRAIN, HELD_OUT), model.encoder, noisy, masked)


def test_what_python_drew_in_the_step_is_repeated_and_said(capsys):
    model, scales = net(), []

    def scaled(x):
        scales.append(torch.tensor([random.uniform(0.5, 1.5) for _ in range(16)]))
        return x * scales[-1]

    metrics = in_lightning(model, twice(scaled), TRAIN, HELD_OUT).history["projector"][-1].metrics
    pair = (model.encoder(X * scale).detach() for scale in scales[:2])
    assert metrics["alignment"] == pytest.approx(alignment(*pair), abs=1e-5)
    assert len(scales) == 2 * len(TRAIN)
    assert "what plain Python drew" in printed(capsys)


class OnlyOnTrainingBatches(nn.Module):
    def forward(self, x):
        if self.training and not any(torch.equal(x, batch["x"]) for batch in TRAIN):
            raise ValueError
        return noisy(x) if self.training else x


NO_PAIRS = {
    "one augmented pass": lambda m, b: torch.pdist(m.encoder(noisy(b["x"]))).neg().exp().mean(),
    "a corrupted negative": lambda m, b: F.cosine_similarity(
        m.encoder(b["x"]), m.encoder(noisy(b["x"]))
    ).mean(),
    "an augmentation that fails": by_module,
}


@pytest.mark.parametrize("case", NO_PAIRS)
def test_without_a_pair_the_clean_view_is_measured(case, capsys):
    model = net(augment=OnlyOnTrainingBatches())
    metrics = in_lightning(model, NO_PAIRS[case], TRAIN, HELD_OUT).history["projector"][-1].metrics
    assert "alignment" not in metrics
    expected = analyze(model.encoder(X).detach()).metrics["spread"]
    assert metrics["spread"] == pytest.approx(expected, abs=1e-5)
    assert ("set augment=" in printed(capsys)) == (case == "an augmentation that fails")


def test_every_check_has_the_same_draws():
    monitor = in_lightning(net(augment=ByPython()), by_module, TRAIN, HELD_OUT, checks=3)
    assert len({report.metrics["alignment"] for report in monitor.history["projector"]}) == 1
    assert len(monitor.history["projector"]) == 3


def test_training_is_bit_identical():
    def trained(held_out):
        random.seed(0), np.random.seed(0)
        model, generator = net(augment=ByPython()), torch.Generator().manual_seed(0)

        def loss(m, b):
            copies = (m.augment(b["x"]) + torch.randn(20, 16, generator=generator) for _ in "ab")
            return contrast(*map(m.encoder, map(masked, copies)))

        monitor = in_lightning(model, loss, TRAIN, held_out, rate=0.1, checks=3)
        assert monitor is None or "view_retrieval" in monitor.history["projector"][-1].metrics
        return model.state_dict()

    torch.testing.assert_close(trained(HELD_OUT), trained(None), rtol=0, atol=0)


def test_a_validation_loop_gives_way_to_a_pass_with_copies():
    class Validating(Validated):
        def loss(self, batch):
            return super().loss([noisy(batch[0]), noisy(batch[0])])

    model, monitor = Validating(), UniformityMonitor(strict=True)
    trainer_with(monitor).fit(model, loader_of(X[:32]), loader_of(X[:64]))
    assert all("view_retrieval" in report.metrics for report in monitor.history["projector"])
    assert_matches_one_view(
        monitor.history["projector"][-1].metrics, model.eval().embed(X[:64]).detach()
    )
