"""The dashboard sinks, read back from real event files and a real MLflow store."""

import html
import io
import json
import random
import re
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

from uniformity_monitor import Alert, RepresentationMonitor, analyze
from uniformity_monitor._record.log import read_log
from uniformity_monitor._sinks.base import Projected, Update
from uniformity_monitor._sinks.mlflow import REPORTS_FOLDER, MLflowSink
from uniformity_monitor._sinks.tensorboard import TensorBoardSink
from uniformity_monitor.rules._outcome import Outcome
from uniformity_monitor.rules._verdict import VerdictInputs

PICTURE = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
REPORT = analyze(torch.eye(4))
ODD_NAMES = ["../../up", "/root", "a//b", "<b>__init__</b>", "投影", "映射", "x" * 300, ".."]


def alert(severity, step, layer="projector", rule="complete_collapse", message="One point."):
    return Alert(layer=layer, rule=rule, severity=severity, message=message, step=step)


def check(step, *alerts, layer="projector", **more):
    """The update of a check, with those of `alerts` as new that were raised at its step."""
    fields = {
        "reports": {layer: replace(REPORT, epoch=step, step=step)},
        "new_alerts": [a for a in alerts if a.step == step],
        "pictures": {f"{layer}/spectrum": PICTURE},
    }
    return Update(
        step=step, layers=[layer], verdict_inputs=VerdictInputs(alerts, alerts), **fields | more
    )


def stop(step, *alerts):
    reason = {"stop_reason": "It collapsed.", "stopped": True}
    return Update(
        step=step, layers=["projector"], verdict_inputs=VerdictInputs(alerts, alerts), **reason
    )


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def writer(request, tmp_path):
    with pytest.importorskip(request.param).SummaryWriter(str(tmp_path / "run")) as writer:
        yield writer


def events(writer):
    writer.close()
    return EventAccumulator(getattr(writer, "log_dir", None) or writer.logdir).Reload()


def texts(logged, tag):
    return [(e.step, e.tensor_proto.string_val[0].decode()) for e in logged.Tensors(tag)]


def test_tensorboard_gets_everything_on_the_step_of_the_update(writer):
    sink, critical, before = TensorBoardSink(writer, "a-"), alert("critical", 7), random_states()
    sink.write(check(7, critical, scalars={"projector/vne": 1.5}, settings={"max_samples": 9}))
    sink.write(stop(7, critical))
    assert random_states() == before

    logged = events(writer)
    assert [(e.step, e.value) for e in logged.Scalars("a-projector/vne")] == [(7, 1.5)]
    (image,) = logged.Images("a-projector/spectrum")
    assert image.step == 7
    np.testing.assert_array_equal(Image.open(io.BytesIO(image.encoded_image_string)), PICTURE)
    (histogram,) = logged.Histograms("a-projector/log10_eigenvalues")
    assert (histogram.step, sum(histogram.histogram_value.bucket)) == (7, 4)
    assert histogram.histogram_value.max == pytest.approx(np.log10(1 / 4))
    for tag, part in {
        "a-projector/alerts": "One point.",
        "a-projector/settings": '"max_samples": 9',
        "a-uniformity_monitor/stop_reason": "It collapsed.",
    }.items():
        ((step, text),) = texts(logged, f"{tag}/text_summary")
        assert step == 7
        assert part in text


def test_no_stroke_is_lost_when_tensorboard_drops_pixels(writer):
    picture = np.full((60, 630, 3), 255, np.uint8)
    picture[:, 10:620:10] = picture[:, 11:620:10] = 0
    TensorBoardSink(writer).write(check(0, pictures={"projector/summary": picture}))
    (image,) = events(writer).Images("projector/summary")
    card = Image.open(io.BytesIO(image.encoded_image_string)).resize((244, 1), Image.NEAREST)
    is_inked = np.asarray(card)[0, :, 0] < 200
    assert (is_inked[1:] & ~is_inked[:-1]).sum() == 61


def test_tensorboard_takes_empty_and_zero_spectra(writer):
    reports = {"empty": analyze(torch.zeros(4, 4)), "point": analyze(torch.ones(4, 4))}
    TensorBoardSink(writer).write(Update(step=0, layers=list(reports), reports=reports))
    logged = events(writer)
    assert logged.Tags()["histograms"] == ["point/log10_eigenvalues"]
    assert sum(logged.Histograms("point/log10_eigenvalues")[0].histogram_value.bucket) == 4


def test_user_text_is_not_markup_in_tensorboard(writer):
    messages = ["__init__ *a* <img src=x> [b](c) &amp;", "`` ` **d** \\", "# e | f"]
    alerts = [alert("warning", 0, rule="_g_", message=message) for message in messages]
    TensorBoardSink(writer).write(check(0, *alerts))
    ((_, text),) = texts(events(writer), "projector/alerts/text_summary")
    page = markdown_to_safe_html(text)
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong", "code"}
    shown = [html.unescape(code) for code in re.findall("<code>(.*?)</code>", page)]
    assert shown == [part for message in messages for part in ("_g_ in projector", message)]


