"""Real TensorBoard and MLflow servers on loopback, seen through Chromium, and one that dies."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from playwright.sync_api import expect

from tests.models import Collapsing, Model, held_out, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor
from uniformity_monitor._record.log import read_log

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 180


@contextmanager
def serving(folder, *command):
    """A server in a process group of its own, so that its workers end with it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = folder / f"{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not listening(port):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", group=process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def mlflow_server(folder):
    store = ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "artifacts"]
    return serving(folder, "mlflow", "server", "--workers", "1", *store)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A healthy run and a collapsing one, each in both dashboards."""
    folder = tmp_path_factory.mktemp("sweep")
    with mlflow_server(folder) as mlflow:
        for name, model in (("healthy", Model()), ("collapsing", Collapsing())):
            monitor = UniformityMonitor(
                held_out=held_out(), stop_on_collapse=True, embedding_projector=True, strict=True
            )
            logger = MLFlowLogger("sweep", run_name=name, tracking_uri=mlflow.url)
            loggers = [TensorBoardLogger(folder / "events", name="", version=name), logger]
            trainer = trainer_with(monitor, logger=loggers, max_epochs=12, default_root_dir=folder)
            trainer.fit(model, train_loader())
        assert monitor.stop_reason
        curve = logger.experiment.get_metric_history(logger.run_id, "projector/vne")
        tested = MLFlowLogger("sweep", tracking_uri=mlflow.url, run_id=logger.run_id)
        tester = trainer_with(UniformityMonitor(jsonl=False), logger=tested)
        tester.test(Collapsing(), held_out(), verbose=False)
        with serving(folder, "tensorboard.main", "--logdir", "events") as tensorboard:
            yield SimpleNamespace(
                tensorboard=tensorboard.url,
                mlflow=mlflow.url,
                runs=f"{mlflow.url}/#/experiments/{logger.experiment_id}/runs",
                collapsed=logger,
                monitor=monitor,
                steps=sorted(point.step for point in curve),
            )


def expect_picture(image):
    """The browser has fetched and decoded it."""
    image.scroll_into_view_if_needed()
    expect(image).not_to_have_js_property("naturalWidth", 0)


def test_tensorboard_shows_the_curves_of_both_runs(page, sweep):
    page.goto(f"{sweep.tensorboard}/?tagFilter=projector/effective_rank#timeseries")
    rows = page.locator("scalar-card", has_text="effective_rank").locator(
        "tb-data-table-content-row"
    )
    expect(rows).to_have_count(2)
    last_step = re.compile(rf"\s{sweep.steps[-1]}\s")
    expect(rows.filter(has_text="collapsing")).to_contain_text(last_step)


def test_tensorboard_groups_the_main_curves(page, sweep):
    page.goto(f"{sweep.tensorboard}/#custom_scalars")
    charts = page.locator("tf-custom-scalar-multi-line-chart-card")
    expect(charts).to_have_count(9)
    for chart in charts.all():
        expect(chart).to_contain_text("Matches (4)")


def test_tensorboard_shows_every_picture(page, sweep):
    page.goto(f"{sweep.tensorboard}/?tagFilter=projector/(spectrum|path|summary)#timeseries")
    cards = page.locator("metrics-filtered-view card-view")
    expect(cards).to_have_count(8)
    for card in cards.all():
        card.scroll_into_view_if_needed()
        expect_picture(card.locator("img"))
        if "collapsing" in card.inner_text():
            expect(card).to_contain_text(f"Step {sweep.steps[-1]}")


def test_tensorboard_shows_eigenvalue_histograms(page, sweep):
    page.goto(f"{sweep.tensorboard}/?tagFilter=projector/log10_eigenvalues#timeseries")
    ridges = page.locator("histogram-card", has_text="collapsing").locator("g.histogram")
    expect(ridges).to_have_count(len(sweep.monitor.history["projector"]))


def test_tensorboard_shows_the_alerts_word_for_word(page, sweep):
    page.goto(f"{sweep.tensorboard}/#text")
    for text in [*(alert.message for alert in sweep.monitor.alerts), sweep.monitor.stop_reason]:
        expect(page.get_by_text(text, exact=True).first).to_be_visible()


def test_tensorboard_projects_the_embeddings(page, sweep):
    page.goto(f"{sweep.tensorboard}/#projector")
    projector = page.frame_locator("iframe").frame_locator("iframe")
    expect(projector.get_by_text("Points: 90")).to_be_visible()


def test_mlflow_filters_a_sweep_by_status(page, sweep):
    query = "tags.uniformity_monitor.status = 'collapsed'"
    (run,) = MlflowClient(sweep.mlflow).search_runs([sweep.collapsed.experiment_id], query)
    assert run.data.tags["uniformity_monitor.stop_reason"] == sweep.monitor.stop_reason
    page.goto(f"{sweep.runs}?searchFilter={query}")
    expect(page.get_by_text("1 matching run")).to_be_visible()
    expect(page.get_by_role("link", name="collapsing")).to_be_visible()


def show_the_projectors_charts(page, sweep, search):
    # MLflow draws only the charts that are in view, and the backbone's pictures come first.
    page.set_viewport_size({"width": 1400, "height": 2400})
    page.goto(f"{sweep.runs}?compareRunsMode=CHART")
    page.get_by_placeholder("Search metric charts").fill(search)


def test_mlflow_compares_curves(page, sweep):
    show_the_projectors_charts(page, sweep, "projector/uniformity")
    expect(page.locator(".js-plotly-plot")).to_have_count(1)
    expect(page.locator(".js-plotly-plot .scatterlayer .js-line").first).to_be_attached()
    for name in ("healthy", "collapsing"):
        expect(page.get_by_text(f"{name} (projector/uniformity)")).to_be_visible()


def test_mlflow_shows_stepped_pictures_in_the_image_grid(page, sweep):
    show_the_projectors_charts(page, sweep, "no curve, so only the image grids")
    cards = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text="projector/")
    expect(cards).to_have_count(6)
    expect(cards.filter(has_text="projector/diagnosis")).to_have_count(1)
    for card in cards.filter(has_not_text="evaluation").all():
        card.scroll_into_view_if_needed()
        step_box = card.locator("input[type=number]")
        step_box.fill(str(sweep.steps[-1]))
        step_box.blur()
        expect_picture(card.locator("img").last)
    expect(
        cards.filter(has_text=re.compile("projector/spectrum(?!_)")).locator("img")
    ).to_have_count(2)


def test_mlflow_gives_the_verdict_on_arrival_after_a_test(page, sweep):
    page.goto(f"{sweep.runs}/{sweep.collapsed.run_id}")
    expect(page.get_by_text("Embeddings: collapsed.")).to_be_in_viewport()
    expect(page.locator("p", has_text="The last healthy check was at epoch 2")).to_be_visible()


def test_mlflow_shows_the_alerts(page, sweep):
    run = f"{sweep.runs}/{sweep.collapsed.run_id}"
    page.goto(run)
    expect(page.get_by_text("uniformity_monitor.first_alert")).to_be_visible()
    page.goto(f"{run}/artifacts/uniformity_monitor/alerts/projector.txt")
    expect(page.get_by_text("[critical] complete_collapse in projector")).to_be_visible()
    page.get_by_text("verdict", exact=True).click()
    page.get_by_text("projector.png", exact=True).click()
    expect_picture(page.locator("img[src^='blob:'], img[src*='verdict']").first)


def fit_and_kill(url, group):
    """Kills the server in epoch 2. Lightning's logger then keeps still, as it would end the fit."""
    logger = MLFlowLogger("outage", tracking_uri=url)

    def kill(trainer, module):
        if trainer.current_epoch == 2:
            logger.log_metrics = logger.finalize = lambda *args, **kwargs: None
            os.killpg(group, signal.SIGKILL)

    monitor = UniformityMonitor(held_out=held_out(), jsonl="log.jsonl")
    killer = LambdaCallback(on_train_epoch_start=kill)
    trainer, before = trainer_with(killer, monitor, logger=logger, max_epochs=20), random.getstate()
    trainer.fit(Model(), train_loader())
    assert random.getstate() == before


