"""When checks are made, beside validation loops and other callbacks."""

from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests.console import printed
from tests.models import (
    X2,
    Collapsing,
    Model,
    Validated,
    X,
    assert_measured,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import UniformityMonitor
from uniformity_monitor._record.log import read_log

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")


def epochs(monitor):
    return [report.epoch for report in monitor.history["projector"]]


def test_a_reloaded_validation_loader_is_followed():
    class Reloading(Model):
        def val_dataloader(self):
            return loader_of(X2 if self.current_epoch else X[:40])

        def validation_step(self, batch, batch_idx):
            pass

    model, monitor = Reloading(), UniformityMonitor(strict=True)
    trainer_with(monitor, reload_dataloaders_every_n_epochs=1).fit(model, train_loader())
    assert_measured(monitor.history["projector"][-1].metrics, model, x=X2, x2=None)


def test_a_due_epoch_without_validation_is_checked_at_the_next_one():
    monitor = UniformityMonitor(every_n_epochs=3)
    trainer = trainer_with(monitor, check_val_every_n_epoch=2, max_epochs=8)
    trainer.fit(Validated(), train_loader(), loader_of(X))
    assert epochs(monitor) == [3, 5]


@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        (lambda: EarlyStopping("projector/vne", mode="max", patience=9), [0, 1, 2, 3, 4, 5]),
        (lambda: ModelCheckpoint(monitor="projector/vne", every_n_epochs=3), [2, 5]),
    ],
)
def test_a_callback_never_acts_on_a_stale_value(reader, expected):
    monitor = UniformityMonitor(held_out=X, every_n_epochs=3)
    trainer = trainer_with(monitor, reader(), max_epochs=6, enable_checkpointing=True)
    trainer.fit(Model(), train_loader())
    assert epochs(monitor) == expected


@pytest.mark.parametrize("reader", [EarlyStopping, ModelCheckpoint])
@pytest.mark.parametrize(("metric", "is_told"), [("vne", True), ("uniformity", False)])
def test_a_callback_that_seeks_the_worse_end_is_pointed_out(reader, metric, is_told, capsys):
    callbacks = UniformityMonitor(held_out=X, strict=True), reader(monitor=f"projector/{metric}")
    trainer_with(*callbacks, enable_checkpointing=True).fit(Model(), train_loader())
    note = f"{reader.__name__} seeks the lowest projector/{metric}"
    assert printed(capsys).count(note) == is_told


def test_testing_an_earlier_checkpoint_keeps_the_fits_findings():
    monitor = UniformityMonitor(held_out=X, stop_on_collapse=True, jsonl="log.jsonl")
    best = ModelCheckpoint(monitor="projector/vne", mode="max")
    model, trainer = (
        Collapsing(),
        trainer_with(monitor, best, max_epochs=30, enable_checkpointing=True),
    )
    trainer.fit(model, train_loader())
    found = epochs(monitor), list(monitor.alerts), monitor.stop_reason
    trainer.test(model, loader_of(X), ckpt_path="best", verbose=False)
    assert found[2] is not None
    assert (epochs(monitor), monitor.alerts, monitor.stop_reason) == ([*found[0], None], *found[1:])
    log = read_log(Path("log.jsonl"))
    assert (log.history, log.stop_reason) == (monitor.history, monitor.stop_reason)
