"""What the log's reader recovers from lines that hold only text."""

from dataclasses import replace

import pytest
import torch

from uniformity_monitor import analyze
from uniformity_monitor._core.alert import read_alert, without_advice, without_onset
from uniformity_monitor._record.log import append, log_lines, read_log
from uniformity_monitor.rules import replay
from uniformity_monitor.rules._verdict import VerdictInputs

POINT = [replace(analyze(torch.ones(64, 8)), epoch=n, step=100 * n) for n in range(1, 5)]


def test_an_alert_has_the_same_parts_after_it_is_stored(tmp_path):
    alert = replay(POINT)[-1]
    alert = replace(alert, diagnosis="Cause: x.", message=f"Cause: x. {alert.message}")
    append(tmp_path / "log.jsonl", log_lines({"projector": POINT}, [alert], None))
    (stored,) = read_log(tmp_path / "log.jsonl").alerts
    assert "advice" not in alert.to_dict()
    assert stored.advice == alert.advice != ""
    assert f"{without_advice(stored)} {stored.advice}" == alert.message
    assert without_onset(stored) == without_advice(alert).replace("Since epoch 1 (step 100): ", "")


def test_the_causes_that_end_an_old_alert_are_its_advice():
    message = "One point. Likely causes: no negatives."
    alert = read_alert({"layer": "a", "rule": "b", "severity": "warning", "message": message})
    assert without_advice(alert) == "One point."


@pytest.mark.parametrize(
    ("reason", "stopped"),
    [("Stopped at epoch 4.", True), ("Ended at epoch 4 with non-finite weights.", False)],
)
def test_a_fit_that_ran_to_its_end_is_not_said_to_be_stopped(reason, stopped, tmp_path):
    append(tmp_path / "log.jsonl", log_lines({"projector": POINT}, [], reason))
    log = read_log(tmp_path / "log.jsonl")
    verdict = VerdictInputs().verdict(log.stop_reason, ran_to_end=log.ran_to_end)
    assert ("was stopped" in str(verdict)) == stopped
