"""Whatever the model, loader, precision, cadence and fault, training is bit-identical.

`HARM_DRAWS=500 pytest` makes more draws.
"""

import os
import random

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from tests.capture.locate.test_routes import ENCODERS, PROJECTORS
from tests.engine.test_no_harm import Augmented, Stateful
from tests.engine.test_state import HABITS, Habitual, Transformed
from tests.engine.test_unverified import Healthy
from tests.models import X2, Stream, TwoOptimisers, X, trainer_with
from uniformity_monitor import UniformityMonitor

MODELS = [
    *(make for name, make in (PROJECTORS | ENCODERS).items() if "compiled" not in name),
    *(lambda habit=habit: Habitual(habit) for habit in HABITS),
    *[Stateful, TwoOptimisers, Healthy] * 3,
]
LOADERS = [
    lambda: DataLoader(Augmented(), 16, shuffle=True),
    lambda: DataLoader(Augmented(), 16, shuffle=True, generator=torch.Generator()),
    lambda: DataLoader(Transformed(np.random.default_rng(0)), 8, shuffle=True),
    lambda: DataLoader(Stream(X[:48], X2[:48]), 6),
]
CADENCES = [
    {},
    {"every_n_epochs": 2},
    {"every_n_steps": 1},
    {"every_n_steps": 2},
    {"every_n_steps": "auto"},
]
FAULTS = [None, "the pass", "memory", "the solver", "views", "the disk"]


def now_and_then(error, period, work, armed):
    """`work`, but once training has begun it raises at every few calls."""
    calls = []

    def sometimes(*arguments):
        calls.extend([None] * armed())
        if calls and len(calls) % period == 0:
            raise error
        return work(*arguments)

    return sometimes


def outcome(number, monkeypatch, *, watched):
    draw = random.Random(number)
    model, data = draw.choice(MODELS)(), draw.choice(LOADERS)()
    source, fault, period = (
        draw.choice(["held out", "shared", "validation", "training"]),
        draw.choice(FAULTS),
        draw.randint(1, 7),
    )
    options = {"precision": draw.choice(["32-true", "bf16-mixed"]), "logger": CSVLogger(".")}
    options |= {
        "accumulate_grad_batches": draw.choice([1, 2]) if model.automatic_optimization else 1
    }
    arguments = draw.choice(CADENCES) | {"keep_healthy_checkpoint": draw.random() < 0.2}
    arguments["held_out"] = {"held out": draw.choice(LOADERS)(), "shared": data}.get(source)
    validation = draw.choice(LOADERS)() if source == "validation" else None
    model.validation_step = lambda batch, batch_idx: model.embed(batch[0])

    def armed():
        return model.global_step > 0

    if fault in ("the pass", "memory"):
        error = torch.OutOfMemoryError("full") if fault == "memory" else KeyError("injected")
        arguments["augment"] = now_and_then(error, period, lambda x: x + torch.randn_like(x), armed)
    elif fault == "views":
        arguments["views"] = now_and_then(KeyError("injected"), period, lambda b: b[:2], armed)
    elif fault == "the solver" and watched:
        solver = now_and_then(
            torch.linalg.LinAlgError("injected"), period, torch.linalg.eigvalsh, armed
        )
        monkeypatch.setattr(torch.linalg, "eigvalsh", solver)
    monitor = UniformityMonitor(**arguments, jsonl=fault == "the disk" and "/dev/full")

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(number)
    trainer = trainer_with(*[monitor] * watched, **options)
    trainer.fit(model, data, validation)
    assert not watched or fault or monitor.history
    streams = random.random(), np.random.rand(), torch.rand(1), trainer.global_step
    return model.state_dict(), streams, [module.training for module in model.modules()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(int(os.environ.get("HARM_DRAWS", 24))))
def test_a_random_run_is_bit_identical(number, monkeypatch):
    expected = outcome(number, monkeypatch, watched=False)
    actual = outcome(number, monkeypatch, watched=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
