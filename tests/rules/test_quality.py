"""Fine-tunes, which are judged by their quality against a baseline."""

from dataclasses import replace

import pytest

from benchmarks.scratch.scripted import report, stamped
from uniformity_monitor.rules import Degraded, replay

KNN, RETRIEVAL = "knn_accuracy", "view_retrieval"


def check(rank, spread=0.9, rows=256, **quality):
    plain = report(rank, spread, rows, 384)
    chance = {name: {KNN: 1 / 3, RETRIEVAL: 0.02}[name] for name in quality}
    return replace(
        plain, metrics={**plain.metrics, **quality}, reference={**plain.reference, **chance}
    )


def alerts(start, checks, *, steps=8, checks_an_epoch=1000):
    return replay(stamped(checks, steps, checks_an_epoch), baseline=replace(start, epoch=0, step=0))


def kinds(found):
    return {(alert.rule, alert.severity) for alert in found}


START = check(200, view_retrieval=0.58)
each_cadence = pytest.mark.parametrize("checks_an_epoch", [1, 1000])


@each_cadence
@pytest.mark.parametrize(
    "now", [check(30, 0.27, view_retrieval=0.34), check(10, 0.98, view_retrieval=0.37)]
)
def test_a_loss_before_the_first_check_warns_at_once_and_stops_within_its_patience(
    now, checks_an_epoch
):
    warning, critical = (
        a
        for a in alerts(START, [now] * 12, checks_an_epoch=checks_an_epoch)
        if a.rule == "degraded"
    )
    assert (warning.step, critical.step, critical.severity) == (
        8,
        8 * Degraded.patience,
        "critical",
    )
    assert (
        "Loss of quality: view retrieval has fallen from 0.58 at the start to 0.3"
        in critical.message
    )
    assert "To check: whether the held-out samples" in critical.message
    assert len(critical.message) < 320


@each_cadence
def test_learning_a_few_classes_is_quiet(checks_an_epoch):
    start = check(200, knn_accuracy=0.9, view_retrieval=0.58)
    checks = [check(180, knn_accuracy=0.9, view_retrieval=0.58)] * 8 + [
        check(2, 0.67, knn_accuracy=0.95, view_retrieval=0.1)
    ] * 20
    assert alerts(start, checks, checks_an_epoch=checks_an_epoch) == []


def test_learning_a_few_classes_from_scratch_is_quiet():
    checks = [check(20, knn_accuracy=0.8)] * 8 + [check(1.9, knn_accuracy=0.98)] * 20
    assert alerts(check(13, 0.02, knn_accuracy=0.7), checks, checks_an_epoch=1) == []


def test_with_no_quality_a_fall_from_the_baseline_only_warns_and_says_what_to_give():
    (alert,) = alerts(check(200), [check(180)] * 8 + [check(4)] * 20, checks_an_epoch=1)
    assert alert.severity == "warning"
    assert "Give labels or a second view" in alert.message


def test_nearly_one_point_is_stopped_even_so():
    found = alerts(check(200), [check(30, 0.00016)] * 5, checks_an_epoch=1)
    assert ("complete_collapse", "critical") in kinds(found)


def test_a_narrow_cone_that_keeps_its_quality_is_told_to_centre():
    (alert,) = alerts(START, [check(150, 0.06, view_retrieval=0.58)] * 20, checks_an_epoch=1)
    assert alert.severity == "warning"
    assert "subtract their mean" in alert.message


@pytest.mark.parametrize(("rows", "warned"), [(40, False), (2000, True)])
def test_a_fall_within_the_sampling_noise_is_none(rows, warned):
    found = alerts(
        check(30, rows=rows, view_retrieval=0.58), [check(30, rows=rows, view_retrieval=0.47)] * 9
    )
    assert kinds(found) == ({("degraded", "warning")} if warned else set())


def test_a_fall_from_the_best_must_go_further_than_one_from_the_baseline():
    start, best = check(200, view_retrieval=0.17), [check(200, view_retrieval=0.6)] * 8
    for later, critical in [(0.4, False), (0.2, True)]:
        found = alerts(start, best + [check(190, view_retrieval=later)] * 6, checks_an_epoch=1)
        assert (("degraded", "critical") in kinds(found)) == critical


def test_a_dip_while_the_rows_open_out_is_quiet():
    assert (
        alerts(check(44, 0.6, view_retrieval=0.35), [check(100, 0.75, view_retrieval=0.17)] * 6)
        == []
    )


def test_a_dip_of_a_few_steps_only_warns():
    checks = [check(190, view_retrieval=0.3)] * 5 + [START] * 5
    assert [alert.severity for alert in alerts(START, checks, steps=1)] == ["warning", "recovered"]


@pytest.mark.parametrize(("later", "severities"), [(0.75, []), (0.6, ["warning", "critical"])])
def test_what_an_untrained_network_scored_counts_at_twice_the_loss(later, severities):
    found = alerts(check(13, 0.02, knn_accuracy=0.9), [check(8, knn_accuracy=later)] * 20)
    assert [alert.severity for alert in found] == severities
