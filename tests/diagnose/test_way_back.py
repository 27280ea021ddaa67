"""The healthy checkpoint, `restore`, and what a resumed run tells."""

import errno
import os
import textwrap
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from tests.diagnose import faults
from tests.diagnose.faults import Faulty, fit
from tests.diagnose.test_causes import loop
from tests.models import Model, Validated, X, held_out, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._record.log import read_log
from uniformity_monitor._sinks.tensorboard import last_step_in
from uniformity_monitor.cli import main

KEEP = {"keep_healthy_checkpoint": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*exists", "ignore:You defined a `validation_step`")


def test_restore_gives_the_weights_of_the_kept_check():
    monitor, _ = fit(model := Faulty("rate"), **KEEP)
    monitor.restore(model)
    report = RepresentationMonitor(model, held_out=faults.held_out()).baseline["projector"]
    kept = monitor.history["projector"][torch.load("healthy.ckpt")["epoch"]]
    assert dict(report.metrics) == pytest.approx(dict(kept.metrics), abs=1e-5)
    assert kept.epoch == faults.EPOCH - 1


def test_restore_says_what_it_lacks():
    with pytest.raises(ValueError, match="keep_healthy_checkpoint=True"):
        UniformityMonitor().restore(Model())


def test_the_stops_last_line_runs_in_a_plain_loop():
    monitor = loop(model := Faulty("rate"), tells=True, **KEEP)
    names = {"monitor": monitor, "model": model, "torch": torch}
    groups = [(model.backbone, 1), (model.projector, 1e-4)]
    optimiser = torch.optim.Adam([{"params": m.parameters(), "lr": lr} for m, lr in groups])
    optimiser.step()
    names["optimizer"] = optimiser
    exec(textwrap.dedent(monitor.stop_reason.partition("0.002:\n")[2]), names)
    assert [group["lr"] for group in optimiser.param_groups] == [faults.RATE, 1e-4]
    assert not optimiser.state
    monitor.check(faults.EPOCH)
    assert (monitor.stop_reason, monitor.status) == (None, "healthy")


class Noisy(Model):
    """Its views part by a scripted amount, and it learns nothing."""

    NOISE = (1.55, 1.3, 1.5, 1.49, 2.6, 3, 3.5)

    def __init__(self):
        super().__init__()
        self.backbone, self.projector = torch.nn.Identity(), torch.nn.Linear(64, 64, bias=False)
        torch.nn.init.eye_(self.projector.weight)
        self.register_buffer("noise", torch.tensor(self.NOISE[0]))

    def embed(self, x):
        return self.projector(x[:, :64] + self.noise * x[:, 64:])

    def on_train_batch_end(self, *_):
        self.noise.fill_(self.NOISE[1 + self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def test_a_worse_check_does_not_replace_the_best():
    common, *own = torch.randn(3, 512, 64, generator=torch.Generator().manual_seed(0))
    data = faults.loader_of(*(torch.cat([common, each], 1) for each in own), batch_size=128)
    monitor = UniformityMonitor(held_out=data, strict=True, **KEEP)
    trainer_with(monitor, max_epochs=6).fit(model := Noisy(), data)
    monitor.restore(model)
    assert model.noise == pytest.approx(1.3)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), SystemExit()])
def test_a_failed_or_killed_save_leaves_the_one_before(error):
    class Failing(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)
            if checkpoint["epoch"] >= 1:
                os.truncate(path, 100)
                raise error

    trainer = trainer_with(UniformityMonitor(held_out=X, **KEEP), plugins=[Failing()])
    with (
        pytest.warns(match="No space") if isinstance(error, OSError) else pytest.raises(SystemExit)
    ):
        trainer.fit(Model(), train_loader())
    assert torch.load("healthy.ckpt")["global_step"] == 4
    assert [path.name for path in Path().glob("*healthy*")] == ["healthy.ckpt"]


def test_it_is_whole_under_a_plugin_that_writes_later():
    monitor = UniformityMonitor(held_out=X, strict=True, **KEEP)
    trainer_with(monitor, plugins=[AsyncCheckpointIO()]).fit(Model(), train_loader())
    assert torch.load("healthy.ckpt")["global_step"] == 8


STORY = (
    "Stopped at epoch 8 (step 72), and resumed from epoch 5 (step 48) "
    "at a peak learning rate of 0.002."
)


@pytest.mark.parametrize("log", ["first.jsonl", "another.jsonl"])
def test_the_log_and_the_page_set_the_stopped_attempt_aside(log):
    first, _ = fit(Faulty("rate"), jsonl="first.jsonl", **KEEP)
    assert first.stop_reason.endswith(
        f"resume_lr=0.002)]).fit(model, ..., ckpt_path={os.path.abspath('healthy.ckpt')!r})"
    )
    again = {"resume_lr": 0.002, "every_n_epochs": 5, "trainer": {"max_epochs": 10}}
    monitor, _ = fit(Faulty(), path="healthy.ckpt", jsonl=log, **again, **KEEP)
    logged = read_log(Path(log))
    assert (logged.history, logged.alerts, logged.diagnosis) == (monitor.history, [], None)
    assert [report.epoch for report in logged.history["projector"]] == [0, 1, 2, 3, 4, 5, 9]
    assert CliRunner().invoke(main, ["report", log]).exit_code == 0
    page = Path("report.html").read_text()
    assert STORY in page
    assert "1 run, none collapsed" in page


def test_a_later_test_does_not_write_behind_the_fits_curves():
    def logger():
        return TensorBoardLogger("logs", version=0)

    trainer_with(UniformityMonitor(held_out=X), logger=logger()).fit(Validated(), train_loader())
    assert last_step_in(logger().log_dir) == 7
    trainer = trainer_with(UniformityMonitor(jsonl=False), logger=logger())
    (results,) = trainer.test(Validated(), held_out(), verbose=False)
    assert last_step_in(logger().log_dir) == 8
    assert "projector/vne" in trainer.callback_metrics
    assert "projector/vne" in results


@pytest.mark.slow
def test_checks_that_mlflow_refused_for_a_while_still_reach_its_log(monkeypatch, tmp_path):
    from mlflow import MlflowClient

    log_text, refused = MlflowClient.log_text, []

    def flaky(client, run_id, text, path):
        if '"critical"' in text and not refused:
            refused.append(path)
            raise ConnectionError("500")
        log_text(client, run_id, text, path)

    monkeypatch.setattr(MlflowClient, "log_text", flaky)
    # MLflow keeps one connection for each address, whatever the working directory.
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    logger = MLFlowLogger(tracking_uri=uri)
    options = {"trainer": {"logger": logger, "max_epochs": 10}, "stop_on_collapse": False}
    with pytest.warns(match="500"):
        fit(Faulty("dead"), strict=False, **options)
    arguments = ["report", logger.run_id, "--tracking-uri", uri]
    output = CliRunner().invoke(main, arguments).output
    assert "collapsed" in output
    assert "never reached" not in output
