"""Each way to set up a Trainer, against values computed directly from the model."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from tests.console import printed
from tests.forms import fit
from tests.models import (
    X2,
    Contrastive,
    Model,
    Stream,
    TwoOptimisers,
    Validated,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from tests.naive import assert_matches
from uniformity_monitor import Report, UniformityMonitor, rules


def steps(monitor, layer="projector"):
    return [report.step for report in monitor.history[layer]]


@pytest.mark.parametrize(
    ("model_class", "cadence", "options", "expected_steps"),
    [
        (Validated, {}, {}, [4, 8]),
        (Validated, {}, {"limit_val_batches": 0}, [4, 8]),
        (Validated, {}, {"val_check_interval": 0.5}, [4, 8]),
        (Validated, {}, {"val_check_interval": 3}, [4, 8]),
        (Validated, {}, {"check_val_every_n_epoch": 2}, [4, 8]),
        (Validated, {}, {"accumulate_grad_batches": 3}, [2, 4]),
        (Validated, {}, {"max_steps": 6}, [4, 6]),
        (Validated, {}, {"fast_dev_run": True}, [1]),
        (Validated, {"every_n_epochs": 2}, {"max_epochs": 4}, [8, 16]),
        (Validated, {"every_n_steps": 2}, {}, [2, 4, 6, 8]),
        (Validated, {"every_n_steps": 2}, {"accumulate_grad_batches": 2}, [2, 4]),
        (TwoOptimisers, {}, {}, [8, 16]),
        (TwoOptimisers, {"every_n_steps": 5}, {}, [6, 10, 16]),
    ],
)
def test_cadence(model_class, cadence, options, expected_steps):
    model, monitor = model_class(), UniformityMonitor(held_out=held_out(), strict=True, **cadence)
    trainer = trainer_with(monitor, **options)
    trainer.fit(model, train_loader(), loader_of(-X))
    assert steps(monitor) == expected_steps
    assert_measured(trainer.callback_metrics, model, prefix="projector/")


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16), ("64-true", torch.float64)],
)
def test_precision(precision, dtype):
    model, monitor = Model(), UniformityMonitor(held_out=held_out(batch_size=90), strict=True)
    trainer_with(monitor, precision=precision).fit(model, train_loader())
    with torch.autocast("cpu", enabled=precision == "bf16-mixed"):
        z, z2 = (model.eval().embed(x.to(dtype)) for x in (X, X2))
    assert z.dtype != torch.float32
    assert_matches(monitor.history["projector"][-1].metrics, z, (z, z2))


def test_the_standalone_package():
    model = type("Standalone", (Contrastive, pl.LightningModule), {})()
    trainer = trainer_with(UniformityMonitor(held_out=held_out(), strict=True), package=pl)
    trainer.fit(model, train_loader())
    assert_measured(trainer.callback_metrics, model, prefix="projector/")


def test_batch_transfer_hooks_are_applied():
    class Shifting(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [view.add_(1) for view in batch]

    model, monitor = Shifting(), UniformityMonitor(held_out=list(held_out()), strict=True)
    trainer_with(monitor).fit(model, train_loader())
    assert_measured(monitor.history["projector"][-1].metrics, model, x=X + 1, x2=X2 + 1)


class SkipsProjector(Model):
    def validation_step(self, batch, batch_idx):
        self.backbone(batch[0])


class Preprocesses(Model):
    def validation_step(self, batch, batch_idx):
        self.embed(batch[0].tanh())


class OnlyItKnowsHow(Model):
    def validation_step(self, batch, batch_idx):
        self.embed(batch[0].repeat(1, 2))


class BothViewsAtOnce(Model):
    def validation_step(self, batch, batch_idx):
        self.embed(torch.cat([batch[1], batch[0]]))


@pytest.mark.parametrize(
    ("model_class", "validation", "options", "x", "x2"),
    [
        (Validated, lambda: loader_of(X), {}, X, None),
        (Validated, lambda: loader_of(X), {"num_sanity_val_steps": 0}, X, None),
        (Validated, lambda: loader_of(X), {"val_check_interval": 0.5}, X, None),
        (Validated, lambda: loader_of(X), {"limit_val_batches": 2}, X[:32], None),
        (
            Validated,
            lambda: loader_of(X),
            {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
            X,
            None,
        ),
        (Validated, lambda: [loader_of(X), loader_of(-X2)], {}, X, None),
        (Validated, lambda: DataLoader(Stream(X), batch_size=16), {}, X, None),
        (SkipsProjector, lambda: loader_of(X), {}, X, None),
        (Preprocesses, lambda: loader_of(X), {}, X.tanh(), None),
        (OnlyItKnowsHow, lambda: loader_of(X[:, :8]), {}, X[:, :8].repeat(1, 2), None),
        (BothViewsAtOnce, held_out, {}, X, X2),
    ],
)
def test_validation_batches(model_class, validation, options, x, x2):
    model, monitor = model_class(), UniformityMonitor(strict=True)
    trainer = trainer_with(monitor, **options)
    trainer.fit(model, train_loader(), validation())
    assert 0 not in steps(monitor), "the sanity check is no check"
    assert_measured(trainer.callback_metrics, model, x=x, x2=x2, prefix="projector/")


def test_listening_and_running_choose_the_same_samples():
    monitors = UniformityMonitor(max_samples=40), UniformityMonitor(held_out=X, max_samples=40)
    trainer_with(*monitors).fit(Validated(), train_loader(), loader_of(X))
    heard, run = monitors[0].history["projector"][-1], monitors[1].history["projector_2"][-1]
    assert heard.n_samples == 40
    assert dict(heard.metrics) == pytest.approx(dict(run.metrics), abs=1e-5)


def test_steps_without_held_out_use_the_validation_loader():
    model, monitor = Validated(), UniformityMonitor(every_n_steps=2, strict=True)
    trainer_with(monitor).fit(model, train_loader(), loader_of(X))
    assert steps(monitor) == [2, 4, 6, 8]
    assert_measured(monitor.history["projector"][-1].metrics, model, x2=None)


@pytest.mark.parametrize(
    ("data", "cadence"),
    [
        (held_out, {}),
        (held_out, {"every_n_steps": 6}),
        (lambda: DataLoader(Stream(X, X2), batch_size=16), {}),
    ],
)
def test_training_batches(data, cadence, capsys):
    model, monitor = Model(), UniformityMonitor(max_samples=40, strict=True, **cadence)
    trainer = trainer_with(monitor)
    trainer.fit(model, data())
    assert [report.n_samples for report in monitor.history["projector_train"]] == [40, 40]
    layers = {key.partition("/")[0] for key in trainer.callback_metrics}
    assert layers == {"projector_train", "backbone_train"}
    assert_measured(trainer.callback_metrics, model, None, X[-40:], X2[-40:], "projector_train/")
    assert "Set held_out=" in printed(capsys)


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("given", [True, False])
def test_evaluation_without_a_fit(stage, given):
    model = Validated()
    monitor = UniformityMonitor(held_out=loader_of(X) if given else None, strict=True)
    evaluate = getattr(trainer_with(monitor), stage)
    (results,) = evaluate(model, loader_of(-X if given else X), verbose=False)
    assert_measured(results, model, x2=None, prefix="projector/")


@pytest.mark.skipif(not hasattr(L.callbacks, "WeightAveraging"), reason="It is new in 2.6.")
@pytest.mark.parametrize("given", [True, False])
def test_weight_averaging_gives_the_same_in_either_order(given):
    histories = []
    for order in (1, -1):
        monitor = UniformityMonitor(held_out=held_out() if given else None, strict=True)
        model, callbacks = Validated(), [monitor, L.callbacks.WeightAveraging()][::order]
        trainer_with(*callbacks).fit(model, train_loader(), loader_of(X))
        histories.append(monitor.history)
    assert histories[0] == histories[1]
    if given:
        model = Validated()
        trainer_with().fit(model, train_loader(), loader_of(X))
    assert_measured(monitor.history["projector"][-1].metrics, model, x2=X2 if given else None)


@pytest.mark.parametrize(
    "options", [{}, {"limit_val_batches": 0}, {"val_check_interval": 0.5}, {"max_epochs": 1}]
)
def test_checkpoints_and_early_stopping_see_fresh_values(options):
    monitor = UniformityMonitor(held_out=held_out())
    best = ModelCheckpoint(monitor="projector/vne", mode="max", save_top_k=-1, filename="{step}")
    callbacks = best, EarlyStopping("projector/vne", mode="max", patience=9), monitor
    trainer = trainer_with(*callbacks, enable_checkpointing=True, **options)
    trainer.fit(Validated(), train_loader(), loader_of(X))
    expected = [report.metrics["vne"] for report in monitor.history["projector"]]
    assert [score.item() for score in best.best_k_models.values()] == pytest.approx(expected)


def test_two_monitors():
    model = Model()
    monitors = [UniformityMonitor(path, held_out=held_out()) for path in ("backbone", None)]
    trainer = trainer_with(*monitors)
    trainer.fit(model, train_loader())
    assert_measured(trainer.callback_metrics, model, model.backbone, prefix="backbone/")
    assert_measured(trainer.callback_metrics, model, prefix="projector/")
    trainer.save_checkpoint("both.ckpt")
    assert len(torch.load("both.ckpt")["callbacks"]) == 2


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return train_loader()

    def val_dataloader(self):
        return loader_of(X)


YAML = """
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  callbacks:
    - class_path: uniformity_monitor.UniformityMonitor
      init_args:
        layers: {head: projector}
        pool: cls
        stop_on_collapse: true
        rules:
          - class_path: uniformity_monitor.rules.Threshold
            init_args: {metric: vne, below: 99, patience: 1}
          - class_path: tests.adapters.lightning.test_trainers.Silent
