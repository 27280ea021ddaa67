"""Habits of real training code that could mislead the monitor, or that it could disturb."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

from tests.models import (
    X2,
    Collapsing,
    Model,
    Validated,
    X,
    assert_measured,
    backbone,
    head,
    held_out,
    loader_of,
    rows,
    train_loader,
    trainer_with,
)
from tests.test_model_forms import Lambda, as_tokens, build, chain, fit
from uniformity_monitor import UniformityMonitor, analyze, rules
from uniformity_monitor.sinks.jsonl import read_log

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")


def epochs(monitor):
    return [report.epoch for report in monitor.history["projector"]]


def test_each_tower_feeds_its_own_head():
    names = {"rna_encoder": backbone, "atac_encoder": backbone, "rna_head": head, "atac_head": head}
    model = build(
        lambda: {name: part() for name, part in names.items()},
        lambda m, x: m.atac_head(m.atac_encoder(x)),
    )
    assert_measured(fit(model, layers="atac_head")[0], model, prefix="atac_head/")


def test_a_backbones_own_head_is_not_the_projector():
    def parts():
        encoder = nn.Sequential()
        encoder.body, encoder.head = backbone(), nn.Linear(24, 24)
        return {"encoder": encoder, "proj": head()}

    model = build(parts, lambda m, x: m.proj(m.encoder(x)))
    assert_measured(fit(model)[0], model, prefix="projector/")


def test_a_named_pooling_takes_the_tokens_and_is_called_a_guess(capsys):
    def outputs(h):
        return {"last_hidden_state": as_tokens(h), "pooler_output": as_tokens(h)[:, 1]}

    projector = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5))
    model = build(
        lambda: {"encoder": Lambda(outputs, backbone()), "projector": projector},
        lambda m, x: m.projector(m.encoder(x)["last_hidden_state"][:, 0]),
    )
    assert_measured(fit(model, pool="cls")[0], model, prefix="projector/")
    assert "a guess: set forward=" in capsys.readouterr().out


def test_modules_that_are_added_or_replaced_later():
    class Changing(Model):
        def on_fit_start(self):
            self.teacher_backbone, self.teacher_head = backbone(), head()

        def on_train_epoch_start(self):
            self.projector = head()

    model = Changing()
    trainer = trainer_with(UniformityMonitor(["projector", "teacher_head"], held_out=held_out()))
    trainer.fit(model, train_loader())
    assert_measured(trainer.callback_metrics, model, prefix="projector/")


def test_what_forward_logs_is_not_fed_by_the_monitor():
    def forward(m, x):
        m.log("input", x.mean(), on_step=True, on_epoch=True, batch_size=len(x))
        return chain(m, x)

    logged = []
    for monitors in ([], [UniformityMonitor(held_out=X + 5, strict=True)]):
        trainer = trainer_with(*monitors)
        model = build(lambda: {"backbone": backbone(), "projector": head()}, forward, forward)
        trainer.fit(model, train_loader())
        logged.append({k: v for k, v in trainer.callback_metrics.items() if "input" in k})
    assert logged[0] == logged[1] != {}


def test_augmentation_for_training_only_is_not_applied():
    class Augmenting(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [view + 3 for view in batch] if self.trainer.training else batch

    model = Augmenting()
    assert_measured(fit(model)[0], model, prefix="projector/")


def test_a_samplers_own_generator_is_put_back():
    class Shuffling(Sampler):
        def __init__(self):
            self.generator_of_mine = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.generator_of_mine.permutation(len(X)).tolist())

    sampler = Shuffling()
    fit(Model(), DataLoader(TensorDataset(X), 16, sampler=sampler))
    assert list(sampler) == list(Shuffling())


def test_a_dict_of_training_loaders_is_not_two_views():
    loaders = {"labelled": loader_of(X), "unlabelled": loader_of(X2)}
    with pytest.raises(ValueError, match=r"labelled, unlabelled.*views="):
        trainer_with(UniformityMonitor()).fit(Model(), loaders)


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


def test_a_smaller_sample_after_a_resume_is_no_fall_in_rank():
    z = rows(512, width=512)
    history = [analyze(z)] * 25 + [analyze(z[:48])] * 10
    assert rules.replay(history) == []


def test_importing_the_callback_keeps_the_users_log_settings():
    program = (
        "import lightning; from lightning_utilities.core import rank_zero; before = rank_zero.log;"
        "from uniformity_monitor import UniformityMonitor; assert rank_zero.log is before"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