def logger_from_the_docs():
    blocks = re.findall(
        "```python\n(.*?)```", (ROOT / "docs/dashboards.md").read_text("utf-8"), re.S
    )
    names = {"MLFlowLogger": MLFlowLogger}
    exec(next(block for block in blocks if "class ForgivingLogger" in block), names)
    return names["ForgivingLogger"]


def test_a_killed_mlflow_server_costs_neither_the_fit_nor_its_reports(tmp_path, monkeypatch):
    with mlflow_server(tmp_path) as server:
        stock_logger = MLFlowLogger("outage", tracking_uri=server.url)
        forgiving_logger = logger_from_the_docs()("outage", tracking_uri=server.url)
        assert stock_logger.run_id != forgiving_logger.run_id
        code = f"from {__name__} import fit_and_kill; fit_and_kill({server.url!r}, {server.group})"
        # A single upload now blocks for four minutes, so a process that awaits one cannot pass.
        done = subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONPATH": str(ROOT), "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0"},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("Writing to MLFlowLogger (logger 0) failed") == 1
        reports = read_log(tmp_path / "log.jsonl").history["projector"]
        assert [report.epoch for report in reports] == list(range(20))

        # What the docs say of Lightning's own logger, here without its minutes of retries.
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(MlflowException):
            trainer_with(logger=stock_logger).fit(Model(), train_loader())
        trainer = trainer_with(UniformityMonitor(held_out=held_out()), logger=forgiving_logger)
        with pytest.warns(RuntimeWarning, match="Writing to ForgivingLogger"):
            trainer.fit(Model(), train_loader())
        assert trainer.current_epoch == 2
