"""The real Weights & Biases client in each of its modes, with a server on the loopback address."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb

from tests.integration.offline_wandb import finished_run
from tests.models import Collapsing, held_out
from uniformity_monitor import RepresentationMonitor


class Handler(BaseHTTPRequestHandler):
    """Keeps each request, and answers with the least that lets a run start and finish."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_compressed = self.headers.get("Content-Encoding") == "gzip"
        request = json.loads(gzip.decompress(body) if is_compressed else body)
        self.server.requests.append(request)
        project = {"name": "tests", "entity": {"name": "team"}}
        run = {"id": "run", "name": "run", "displayName": "run", "project": project}
        data = {"viewer": {"id": "user", "entity": "team"}, "upsertBucket": {"bucket": run}}
        url = f"http://127.0.0.1:{self.server.server_port}/upload"
        names = (request.get("variables") or {}).get("files", [])
        files = [{"name": name, "uploadUrl": url} for name in names]
        self.answer({"data": {**data, "createRunFiles": {"uploadHeaders": [], "files": files}}})

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer({})

    def answer(self, content):
        answer = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.teardown()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        for kind in ("CONFIG", "CACHE", "DATA"):
            monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))
        yield server
        wandb.teardown()
        server.shutdown()


def collapse(mode):
    """Both layers collapse, and their long names make the titles of all alerts begin alike."""
    # The statistics of the machine and its metadata are of no use here.
    settings = wandb.Settings(mode=mode, x_disable_stats=True, x_disable_meta=True, console="off")
    run, model = wandb.init(project="tests", settings=settings), Collapsing()
    layers = {"a" * 64 + "1": "projector", "a" * 64 + "2": "projector.1"}
    with RepresentationMonitor(model, layers, held_out=held_out(), wandb=run, strict=True) as watch:
        for epoch in range(1, 7):
            model.projector[1].collapsed.fill_(epoch >= 3)
            watch.check(epoch)
            run.log({"loss": -epoch})
    assert len(watch.alerts) > 1
    return watch


@pytest.mark.parametrize("mode", ["online", "shared"])
def test_every_alert_and_every_row_reaches_the_server(server, mode):
    monitor = collapse(mode)
    wandb.finish()
    alerts = [r["variables"] for r in server.requests if "NotifyScriptable" in r.get("query", "")]
    assert [alert["text"] for alert in alerts] == list(map(str, monitor.alerts))
    assert {alert["waitDuration"] for alert in alerts} == {1}, "in milliseconds"
    assert max(len(alert["title"]) for alert in alerts) < 64
    parts = [r["files"].get("wandb-history.jsonl") for r in server.requests if r.get("files")]
    rows = [json.loads(line) for part in parts if part for line in part["content"]]
    steps = [row["uniformity_monitor/step"] for row in rows if f"{'a' * 64}1/vne" in row]
    assert steps == list(range(7))
    assert [row["loss"] for row in rows if "loss" in row] == [-1, -2, -3, -4, -5, -6]


def test_an_offline_run_keeps_every_alert():
    monitor = collapse("offline")
    alerts = [(alert.text, alert.wait_duration) for alert in finished_run().alerts]
    assert alerts == [(str(alert), 1) for alert in monitor.alerts]


def test_the_monitor_can_be_closed_on_a_disabled_run(monkeypatch):
    # A disabled run stays the current one, and a later WandbLogger would take it up.
    monkeypatch.setattr(wandb, "run", None)
    monitor = collapse("disabled")
    wandb.teardown()
    assert monitor.status == "collapsed"
