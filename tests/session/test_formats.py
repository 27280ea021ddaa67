"""Files written with each format version open whole. The fixtures are never regenerated."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from tests.models import Model, held_out, rows
from uniformity_monitor import Report, RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor._record.log import append, log_lines, read_log
from uniformity_monitor.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures" / "formats"


def test_report_version_1():
    text = (FIXTURES / "report-v1.json").read_text()
    report = Report.from_json(text)
    assert (report.n_samples, report.dim, report.epoch, report.step) == (90, 12, 0, 4)
    assert report.to_dict() == json.loads(text)


def test_log_and_state_version_1():
    log = read_log(FIXTURES / "log-v1.jsonl")
    assert [report.epoch for report in log.history["projector"]] == [0, 1, 2, 3, 4]
    assert [alert.severity for alert in log.alerts] == ["warning", "critical"]
    states = torch.load(FIXTURES / "callbacks-v1.pt", weights_only=True)
    callback = UniformityMonitor(held_out=held_out())
    for monitor in (callback, RepresentationMonitor(Model(), held_out=held_out())):
        monitor.load_state_dict(states[callback.state_key])
        assert (monitor.history, monitor.alerts) == (log.history, log.alerts)
        assert monitor.stop_reason == log.stop_reason != None  # noqa: E711


def test_log_and_state_version_2():
    log = read_log(FIXTURES / "log-v2.jsonl")
    assert (log.baseline["projector"].step, len(log.history["projector"])) == (0, 6)
    monitor = UniformityMonitor(held_out=held_out())
    monitor.load_state_dict(
        torch.load(FIXTURES / "callbacks-v2.pt", weights_only=True)[monitor.state_key]
    )
    assert (monitor.baseline, monitor.history, monitor.alerts) == (
        log.baseline,
        log.history,
        log.alerts,
    )
    assert monitor.stop_reason == log.stop_reason != None  # noqa: E711


def test_log_and_state_version_3():
    """Of a run that was stopped, resumed, and stopped again."""
    log, monitor = read_log(FIXTURES / "log-v3.jsonl"), UniformityMonitor(held_out=held_out())
    state = torch.load(FIXTURES / "callbacks-v3.pt", weights_only=True)[monitor.state_key]
    monitor.load_state_dict(state)
    assert [report.epoch for report in log.history["projector"]] == list(range(9))
    assert ([(r.step, r.rate) for r in log.resumes], log.hyperparameters) == (
        [(48, 1e-3)],
        {"rate": "0.002"},
    )
    assert (log.diagnosis.causes[0], log.diagnosis.module) == ("learning_rate", "backbone.0")
    for name in ("baseline", "history", "alerts", "stop_reason", "diagnosis"):
        assert getattr(monitor, name) == getattr(log, name), name
    assert monitor.state_dict()["training"] == state["training"] | {
        "failed_rate": None,
        "blown_up_rate": None,
    }
    for name in ("start", "resumes", "best_kept"):
        assert monitor.state_dict()[name] == state[name], name


def test_state_version_4():
    """Of a run that was resumed with `resume_lr=`, and has kept a healthy checkpoint."""
    monitor = UniformityMonitor(held_out=held_out())
    state = torch.load(FIXTURES / "callbacks-v4.pt", weights_only=True)[monitor.state_key]
    monitor.load_state_dict(state)
    assert monitor.state_dict() | {"format_version": 4} == state | {"recoveries": []}
    assert (state["rate_limit"], state["healthy_checkpoint"][:2]) == ((1e-3, 1e-2), (2, 12))


def test_log_version_4_and_a_state_with_a_rollback():
    log, monitor = read_log(FIXTURES / "log-v4.jsonl"), UniformityMonitor(held_out=held_out())
    state = torch.load(FIXTURES / "callbacks-v4-recovered.pt", weights_only=True)
    monitor.load_state_dict(state[monitor.state_key])
    (recovery,) = monitor.recoveries
    assert (recovery.to_step, recovery.cause, recovery.learning_rate) == (48, "learning_rate", 2e-3)
    assert (list(log.recoveries), log.alerts) == (monitor.recoveries, monitor.alerts)
    assert (log.history, monitor.status) == (monitor.history, "healthy")


def test_log_and_state_version_4_with_two_held_out_sets():
    log = read_log(FIXTURES / "log-v4-two-sets.jsonl")
    monitor = UniformityMonitor(held_out={"domain": held_out(), "general": held_out()})
    (state,) = torch.load(FIXTURES / "callbacks-v4-two-sets.pt", weights_only=True).values()
    monitor.load_state_dict(state)
    assert (log.history, log.alerts) == (monitor.history, monitor.alerts)
    assert monitor.stop_reason == log.stop_reason != None  # noqa: E711
    places = {(alert.layer, alert.held_out) for alert in log.alerts}
    assert places == {("projector", "domain"), ("projector_general", "")}
    assert "training_loss" in log.history["projector"][-1].reference


def test_a_log_of_version_1_replays():
    result = CliRunner().invoke(main, ["replay", str(FIXTURES / "log-v1.jsonl")])
    assert (result.exit_code, "complete collapse" in result.output.lower()) == (0, True)


def test_a_report_is_frozen_and_round_trips():
    report = analyze(rows(), rows(seed=1))
    report = dataclasses.replace(report, metrics={**report.metrics, "gaussian_kl": float("inf")})
    assert Report.from_json(report.to_json()) == report == pickle.loads(pickle.dumps(report))
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.dim = 1
    with pytest.raises(TypeError):
        report.metrics["vne"] = 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 99}', "Upgrade"),
        ("[]", "no format_version"),
        ('{"format_version": 1}', "incomplete"),
    ],
)
def test_what_is_not_a_readable_report_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Report.from_json(text)


def test_a_log_survives_a_write_that_was_cut_short():
    path = Path("log.jsonl")
    lines = [
        log_lines({"z": [dataclasses.replace(analyze(rows()), epoch=epoch)]}, [], None)
        for epoch in range(3)
    ]
    for text in (lines[0], lines[1][:50], lines[2]):
        append(path, text)
    with pytest.warns(UserWarning, match=r"damaged lines.*\[2\]"):
        assert [report.epoch for report in read_log(path).history["z"]] == [0, 2]
