"""`report` and `replay`, on JSONL logs and on a real MLflow store."""

import base64
import os
import re
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from tests.diagnose.faults import Faulty, fit
from uniformity_monitor import Alert, analyze, rules
from uniformity_monitor._record.log import append, log_lines
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.mlflow import MLflowSink
from uniformity_monitor.cli import main
from uniformity_monitor.cli._ranking import caveats, rank
from uniformity_monitor.cli._runs import load_runs

UNKNOWN_ID = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true"):
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield


def history(ranks, dim=16):
    """Rows ±eᵢ for k axes have an effective rank of exactly k."""
    reports = []
    for epoch, k in enumerate(ranks):
        axes = torch.eye(dim)[:k].repeat(48 // k, 1)
        reports.append(replace(analyze(torch.cat([axes, -axes])), epoch=epoch, step=10 * epoch))
    return reports


def write_log(path, reports, alerts=(), stop_reason=None, layer="projector"):
    append(Path(path), log_lines({layer: reports}, alerts, stop_reason))
    return path


def run(*arguments, code=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == code, result.output
    return result.output


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_ranks_stands_alone_and_keeps_user_text_as_text():
    markup = "<script>alert(1)</script>$x^$"
    when = {"epoch": 1, "since_epoch": 1}
    alert = Alert(layer=markup, rule=markup, severity="critical", message=markup, **when)
    bad = write_log("a&b <i>.jsonl", history([16, 12]), [alert], markup, layer=markup)
    output = run("report", bad, write_log("good.jsonl", history([4, 8]), layer=markup))
    assert output.index("good") < output.index("a&b <i>")

    page = Page("report.html")
    assert page.text.index("good") < page.text.index("a&b <i>")
    for words in (markup, "How the runs are ranked", "2 runs, 1 collapsed", "since epoch 1"):
        assert words in page.text
    assert not page.tags & {"script", "i", "link"}
    pictures = [link for link in page.links if not link.startswith("#")]
    assert len(pictures) == 3 + 2 * 2
    for picture in pictures:
        assert base64.b64decode(picture.removeprefix("data:image/png;base64,"))[:4] == b"\x89PNG"


@pytest.mark.parametrize("metric", ["effective_rank", "rankme", "wasserstein", "uniformity"])
def test_every_metric_puts_the_fuller_space_first(metric):
    paths = [write_log(f"logs/k{k}/version_0/log.jsonl", history([k])) for k in (4, 16, 8)]
    standings = rank(load_runs([*paths, paths[0]], None), None, metric)
    assert [standing.run.name for standing in standings] == ["k16", "k8", "k4"]
    assert caveats(standings) == []


@pytest.mark.parametrize("fallen", ["projector", "backbone"])
def test_the_printed_ranking_keeps_its_columns_and_names_another_layer_at_fault(fallen):
    reports = {"projector": history([8, 8]), "backbone": history([8, 8]), fallen: history([8, 1])}
    when = {"epoch": 1, "step": 10}
    alert = Alert(layer=fallen, rule="rank_drop", severity="critical", message="It fell.", **when)
    append(Path("a.jsonl"), log_lines(reports, [alert], None))
    printed = run("report", "a.jsonl", "-o", "page.html")
    header, row = (line.split() for line in printed.splitlines()[:2])
    assert header == ["#", "run", "layer", "status", "effective_rank"]
    assert row[2:4] == ["projector", "collapsed"]
    assert ("another layer: rank_drop in backbone" in printed) == (fallen == "backbone")


def test_layers_and_caveats():
    for layer in ("backbone", "projector"):
        write_log("a.jsonl", history([4]), layer=layer)
    write_log("b.jsonl", history([4]), layer="backbone")
    write_log("c.jsonl", history([4, 4], dim=32), layer="head")

    def ranked(*names):
        return rank(load_runs([f"{name}.jsonl" for name in names], None), None, "rankme")

    assert [s.layer for s in ranked("a")] == ["projector"]
    assert [s.layer for s in ranked("a", "b")] == ["backbone", "backbone"]
    for words in ("different layers", "different widths", "different steps"):
        assert words in " ".join(caveats(ranked("a", "c")))
    assert "It has 'backbone'" in run("report", "a.jsonl", "b.jsonl", "--layer=projector", code=2)


def test_replay_with_a_threshold():
    # The rank is below 10 from epoch 2 on, so the third such check is epoch 4.
    path = write_log("run.jsonl", history([12, 12, 8, 8, 8, 8]))
    bound = ["--threshold", "effective_rank<10"]
    output = run("replay", path, *bound)
    assert "not stopped; last checked at epoch 5 (step 50)" in output
    assert "Default rules:   would not have stopped" in output
    assert "These settings:  would have stopped at epoch 4 (step 40)" in output
    for setting in ("patience=1", "effective_rank_below_10.patience=1"):
        assert "would have stopped at epoch 2 " in run("replay", path, *bound, "--set", setting)


def test_replay_with_changed_default_rules():
    reports = history([16] * 10 + [1] * 12)
    path = write_log("run.jsonl", reports, stop_reason="Collapsed.")

    def stop(chosen):
        alert = next(a for a in rules.replay(reports, chosen) if a.severity == "critical")
        return f"would have stopped at epoch {alert.epoch} "

    patient = stop([rules.DimensionalCollapse(patience=8)])
    assert patient != stop(None)
    assert stop(None) in run("replay", path)
    assert patient in run("replay", path, "--set", "dimensional_collapse.patience=8")
    output = run("replay", path, "--without", "dimensional_collapse")
    assert "These settings:  would not have stopped" in output


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--set=patince=3", "complete_collapse.patience="),
        ("--set=patience", "Cannot set"),
        ("--set=patience=0", "at least 1"),
        ("--set=patience=soon", "'soon'"),
        ("--threshold=vne", "such as"),
        ("--threshold=vne<low", "'low'"),
        ("--threshold=alignment>1", "no metric 'alignment'"),
        ("--without=collapse", "complete_collapse"),
        ("--layer=head", "It has 'projector'"),
    ],
)
def test_replay_names_a_bad_option(option, cause):
    assert cause in run("replay", write_log("run.jsonl", history([4])), option, code=2)


