"""Real fits, read back from a real event file and a real MLflow store."""

import io
import re
import threading
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from mlflow import MlflowClient
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tests.console import printed
from tests.models import (
    Collapsing,
    Model,
    TwoOptimisers,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._embed import passes
from uniformity_monitor._record.log import read_log
from uniformity_monitor._sinks import publisher
from uniformity_monitor.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def events_in(folder):
    return EventAccumulator(str(folder), size_guidance={"images": 0, "tensors": 0}).Reload()


def is_a_picture(file):
    return np.asarray(Image.open(file).convert("L")).std() > 10


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    uri = f"sqlite:///{folder / 'mlflow.db'}"
    MlflowClient(uri).create_experiment("tests", (folder / "artifacts").as_uri())
    return uri


def test_a_stopped_run_in_both_dashboards(store):
    model = Collapsing()
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True, strict=True)
    board, flow = TensorBoardLogger("logs"), MLFlowLogger("tests", tracking_uri=store)
    trainer_with(monitor, logger=[board, flow], max_epochs=30).fit(model, train_loader())
    reports = monitor.history["projector"]
    steps = [report.step - 1 for report in reports]
    events, client = events_in(board.log_dir), MlflowClient(store)

    for name in ("uniformity", "wasserstein", "alignment", "vne", "effective_rank"):
        expected = pytest.approx(
            [report.metrics[name] for report in [monitor.baseline["projector"], *reports]], abs=1e-6
        )
        for series in (
            events.Scalars(f"projector/{name}"),
            client.get_metric_history(flow.run_id, f"projector/{name}"),
        ):
            assert [point.value for point in series] == expected
            assert [point.step for point in series] == [0, *steps]
    collapsed = [point.value for point in events.Scalars("projector/collapsed")]
    assert collapsed == [0] * len(steps) + [1]

    pictures = events.Images("projector/spectrum")
    assert [picture.step for picture in pictures] == steps
    assert all(is_a_picture(io.BytesIO(picture.encoded_image_string)) for picture in pictures)
    assert events.Images("projector/summary")[-1].step == steps[-1]
    text = b"".join(
        event.tensor_proto.string_val[0]
        for tag in events.Tags()["tensors"]
        for event in events.Tensors(tag)
    )
    assert b"last healthy check" in text

    run = client.get_run(flow.run_id)
    assert run.data.tags["uniformity_monitor.stop_reason"] == monitor.stop_reason
    files = Path(run.info.artifact_uri.removeprefix("file://"), "images").glob("*.png")
    spectra = {
        int(found[1]): file
        for file in files
        if (found := re.search(r"spectrum\Wstep\W(\d+)", file.name))
    }
    assert sorted(spectra) == [0, *steps], "MLflow opens on step 0"
    assert all(map(is_a_picture, spectra.values()))
    assert read_log(Path(board.log_dir, "uniformity_monitor.jsonl")).history == monitor.history


@pytest.mark.slow
def test_one_verdict_through_a_stop_a_test_and_a_resume(store, capsys):
    def run(monitor, run_id=None, **options):
        logger = MLFlowLogger("tests", tracking_uri=store, run_id=run_id)
        return trainer_with(monitor, logger=logger, **options), logger.run_id

    def verdict():
        tags = client.get_run(run_id).data.tags
        page = CliRunner().invoke(main, ["report", run_id, "--tracking-uri", store]).stdout
        assert tags["uniformity_monitor.status"] in page.splitlines()[1]
        return tags["uniformity_monitor.status"], "uniformity_monitor.stop_reason" in tags, tags

    options = {"layers": ["backbone", "projector"], "held_out": held_out(), "strict": True}
    client = MlflowClient(store)
    trainer, run_id = run(UniformityMonitor(stop_on_collapse=True, **options), max_epochs=30)
    client.set_tag(run_id, "mlflow.note.content", "My own words.")
    trainer.fit(Collapsing(), train_loader())
    trainer.save_checkpoint("stopped.ckpt")
    assert "It began at epoch 3" in printed(capsys)

    run(UniformityMonitor(**options), run_id)[0].test(Collapsing(), held_out(), verbose=False)
    *standing, tags = verdict()
    assert standing == ["collapsed", True]
    assert tags["uniformity_monitor.evaluation_of.projector"] == "warning", "an untrained cone"
    assert tags["mlflow.note.content"].startswith("My own words.\n\n**Embeddings: collapsed.**")

    resumed = run(UniformityMonitor(**options), run_id, max_epochs=trainer.current_epoch + 6)[0]
    resumed.fit(Collapsing(bad=()), train_loader(), ckpt_path="stopped.ckpt")
    *standing, tags = verdict()
    assert standing == ["healthy", False]
    assert tags["mlflow.note.content"].count("**Embeddings") == 1


