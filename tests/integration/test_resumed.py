"""A run that was stopped and resumed, as the dashboards' own servers and files tell it."""

import json
import time
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from mlflow import MlflowClient

from tests.diagnose.faults import Faulty, fit
from tests.diagnose.test_way_back import STORY
from tests.integration.offline_wandb import finished_run
from tests.integration.test_dashboards import mlflow_server, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*exists", "ignore:There is a wandb run")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its second attempt ends before the step at which the first was stopped."""
    folder = tmp_path_factory.mktemp("resumed")
    with mlflow_server(folder) as mlflow:
        run_id = MLFlowLogger("resumed", tracking_uri=mlflow.url).run_id

        def attempt(model, epochs, **settings):
            loggers = [
                TensorBoardLogger(folder / "events", name="", version="run"),
                MLFlowLogger("resumed", tracking_uri=mlflow.url, run_id=run_id),
                WandbLogger(save_dir=folder, offline=True),
            ]
            trainer = {"logger": loggers, "max_epochs": epochs, "default_root_dir": folder}
            return fit(model, trainer=trainer, keep_healthy_checkpoint=True, **settings)[0]

        first = attempt(Faulty("rate"), 16)
        client = MlflowClient(mlflow.url)
        stopped = client.get_run(run_id).data.tags
        path = folder / "events" / "run" / "healthy.ckpt"
        second = attempt(Faulty(), 8, path=path, resume_lr=first.diagnosis.safe_rate)
        wandb = finished_run()
        with serving(folder, "tensorboard.main", "--logdir", "events") as board:
            ranks = [report.metrics["vne"] for report in second.history["projector"]]
            yield SimpleNamespace(**locals())


def from_tensorboard(run, plugin, tag):
    for _ in range(100):
        query = urlencode({"run": "run", "tag": tag, "markdown": "false"})
        try:
            with urlopen(f"{run.board.url}/data/plugin/{plugin}?{query}") as answer:
                if found := json.load(answer):
                    return found
        except HTTPError:
            pass
        time.sleep(0.3)
    raise AssertionError(f"TensorBoard has no {tag}.")


def test_tensorboard(run):
    story = from_tensorboard(run, "text/text", "uniformity_monitor/story/text_summary")[-1]["text"]
    assert STORY in story
    assert "Now: No collapse detected." in story
    for tag in ("uniformity_monitor/stop_reason", "projector/alerts"):
        (entry,) = from_tensorboard(run, "text/text", f"{tag}/text_summary")
        assert STORY in entry["text"]
    curve = from_tensorboard(run, "scalars/scalars", "projector/vne")
    assert curve[-1][1:] == [63, pytest.approx(run.ranks[-1])]
    assert min(value for _, step, value in curve if step > 47) > 0.9 * run.ranks[5]
    assert from_tensorboard(run, "images/images", "projector/diagnosis")


def test_mlflow(run):
    assert "Cause: the learning rate rose" in run.stopped["uniformity_monitor.cause"]
    assert "The learning rate rose" in run.stopped["mlflow.note.content"]
    data = run.client.get_run(run.run_id).data
    own = {key.partition(".")[2]: v for key, v in data.tags.items() if key.startswith("uniformity")}
    assert not own.keys() & {"first_alert", "stop_reason", "cause"}
    assert (own["status"], STORY in own["story"]) == ("healthy", True)
    assert STORY in data.tags["mlflow.note.content"]
    assert data.metrics["projector/vne"] == pytest.approx(run.ranks[-1])
    assert data.metrics["projector/collapsed"] == 0
    clean = run.client.get_metric_history(run.run_id, "attempt_2/projector/vne")
    assert {point.step: point.value for point in clean} == dict(
        zip((55, 63), run.ranks[6:], strict=True)
    )


def test_wandb(run):
    summary = run.wandb.summary
    assert (summary["uniformity_monitor.status"], STORY in summary["uniformity_monitor.story"]) == (
        "healthy",
        True,
    )
    assert not {"uniformity_monitor.first_alert", "uniformity_monitor.stop_reason"} & summary.keys()
    assert "[went back]" in summary["uniformity_monitor.alerts.projector"]
    assert any("Cause: the learning rate rose" in alert.text for alert in run.wandb.alerts)
