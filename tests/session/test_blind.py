"""When checks fail, the monitor says so wherever it would show a verdict."""

import json
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.console import printed
from tests.models import Model, X, assert_measured, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._session import readiness

pytestmark = pytest.mark.filterwarnings("ignore:uniformity_monitor")


def failing_in(epochs, **options):
    def forward(module, x):
        if module.current_epoch in epochs and module.global_step:
            raise KeyError("no such thing")
        return module.embed(x)

    return UniformityMonitor(held_out=X, forward=forward, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "status"), [(range(1, 9), "cannot_judge"), (range(1, 3), "healthy")]
)
def test_lost_checks_are_an_alert_a_status_a_traceback_and_a_count(bad, status, tmp_path, capsys):
    logger = MLFlowLogger(
        tracking_uri=f"sqlite:///{tmp_path}/mlflow.db", artifact_location=str(tmp_path)
    )
    monitor = failing_in(bad, jsonl="log.jsonl")
    trainer_with(monitor, logger=logger, max_epochs=4).fit(Model(), train_loader())
    blind, *recovered = monitor.alerts
    assert (blind.rule, blind.epoch, "KeyError: 'no such thing'" in blind.message) == (
        "blind",
        1,
        True,
    )
    assert [alert.severity for alert in recovered] == ["recovered"] * (status == "healthy")
    assert logger.experiment.get_run(logger.run_id).data.tags["uniformity_monitor.status"] == status

    logged = logger.experiment.get_metric_history(logger.run_id, "projector/vne")
    assert len(logged) == 1 + len(monitor.history["projector"])
    (fault,) = (
        r
        for r in map(json.loads, Path("log.jsonl").read_text().splitlines())
        if r["type"] == "fault"
    )
    assert "in forward" in fault["traceback"]
    lost = 4 - len(monitor.history["projector"])
    assert capsys.readouterr().out.splitlines()[-1].endswith(f"{lost} of 4 checks failed.")


@pytest.mark.parametrize("bad", [range(9), range(1, 9), range(1, 5)])
def test_lost_checks_do_not_use_up_early_stoppings_patience(bad):
    stopper = EarlyStopping("projector/collapsed", patience=2)
    trainer = trainer_with(failing_in(bad), stopper, max_epochs=9)
    trainer.fit(Model(), train_loader())
    # The key is always 0, so it stops at the third check that works.
    assert trainer.current_epoch == (7 if bad.stop == 5 else 9)


def test_a_solver_that_fails_is_tried_again_on_the_cpu(monkeypatch):
    model, solve, calls = Model(), torch.linalg.eigvalsh, []
    monitor = RepresentationMonitor(model, held_out=X, strict=True)

    def fails_once(matrix):
        calls.append(matrix)
        return solve(matrix) if len(calls) > 1 else solve(matrix[:1])

    monkeypatch.setattr(torch.linalg, "eigvalsh", fails_once)
    assert_measured(monitor.check()["projector"].metrics, model, x2=None)


def test_a_check_that_will_not_fit_is_said_at_the_start(monkeypatch, capsys):
    RepresentationMonitor(Model(), held_out=X).check()
    assert "needs about" not in printed(capsys)
    monkeypatch.setattr(readiness, "free_bytes", lambda device: X.nbytes)
    RepresentationMonitor(Model(), held_out=X).check()
    assert "90 embeddings of width 24 needs about" in printed(capsys)


def test_a_strategy_that_cannot_be_served_is_named_and_left_alone(capsys):
    monitor = UniformityMonitor(held_out=X)
    strategy = type("MegatronStrategy", (SingleDeviceStrategy,), {})()
    trainer_with(monitor, strategy=strategy).fit(Model(), train_loader())
    assert monitor.history == {}
    assert "does not serve Megatron" in printed(capsys)


def test_a_key_of_the_users_own_does_not_change_the_cadence():
    class Logging(Model):
        def on_train_epoch_end(self):
            self.log("projector/loss", 1.0)

    monitor = UniformityMonitor(held_out=X, every_n_epochs=2)
    saver = ModelCheckpoint(monitor="projector/loss")
    trainer_with(monitor, saver, max_epochs=4, enable_checkpointing=True).fit(
        Logging(), train_loader()
    )
    assert [report.epoch for report in monitor.history["projector"]] == [1, 3]


@pytest.mark.parametrize(
    ("jsonl", "root"), [("memory://given/run.jsonl", None), (True, "memory://root")]
)
def test_a_remote_log_is_written_through_fsspec(jsonl, root):
    monitor = UniformityMonitor(held_out=X, jsonl=jsonl, strict=True)
    trainer_with(monitor, default_root_dir=root).fit(Model(), train_loader())
    files = fsspec.filesystem("memory")
    (log,) = (path for path in files.find(root or "memory://given") if path.endswith(".jsonl"))
    assert [json.loads(line)["type"] for line in files.cat(log).splitlines()] == [
        "hyperparameters",
        *["baseline"] * 2,
        *["report"] * 4,
    ]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_lost_first_check_does_not_read_as_divergence(mode):
    stopper = EarlyStopping("projector/vne", mode=mode, divergence_threshold=0.1)
    trainer = trainer_with(failing_in(range(9)), stopper, max_epochs=5)
    trainer.fit(Model(), train_loader())
    assert trainer.current_epoch == 5