def test_the_console_and_both_dashboards_say_how_the_backbone_has_fared(store, capsys):
    class Forgetting(Model):
        def on_train_epoch_end(self):
            self.backbone[0].weight.data[:, 1:] = 0

    board, flow = TensorBoardLogger("logs"), MLFlowLogger("tests", tracking_uri=store)
    # The line covers the whole run, although the last monitor prints it.
    monitors = [UniformityMonitor(name, held_out=held_out()) for name in ("backbone", "projector")]
    trainer_with(*monitors, logger=[board, flow]).fit(Forgetting(), train_loader())
    start, now = (
        monitors[0].baseline["backbone"].metrics,
        monitors[0].history["backbone"][-1].metrics,
    )
    summary = (
        f"backbone scores worse than at the start (view retrieval {start['view_retrieval']:.3f} "
        f"to {now['view_retrieval']:.3f}) and uses {now['active_dims']:.0f} of 24 directions."
    )
    assert f"Result: {summary}" in printed(capsys)
    text = events_in(board.log_dir).Tensors("uniformity_monitor/summary/text_summary")[-1]
    assert summary in text.tensor_proto.string_val[0].decode()
    tags = MlflowClient(store).get_run(flow.run_id).data.tags
    assert tags["uniformity_monitor.summary"] == summary
    assert tags["uniformity_monitor.quality"] == "worse"
    assert summary in tags["mlflow.note.content"]


def test_one_verdict_on_a_run_that_was_only_evaluated(store, capsys):
    model, logger = Collapsing(bad=()), MLFlowLogger("tests", tracking_uri=store)
    model.projector[1].collapsed.fill_(True)
    trainer = trainer_with(
        UniformityMonitor("projector", held_out=held_out(), strict=True), logger=logger
    )
    trainer.validate(model, held_out(), verbose=False)
    title = "Collapsed: complete collapse in projector."
    result = f"projector has view retrieval {1 / len(X):.3f} (chance)."
    verdict = f"{title} {result}"
    assert f"Evaluation: {title} Result: {result}" in printed(capsys)
    for command in ("report", "replay"):
        shown = CliRunner().invoke(main, [command, logger.run_id, "--tracking-uri", store]).stdout
        assert verdict in (Path("report.html").read_text() if command == "report" else shown)
    tags = MlflowClient(store).get_run(logger.run_id).data.tags
    assert tags["uniformity_monitor.status"] == "collapsed"

    trainer.fit(model, train_loader())
    tags = MlflowClient(store).get_run(logger.run_id).data.tags
    assert tags["uniformity_monitor.status"] == "healthy"
    assert "uniformity_monitor.first_alert" not in tags


def test_layers_whose_keys_mlflow_would_merge_keep_their_own_curves(store):
    monitor = UniformityMonitor({"слой 1": "backbone", "голова 1": "projector"}, held_out=X)
    logger = MLFlowLogger("tests", tracking_uri=store)
    trainer_with(monitor, logger=logger).fit(Model(), train_loader())
    metrics = logger.experiment.get_run(logger.run_id).data.metrics
    logged = sorted(value for key, value in metrics.items() if key.endswith("/vne"))
    measured = sorted(reports[-1].metrics["vne"] for reports in monitor.history.values())
    assert (len(logged), logged) == (2, pytest.approx(measured))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cadence", "validation", "expected_steps"),
    [({}, None, [3, 7]), ({}, loader_of(X), [3, 7]), ({"every_n_steps": 6}, None, [2, 5])],
)
def test_pictures_land_on_the_scalars_step_with_two_optimisers(cadence, validation, expected_steps):
    board = TensorBoardLogger("logs", prefix="ssl")
    monitor = UniformityMonitor(held_out=held_out(), strict=True, **cadence)
    trainer_with(monitor, logger=board).fit(TwoOptimisers(), train_loader(), validation)
    events = events_in(board.log_dir)
    assert [point.step for point in events.Scalars("ssl-projector/vne")] == [0, *expected_steps]
    assert [image.step for image in events.Images("ssl-projector/spectrum")] == expected_steps