def test_damaged_logs():
    path = write_log("run.jsonl", history([4, 4, 4]))
    Path(path).write_bytes(Path(path).read_bytes()[:-50])
    output = run("replay", path)
    assert "Skipped damaged lines" in output
    assert "last checked at epoch 1 " in output
    assert "also an input" in run("report", path, "-o", path, code=2)
    for content in (b"", b"\x93NUMPY\x00\xff", b'{"loss": 1}\n', b"[1]\n", b"[" * 200_000):
        Path(path).write_bytes(content)
        assert path in run("report", path, code=2)
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run.jsonll"], "neither a file nor"),
        ([UNKNOWN_ID], "--tracking-uri or MLFLOW_TRACKING_URI"),
        ([UNKNOWN_ID, "--tracking-uri", "sqlite:///new/mlflow.db"], "no MLflow store"),
        ([UNKNOWN_ID, "--tracking-uri", "sqlite:///other.db"], "no MLflow store"),
        ([UNKNOWN_ID, "--tracking-uri", "mlruns"], "no MLflow store"),
        ([UNKNOWN_ID, "--tracking-uri", "file:."], "no MLflow store"),
    ],
)
def test_a_mistyped_run_creates_no_store(arguments, cause):
    with closing(sqlite3.connect("other.db")) as database:
        database.execute("CREATE TABLE notes (text)")
    before = Path("other.db").read_bytes()
    assert cause in run("report", *arguments, code=2)
    assert os.listdir() == ["other.db"]
    assert Path("other.db").read_bytes() == before


def test_mlflow_runs(tmp_path):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    client = MlflowClient(uri)
    experiment = client.create_experiment("sweep", (tmp_path / "artifacts").as_uri())
    logged, empty = (client.create_run(experiment, run_name="a").info.run_id for _ in range(2))
    reports = history([12, 8, 4])
    sink = MLflowSink(client, logged)
    for report in reports:
        sink.write(Update(step=report.step, layers=["projector"], reports={"projector": report}))

    first, second = load_runs([logged, write_log("a.jsonl", reports)], uri)
    assert first.log == second.log
    assert (first.name, second.name) == (f"a ({logged})", "a (a.jsonl)")
    os.environ["MLFLOW_TRACKING_URI"] = uri
    assert "last checked at epoch 2 " in run("replay", logged)
    assert "no artifacts" in run("replay", empty, code=2)
    assert "not found" in run("replay", UNKNOWN_ID, code=2)


def test_a_server_that_is_down():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert "refused" in run("replay", UNKNOWN_ID, "--tracking-uri", uri, code=2)


def test_the_page_of_a_sweep_tells_its_runs_apart():
    logs = [f"{'long-name-' * 9}{rate}/log.jsonl" for rate in (0.001, 0.002)]
    for log, rate in zip(logs, (0.001, 0.002), strict=True):
        fit(Faulty(rate=rate), jsonl=log, trainer={"max_epochs": 2})
    assert CliRunner().invoke(main, ["report", *logs]).exit_code == 0
    page = Path("report.html").read_text()
    assert sorted(re.findall('class="settings">(.*?)<', page)) == ["lr=0.001", "lr=0.002"]
    assert len(re.findall(r">…0\.00[12]</a>", page)) == 2
