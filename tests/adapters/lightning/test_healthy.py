"""The healthy checkpoint is saved with the epoch ended, and the Trainer is left as it is."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from tests.forms import Lambda, build
from tests.models import (
    Collapsing,
    Model,
    X,
    train_loader,
    trainer_with,
)
from uniformity_monitor import UniformityMonitor

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")


def test_the_healthy_checkpoint_has_the_models_own_end_of_epoch():
    class Counting(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("epochs_ended", torch.tensor(0))

        def on_train_epoch_end(self):
            self.epochs_ended += 1

    monitor = UniformityMonitor(held_out=X, keep_healthy_checkpoint=True)
    trainer = trainer_with(monitor)
    trainer.fit(Counting(), train_loader())
    assert torch.load("healthy.ckpt")["state_dict"]["epochs_ended"] == 2
    assert trainer.callbacks == [monitor]


def test_the_trainer_keeps_its_callbacks_and_can_be_copied():
    seen = []

    def look(trainer, model):
        seen.append((len(copy.deepcopy(trainer).callbacks), trainer.checkpoint_callback))

    monitor = UniformityMonitor(held_out=X, keep_healthy_checkpoint=True)
    model = Model()
    model.on_train_epoch_start = lambda: look(model.trainer, model)
    trainer_with(monitor).fit(model, train_loader())
    assert seen == [(1, None)] * 2


@pytest.mark.parametrize("deferred", [False, True])
def test_a_resume_from_it_equals_an_unbroken_run(deferred):
    def run(epochs, stop_at=None, **options):
        def start(trainer, model, *_):
            if trainer.global_step == stop_at:
                raise InterruptedError
            torch.manual_seed(trainer.global_step)

        hooks = {"on_train_epoch_end": lambda *_: None} if deferred else {}
        monitor, model = UniformityMonitor(held_out=X, keep_healthy_checkpoint=True), Model()
        later = LambdaCallback(on_train_batch_start=start, **hooks)
        trainer_with(monitor, later, max_epochs=epochs).fit(model, train_loader(), **options)
        return monitor.history

    unbroken = run(4)
    with pytest.raises(InterruptedError):
        run(4, stop_at=9)
    assert run(4, ckpt_path="healthy.ckpt") == unbroken


def narrowing(spreads):
    """Gives the held-out rows about these spreads, one an epoch."""
    model = build(
        lambda: {"projector": Lambda(lambda z: z + model.shift, nn.Linear(16, 16))},
        lambda m, x: m.projector(x),
    )
    nn.init.eye_(model.projector.inner.weight)
    nn.init.zeros_(model.projector.inner.bias)
    model.register_buffer("shift", torch.tensor(0.0))
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0)
    model.on_train_epoch_start = lambda: model.shift.fill_(
        (1 / spreads[model.current_epoch] - 1) ** 0.5
    )
    return model


def test_weights_that_have_begun_to_slip_are_not_kept():
    monitor = UniformityMonitor(held_out=X, keep_healthy_checkpoint=True, strict=True)
    trainer_with(monitor, max_epochs=3).fit(narrowing([0.96, 0.71, 0.27]), train_loader())
    assert torch.load("healthy.ckpt")["epoch"] == 0
    assert torch.load("healthy.ckpt")["global_step"] == 4


def test_constant_output_is_not_kept_however_few_its_rows():
    model = Collapsing(bad=range(9))
    trainer_with(UniformityMonitor(held_out=X[:16], keep_healthy_checkpoint=True)).fit(
        model, train_loader()
    )
    assert not Path("healthy.ckpt").exists()