@pytest.mark.slow
def test_of_many_layers_each_gets_its_verdict_and_those_with_alerts_their_history():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8)))
    layers = [str(index) for index in range(8)]
    with RepresentationMonitor(model, layers, held_out=X, tensorboard="logs") as monitor:
        monitor.check()
        nn.init.zeros_(model[7].weight)
        monitor.check()
    events = events_in("logs")
    latest = {tag: events.Images(tag)[-1].step for tag in events.Tags()["images"]}
    assert (latest.pop("7/diagnosis"), len(latest)) == (1, 4 * 8)
    assert {tag for tag, step in latest.items() if not step} == {"6/path", "6/spectrum_history"}


def test_any_logger_gets_the_scalars():
    logger = CSVLogger("logs")
    trainer_with(UniformityMonitor(held_out=X), logger=logger).fit(Model(), train_loader())
    header, *lines = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    assert "projector/vne" in header.split(",")
    assert len(lines) == 3, "the baseline and two checks"


@pytest.mark.parametrize("shown", [True, False])
def test_the_progress_bar_follows_the_trainer(shown, monkeypatch, capsys):
    monkeypatch.setattr(passes, "_BAR_AFTER_SECONDS", 0)
    trainer = trainer_with(UniformityMonitor(held_out=X), enable_progress_bar=shown)
    trainer.fit(Model(), train_loader())
    assert ("Measuring embeddings" in capsys.readouterr().err) == shown


@pytest.mark.slow
def test_a_plain_loop(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    client = MlflowClient(store)
    run = client.create_run(client.get_experiment_by_name("tests").experiment_id)
    model = Collapsing()
    options = {"held_out": held_out(), "stop_on_collapse": True, "strict": True}
    with RepresentationMonitor(model, tensorboard="logs", mlflow=run, **options) as monitor:
        for epoch in np.arange(30):
            model.projector[1].collapsed.fill_(epoch >= 3)
            reports = monitor.check(epoch)
            if epoch == 0:
                assert model.training
                assert_measured(reports["projector"].metrics, model)
            if monitor.stop_reason:
                break
    steps = list(range(epoch + 1))
    assert 3 < len(steps) < 10
    assert [point.step for point in events_in("logs").Scalars("projector/vne")] == [0, *steps]
    assert [image.step for image in events_in("logs").Images("projector/spectrum")] == steps
    assert len(client.get_metric_history(run.info.run_id, "projector/vne")) == 1 + len(steps)
    assert "uniformity_monitor.stop_reason" in client.get_run(run.info.run_id).data.tags
    assert mlflow.active_run() is None

    torch.save(monitor.state_dict(), "state.pt")
    resumed = RepresentationMonitor(model, **options)
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    assert (resumed.history, resumed.alerts) == (monitor.history, monitor.alerts)


def test_a_dashboard_that_hangs_holds_up_neither_checks_nor_the_exit(monkeypatch, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    monkeypatch.setattr(publisher, "_SINK_PATIENCE", 0.5)
    released = threading.Event()

    class Hanging(SummaryWriter):
        def flush(self):
            released.wait()

    monitor = RepresentationMonitor(
        Model(), held_out=X, tensorboard=Hanging(tmp_path), jsonl="log.jsonl"
    )
    for _ in range(3):
        monitor.check()
    with pytest.warns(RuntimeWarning, match="stopped answering"):
        monitor.close()
    released.set()
    assert len(read_log(Path("log.jsonl")).history["projector"]) == 3
