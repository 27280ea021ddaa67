"""`notify=` with the real Apprise, against a webhook on the loopback address."""

import json
import logging
import pickle
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from tests.diagnose.faults import Faulty, fit
from tests.recovery.runs import recovered
from tests.recovery.test_lightning import Killed, Preempted
from uniformity_monitor import UniformityMonitor
from uniformity_monitor._sinks import notifier

SECRET = "s3cret-token"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook(monkeypatch):
    # A busy machine may take longer to start the sender than a fit's end waits.
    monkeypatch.setattr(notifier, "_SECONDS_AT_THE_END", 60)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.status = [], 200
        server.url = f"json://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_recovered_run_sends_its_warning_its_rollback_and_its_end(webhook):
    logger = CSVLogger("logs", name="night-run")
    recovered(Faulty("rate"), notify=webhook.url, trainer={"logger": logger})
    warning, rollback, end = webhook.received
    assert [each["type"] for each in webhook.received] == ["warning", "warning", "success"]
    assert all("night-run" in each["title"] for each in webhook.received)
    assert "projector" in warning["message"]
    assert "Rolled back" in rollback["message"]
    assert "ended" in end["message"]
    assert max(len(each["message"]) for each in webhook.received) <= 600


def test_a_stopped_run_sends_its_stop_and_a_healthy_one_nothing():
    stopped, healthy, threads = [], [], set()

    def hear(text):
        stopped.append(text)
        threads.add(threading.current_thread())

    fit(Faulty("rate"), notify=hear)
    fit(Faulty(), notify=healthy.append)
    assert ["Stopped at" in text for text in stopped[:2]] == [False, True]
    assert (len(stopped), healthy) == (3, [])
    assert threading.main_thread() not in threads


def test_a_run_that_crashes_is_not_called_finished():
    heard = []
    with pytest.raises(Preempted):
        recovered(Killed("rate"), notify=heard.append)
    assert "was interrupted" in heard[-1]


def test_the_url_is_in_no_output_log_or_file(webhook, capfd, caplog):
    webhook.status = 500
    caplog.set_level(logging.DEBUG)
    with pytest.warns(RuntimeWarning, match="notify= failed") as warned:
        monitor, trainer = recovered(
            Faulty("rate"), notify=[webhook.url], trainer={"logger": CSVLogger("logs")}
        )
    trainer.save_checkpoint("last.ckpt")
    assert webhook.received
    texts = [*capfd.readouterr(), caplog.text, repr(vars(monitor)), *map(str, warned)]
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(SECRET in text for text in texts)
    assert not any(SECRET.encode() in content for content in files)


def test_an_endpoint_that_never_answers_does_not_hold_up_training(monkeypatch):
    monkeypatch.setattr(notifier, "_SECONDS_AT_THE_END", 0)
    release = threading.Event()
    monitor, trainer = recovered(Faulty("rate"), notify=lambda _: release.wait())
    release.set()
    assert (trainer.global_step, monitor.status) == (128, "healthy")


def test_a_silent_server_is_given_up_on(webhook, monkeypatch):
    monkeypatch.setattr(notifier, "_SECONDS_TO_SEND", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"json://127.0.0.1:{silent.getsockname()[1]}/{SECRET}"
        with pytest.warns(RuntimeWarning, match="failed with TimeoutExpired"):
            fit(Faulty("rate"), notify=url)


@pytest.mark.parametrize("notify", [f"https://127.0.0.1/{SECRET}", [f"nothing://{SECRET}"], 3])
def test_a_wrong_url_is_refused_without_being_quoted(notify, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ValueError, match="notify=") as raised:
        UniformityMonitor(notify=notify)
    assert SECRET not in f"{raised.value} {caplog.text}"


def test_a_monitor_with_a_url_can_be_sent_to_a_spawned_process(webhook):
    monitor = UniformityMonitor(notify=webhook.url)
    assert pickle.loads(pickle.dumps(monitor))._settings == monitor._settings