def test_the_projector_gets_finite_rows_inside_the_run_folder(writer, tmp_path):
    rows = np.array([[1, 2], [np.nan, 0], [3, 4]], dtype=np.float32)
    embeddings = dict.fromkeys(ODD_NAMES, Projected(rows))
    TensorBoardSink(writer).write(Update(step=3, layers=ODD_NAMES, embeddings=embeddings))
    files = list(tmp_path.glob("run/00003/*/tensors.tsv"))
    assert len(files) == len(ODD_NAMES)
    np.testing.assert_array_equal(np.loadtxt(files[0]), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "groups", [None, lambda batch: ["up" if v > 0 else "down" for v in batch[0][:, 1]]]
)
def test_the_projectors_rows_have_their_labels_and_groups(groups):
    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    given = {"held_out": [(x, (x[:, 0] > 0).long())], "groups": groups, "tensorboard": "run"}
    model = torch.nn.Linear(4, 4, bias=False)
    torch.nn.init.eye_(model.weight)
    with RepresentationMonitor(model, embedding_projector=True, strict=True, **given) as monitor:
        monitor.check()
    (folder,) = Path("run").glob("*/projector")
    lines = [line.split("\t") for line in (folder / "metadata.tsv").read_text().splitlines()]
    expected = [
        [str(int(a > 0)), "up" if b > 0 else "down"]
        for a, b, *_ in np.loadtxt(folder / "tensors.tsv")
    ]
    assert lines == ([["label", "group"], *expected] if groups else [row[:1] for row in expected])


@pytest.mark.parametrize("own_layout", [False, True])
def test_scalars_are_grouped_once_and_never_over_the_users_layout(tmp_path, own_layout):
    writer = SummaryWriter(str(tmp_path))
    if own_layout:
        writer.add_custom_scalars({"Mine": {"loss": ["Multiline", ["loss"]]}})
    for layer in ("projector", "backbone"):
        TensorBoardSink(writer).write(check(0, layer=layer, settings={}))
    (layout,) = events(writer).Tensors("custom_scalars__config__")
    assert (b"Mine" if own_layout else b"effective_rank") in layout.tensor_proto.string_val[0]


