"""The example: a real MiniLM that learns plants, and forgets the rest or does not."""

import pytest

from examples import forgetting
from tests.console import printed


@pytest.fixture(scope="module")
def data():
    return forgetting.plants_and_the_rest(forgetting.NOUNS)


def change(monitor, key):
    start, end = monitor.baseline[key], monitor.history[key][-1]
    return end.metrics["view_retrieval"] - start.metrics["view_retrieval"]


def test_a_hard_fine_tune_keeps_its_domain_and_loses_the_rest(data, capsys):
    monitor = forgetting.fine_tune(*data, forgetting.HARD)
    assert {alert.layer for alert in monitor.alerts} == {"projector_general"}
    assert change(monitor, "projector") > 0 > change(monitor, "projector_general") + 0.05
    verdict = printed(capsys).partition("Verdict: ")[2]
    assert "projector scores " in verdict
    assert "projector_general scores worse than at the start (view retrieval" in verdict


def test_a_gentle_one_is_quiet(data):
    monitor = forgetting.fine_tune(*data, forgetting.GENTLE)
    assert (monitor.status, monitor.alerts) == ("healthy", [])