"""


class Silent:
    name = "silent"

    def __call__(self, history: Sequence[Report]) -> rules.Finding | None:
        return None


def test_lightning_cli(tmp_path, monkeypatch):
    (tmp_path / "fit.yaml").write_text(YAML)
    monkeypatch.setattr("sys.argv", ["train.py"])
    cli = LightningCLI(
        Validated, Data, args=["fit", "--config", "fit.yaml"], seed_everything_default=False
    )
    monitor = cli.trainer.callbacks[0]
    assert_measured(monitor.history["head"][-1].metrics, cli.model, x2=None)
    assert monitor.alerts[-1].rule == rules.Threshold(metric="vne", below=99).name


def test_augmentation_for_training_only_is_not_applied():
    class Augmenting(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [view + 3 for view in batch] if self.trainer.training else batch

    model = Augmenting()
    assert_measured(fit(model)[0], model, prefix="projector/")


@pytest.mark.parametrize(
    "given",
    [
        {"layers": {"a": "projector"}, "labels": False, "pool": {"a": "mean"}},
        {"layers": ["projector"], "pool": "max", "augment": "dropout", "every_n_steps": "auto"},
        {"stop_on_collapse": ["projector"], "similarity": "dot", "jsonl": False, "resume_lr": 0.1},
    ],
)
def test_the_config_that_lightning_cli_saves_loads_again(given, monkeypatch):
    def run(config):
        cli = LightningCLI(Validated, Data, args=["fit", "--config", str(config)])
        return cli.trainer.callbacks[0], Path(cli.trainer.log_dir, "config.yaml")

    monitor = {"class_path": "uniformity_monitor.UniformityMonitor", "init_args": given}
    quiet = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    config = {"seed_everything": 0, "trainer": {**quiet, "callbacks": [monitor]}}
    Path("given.yaml").write_text(json.dumps(config))
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setattr("os.environ", os.environ.copy())
    first, saved = run("given.yaml")
    second, _ = run(saved)
    assert (second._settings, second.history) == (first._settings, first.history)
