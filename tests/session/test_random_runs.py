"""Whatever the model, loader, precision, cadence and fault, training is bit-identical.

Each draw must also have met its fault, and have ended with a check that succeeded.
`HARM_DRAWS=500 pytest` makes more draws.
"""

import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from tests.forms import build
from tests.locate.test_routes import ENCODERS, PROJECTORS
from tests.models import X2, Model, Stream, TwoOptimisers, X, trainer_with
from tests.session.test_no_harm import Augmented, Stateful
from tests.session.test_own_failures import half_precision_backbone, under_autocast
from tests.session.test_state import HABITS, Habitual, Transformed
from tests.session.test_unverified import Healthy
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor.rules._episodes import open_alerts


class WeightedL1(Model):
    def loss(self, batch):
        target = batch[1][:, :12]
        weighted = F.l1_loss(self.embed(batch[0]), target, weight=(target > 0).float())
        return weighted + super().loss(batch)


class TwoBackwardPasses(TwoOptimisers):
    """The second goes through a buffer that each forward pass writes to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(12))

    def embed(self, x):
        self.scale.mul_(0.99)
        return super().embed(x) * self.scale

    def training_step(self, batch, batch_idx):
        z = self.embed(batch[0])
        self.manual_backward(F.pdist(z.float()).neg().exp().mean(), retain_graph=True)
        self.manual_backward((z - batch[1][:, :12]).square().mean())
        for optimiser in self.optimizers():
            optimiser.step()
            optimiser.zero_grad()


class SparseMixing(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", torch.eye(16).roll(1, 0).to_sparse(), persistent=False)

    def embed(self, x):
        with torch.autocast("cpu", enabled=False):
            mixed = torch.sparse.mm(self.mixing, x.float().T).T
        return super().embed(mixed)


class Endless:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneIterator(DataLoader):
    """It keeps a single iterator for all its epochs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self)["batch_sampler"] = Endless(self.batch_sampler)
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


USUAL_MODELS = [
    *(make for name, make in (PROJECTORS | ENCODERS).items() if "compiled" not in name),
    *(lambda habit=habit: Habitual(habit) for habit in HABITS),
    *[Stateful, TwoOptimisers, Healthy] * 3,
]
FRAGILE_MODELS = [
    WeightedL1,
    TwoBackwardPasses,
    SparseMixing,
    lambda: build(half_precision_backbone, under_autocast),
]
LOADERS = [
    lambda: DataLoader(Augmented(), 16, shuffle=True),
    lambda: DataLoader(Augmented(), 16, shuffle=True, generator=torch.Generator()),
    lambda: DataLoader(Transformed(np.random.default_rng(0)), 8, shuffle=True),
    lambda: DataLoader(Stream(X[:48], X2[:48]), 6),
    lambda: OneIterator(Augmented(), 16, shuffle=True),
]
CADENCES = [
    {},
    {"every_n_epochs": 2},
    {"every_n_steps": 1},
    {"every_n_steps": 2},
    {"every_n_steps": "auto"},
]
FAULTS = [None, "the pass", "memory", "the solver", "views", "the disk"]
DRAWS = int(os.environ.get("HARM_DRAWS", 24))


class Fault:
    """Raises at one of the first two calls after training has begun."""

    def __init__(self, model, call):
        self.model, self.calls_left = model, call

    def into(self, work, error):
        def faulty(*arguments):
            if self.model.global_step > 0:
                self.calls_left -= 1
                if self.calls_left == 0:
                    raise error
            return work(*arguments)

        return faulty


def seed_all(number):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(number)


def state_after(model):
    streams = random.random(), np.random.rand(), torch.rand(1)
    return model.state_dict(), streams, [module.training for module in model.modules()]


def assert_the_last_check_succeeded(monitor):
    assert monitor.history
    assert "blind" not in [alert.rule for alert in open_alerts(monitor.alerts)]


def outcome(number, monkeypatch, *, watched):
    draw = random.Random(number)
    seed_all(number)
    # These go round in turn, so that even a few draws meet each.
    fault = FAULTS[number % len(FAULTS)]
    models = USUAL_MODELS if number % 5 < 3 else [FRAGILE_MODELS[number // 5 % 4]]
    model, data = draw.choice(models)(), draw.choice(LOADERS)()
    source = draw.choice(["held out", "shared", "validation", "training"])
    options = {"precision": draw.choice(["32-true", "bf16-mixed"]), "logger": CSVLogger(".")}
    options |= {
        "accumulate_grad_batches": draw.choice([1, 2]) if model.automatic_optimization else 1
    }
    arguments = draw.choice(CADENCES) | {"keep_healthy_checkpoint": draw.random() < 0.2}
    arguments["held_out"] = {"held out": draw.choice(LOADERS)(), "shared": data}.get(source)
    validation = draw.choice(LOADERS)() if source == "validation" else None
    model.validation_step = lambda batch, batch_idx: model.embed(batch[0])

    injected = Fault(model, 1 if fault == "the solver" else draw.randint(1, 2))
    if fault in ("the pass", "memory"):
        error = torch.OutOfMemoryError("full") if fault == "memory" else KeyError("injected")
        arguments["augment"] = injected.into(lambda x: x + torch.randn_like(x), error)
    elif fault == "views":
        arguments["views"] = injected.into(lambda batch: batch[:2], KeyError("injected"))
    elif fault == "the solver" and watched:
        solver = injected.into(torch.linalg.eigvalsh, torch.linalg.LinAlgError("injected"))
        monkeypatch.setattr(torch.linalg, "eigvalsh", solver)
    monitor = UniformityMonitor(**arguments, jsonl=fault == "the disk" and "/dev/full")

    seed_all(number)
    trainer = trainer_with(*[monitor] * watched, max_epochs=4, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data, validation)
    if watched:
        assert_the_last_check_succeeded(monitor)
        failures = [str(each.message) for each in caught if " failed with " in str(each.message)]
        if fault == "the disk":
            assert any("No space left" in failure for failure in failures)
        else:
            assert injected.calls_left <= 0 if fault else not failures
    return state_after(model), trainer.global_step


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(DRAWS))
def test_a_random_run_is_bit_identical(number, monkeypatch):
    expected = outcome(number, monkeypatch, watched=False)
    actual = outcome(number, monkeypatch, watched=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


WRAPPERS = [
    lambda model: model,
    lambda model: torch.compile(model, backend="eager"),
    torch.jit.script,
]


def outcome_of_a_loop(number, *, watched):
    draw = random.Random(number)
    seed_all(number)
    model = nn.Sequential(nn.Linear(16, 24), nn.BatchNorm1d(24), nn.Dropout(), nn.Linear(24, 16))
    data = draw.choice(LOADERS)()
    held_out = draw.choice([data, draw.choice(LOADERS)()])
    monitor = watched and RepresentationMonitor(model, held_out=held_out, strict=True)
    forward, optimiser = WRAPPERS[number % 3](model), torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        for a, b in data:
            optimiser.zero_grad()
            F.l1_loss(forward(a), b, weight=b.abs()).backward()
            optimiser.step()
        if monitor:
            monitor.check(epoch)
    if monitor:
        assert_the_last_check_succeeded(monitor)
    return state_after(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(DRAWS // 4))
def test_a_random_plain_loop_is_bit_identical(number):
    expected = outcome_of_a_loop(number, watched=False)
    torch.testing.assert_close(outcome_of_a_loop(number, watched=True), expected, rtol=0, atol=0)
