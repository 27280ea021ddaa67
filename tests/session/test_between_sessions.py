"""What a monitor carries from one fit, evaluation, copy or loaded state to the next."""

import copy
import gc
import weakref
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch import nn

from tests.models import (
    Model,
    Validated,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._record.log import read_log


class WithAnActivation(Validated):
    """A route from names would miss the activation between its two modules."""

    def embed(self, x):
        return self.projector(self.backbone(x).sin())


def assert_a_test_takes_the_traced_route(monitor, model):
    trainer_with(monitor).test(model, held_out(), verbose=False)
    assert_measured(monitor.history["projector"][-1].metrics, model)


def test_a_fit_without_a_step_keeps_the_routes_of_the_one_before():
    model, monitor = WithAnActivation(), UniformityMonitor(held_out=held_out(), strict=True)
    trainer = trainer_with(monitor, num_sanity_val_steps=1)
    for _ in range(2):
        trainer.fit(model, train_loader(), held_out())
    assert_a_test_takes_the_traced_route(monitor, model)


def test_a_copy_that_is_made_during_the_fit_has_its_record_and_its_routes():
    model, monitor = WithAnActivation(), UniformityMonitor(held_out=held_out(), strict=True)
    copies = []
    copier = L.callbacks.LambdaCallback(
        on_train_end=lambda *_: copies.append(copy.deepcopy(monitor))
    )
    trainer_with(monitor, copier).fit(model, train_loader(), held_out())
    assert (copies[0].baseline, copies[0].verified) == (
        monitor.baseline,
        {"projector": True, "backbone": True},
    )
    assert_a_test_takes_the_traced_route(copies[0], model)


def test_loading_a_state_keeps_what_this_process_verified():
    monitor = UniformityMonitor(strict=True)
    trainer_with(monitor).fit(Model(), train_loader())
    monitor.load_state_dict(monitor.state_dict())
    assert set(monitor.verified.values()) == {True}


def test_a_loaded_baseline_replaces_the_new_one_in_the_log():
    with RepresentationMonitor(Model(), held_out=held_out()) as first:
        state = first.state_dict()
    model = Model()
    nn.init.normal_(model.backbone[0].weight)
    with RepresentationMonitor(model, held_out=held_out(), jsonl="log.jsonl") as monitor:
        monitor.load_state_dict(state)
        monitor.check(0)
    assert read_log(Path("log.jsonl")).baseline == first.baseline


def test_a_lost_check_keeps_none_of_its_callers_tensors():
    failures = []

    def similarity(a, b):
        if failures:
            raise torch.OutOfMemoryError("out of memory")
        return a @ b.T

    def epoch():
        activations = torch.zeros(8)
        assert monitor.check(0) == {}
        return weakref.ref(activations)

    monitor = RepresentationMonitor(Model(), held_out=held_out(), similarity=similarity)
    failures.append(True)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        left = epoch()
    gc.collect()
    assert left() is None


@pytest.mark.filterwarnings("ignore:.*configure_optimizers", "ignore:uniformity_monitor")
def test_a_frozen_layer_that_only_validation_runs_is_measured_at_every_check():
    class Frozen(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.projector = nn.Linear(5, 8).requires_grad_(False)

        def training_step(self, batch):
            pass

        def validation_step(self, batch):
            self.projector(batch[0][:, :5])

        def configure_optimizers(self):
            return None

    monitor = UniformityMonitor()
    trainer_with(monitor, max_epochs=3).fit(Frozen(), loader_of(X[:32]), loader_of(X))
    assert [report.epoch for report in monitor.history["projector"]] == [0, 1, 2]