class Run:
    """A new run in a store, and what it holds."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder
        self.experiment = client.create_experiment(folder.name, artifact_location=folder.as_uri())
        self.id = client.create_run(self.experiment).info.run_id
        self.files = folder / self.id / "artifacts"

    def sink(self, prefix=""):
        return MLflowSink(self.client, self.id, prefix)

    def tag(self, name):
        return self.client.get_run(self.id).data.tags.get(f"uniformity_monitor.{name}")

    def log(self):
        parts = sorted((self.files / REPORTS_FOLDER).iterdir())
        joined = self.folder / "joined.jsonl"
        joined.write_text("".join(part.read_text() for part in parts))
        return read_log(joined)

    def text(self, path):
        return Path(self.files, "uniformity_monitor", path).read_text()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return MlflowClient(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


@pytest.fixture
def run(client, tmp_path):
    return Run(client, tmp_path)


def test_mlflow_gets_a_collapsing_run(run):
    sink, before = run.sink(), random_states()
    warning, critical = alert("warning", 2), alert("critical", 3)
    sink.write(check(1, settings={"max_samples": 9}, scalars={"projector/vne": 1.5}))
    assert (run.tag("status"), run.tag("first_alert")) == ("healthy", None)
    sink.write(check(2, warning))
    assert run.tag("status") == "warning"
    sink.write(check(3, warning, critical))
    sink.write(stop(3, warning, critical))
    sink.write(replace(stop(3, warning, critical), stop_reason=None))
    assert random_states() == before

    found = run.client.search_runs([run.experiment], "tags.uniformity_monitor.status = 'collapsed'")
    assert [each.info.run_id for each in found] == [run.id]
    assert run.tag("first_alert") == "complete_collapse in projector at step 2"
    assert run.tag("stop_reason") == "It collapsed."
    (metric,) = run.client.get_metric_history(run.id, "projector/vne")
    assert (metric.step, metric.value) == (1, 1.5)
    images = sorted(run.files.glob("images/projector?spectrum?step*.png"))
    assert [re.search(r"step.(\d+)", image.name)[1] for image in images] == ["1", "2", "3"]
    np.testing.assert_array_equal(Image.open(images[0]), PICTURE)
    assert json.loads(run.text("settings/projector.json")) == {"max_samples": 9}
    assert run.text("alerts/projector.txt") == (
        "[warning] complete_collapse in projector at step 2\nOne point.\n\n"
        "[critical] complete_collapse in projector at step 3\nOne point.\n\n"
        "[stopped]\nIt collapsed.\n"
    )
    log = run.log()
    assert log.history == {
        "projector": [replace(REPORT, epoch=step, step=step) for step in (1, 2, 3)]
    }
    assert (log.alerts, log.stop_reason) == ([warning, critical], "It collapsed.")


def test_the_latest_summary_has_a_fixed_place(run):
    sink = run.sink()
    for step in (1, 2):
        sink.write(check(step, pictures={"projector/summary": PICTURE + step}))
    latest = Image.open(run.files / "uniformity_monitor/verdict/projector.png")
    np.testing.assert_array_equal(latest, PICTURE + 2)


def test_further_layers_do_not_rename_a_monitors_files(run):
    sink = run.sink()
    for step, further in enumerate([["backbone"], ["backbone", "head"]]):
        layers = ["projector", "projector_general", *further]
        sink.write(replace(check(step), layers=layers, given_names=["projector"]))
    names = [file.name for file in run.files.glob("uniformity_monitor/alerts/*")]
    assert names == ["projector-projector_general.txt"]


def test_the_quality_tag_goes_with_the_baseline(run):
    start, now = (replace(REPORT, metrics={"knn_accuracy": value}) for value in (0, 1))
    sink = run.sink()
    for step, (baseline, tag) in enumerate([(start, "better"), (None, None)]):
        verdict = VerdictInputs(outcomes=[Outcome("backbone", now, baseline)]).verdict()
        sink.write(check(step, run_verdict=verdict))
        assert run.tag("quality") == tag
    assert run.tag("summary") == "backbone has kNN accuracy 1.000."


def test_a_resumed_monitor_takes_back_its_stop_while_a_layer_is_still_collapsed(run):
    critical, reason = alert("critical", 3), "Stopped at step 3. Critical: projector, a_rule. Flat."
    run.sink().write(replace(stop(3, critical), stop_reason=reason))
    run.sink().write(check(4, critical))
    assert (run.tag("status"), run.tag("stop_reason")) == ("collapsed", None)


def test_too_few_samples_is_not_tagged_as_trouble(run):
    run.sink().write(check(1, alert("warning", 1, rule="too_few_samples")))
    assert (run.tag("status"), run.tag("first_alert")) == ("cannot_judge", None)


def test_the_worse_of_two_monitors_sets_the_status(run):
    first, second, critical = run.sink(), run.sink(), alert("critical", 1)
    first.write(check(1, critical, settings={"monitor": 1}))
    second.write(check(1, layer="backbone", settings={"monitor": 2}))
    assert (run.tag("status"), run.tag("status_of.backbone")) == ("collapsed", "healthy")
    second.write(check(2, alert("warning", 2, layer="backbone"), layer="backbone"))
    assert (run.tag("status"), run.tag("first_alert")[-6:]) == ("collapsed", "step 1")
    first.write(check(2, critical, alert("recovered", 2)))
    assert run.tag("status") == "warning"
    assert json.loads(run.text("settings/projector.json")) == {"monitor": 1}
    assert "critical" in run.text("alerts/projector.txt")
    assert [len(reports) for reports in run.log().history.values()] == [2, 2]


def test_a_resumed_run_adds_to_the_log_even_if_its_clock_is_behind(run, monkeypatch):
    sink, critical = run.sink(), alert("critical", 3)
    for update in (check(1), check(2), check(3, critical), stop(3, critical)):
        sink.write(update)
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    run.sink().write(check(2))

    assert len(list((run.files / REPORTS_FOLDER).iterdir())) == 5
    log = run.log()
    assert ([r.step for r in log.history["projector"]], log.alerts) == ([1, 2], [])
    assert (run.tag("status"), run.tag("stop_reason")) == ("healthy", None)


def test_any_layer_name_gets_its_own_keys_and_files_inside_the_run(run):
    for layer in ODD_NAMES:
        run.sink().write(check(1, layer=layer, scalars={f"{layer}/vne": 1.0}))
    assert len(run.client.get_run(run.id).data.metrics) == len(ODD_NAMES)
    assert len(list(run.files.glob("images/*.png"))) == len(ODD_NAMES)
    assert len(list(run.files.glob("uniformity_monitor/alerts/*.txt"))) == len(ODD_NAMES)
    assert list(run.log().history) == ODD_NAMES


def test_the_prefix_reaches_mlflow_keys(run):
    run.sink("a-").write(check(1, scalars={"projector/vne": 1.0}))
    assert run.client.get_run(run.id).data.metrics == {"a-projector/vne": 1.0}
    assert len(list(run.files.glob("images/a-projector?spectrum*.png"))) == 1


def test_retries_without_jitter_leave_the_random_stream_alone(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        client = MlflowClient(f"http://127.0.0.1:{never_listening.getsockname()[1]}")
        before = random_states()
        with pytest.raises(MlflowException):
            MLflowSink(client, "0" * 32).write(check(1))
        assert random_states() == before

        # The limit that the docs state.
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.01")
        with pytest.raises(MlflowException):
            client.get_run("0" * 32)
        assert random_states() != before


def test_no_package_has_its_random_module_replaced(run):
    run.sink().write(check(1))
    ours = [m for name, m in sys.modules.items() if name.startswith(("mlflow", "urllib3"))]
    held = [vars(module)["random"] for module in ours if "random" in vars(module)]
    assert held
    assert all(each in (random, random.random) for each in held)
