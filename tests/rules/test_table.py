"""Each row of the table in docs/alerts.md: where it warns, where a check is bad, and the count."""

from dataclasses import replace

import pytest

from tests.rules.histories import (
    BARLOW,
    CLASSIFIER,
    CONTRASTIVE,
    DOT_PRODUCT,
    VAE,
    Run,
    State,
    after,
)
from tests.rules.scripted import ramp
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._standing import last_healthy, worst_problem

QUIET, WARNED, STOPPED = [], [("warning", 1)], [("warning", 1), ("critical", 3)]


@pytest.mark.parametrize(("spread", "events"), [(0.63, QUIET), (0.62, WARNED), (0.49, STOPPED)])
@pytest.mark.parametrize("loss", [CONTRASTIVE, {}], ids=["known", "unknown"])
def test_spread_against_its_reference(spread, events, loss):
    assert after(State(100), State(100, spread), loss) == events


@pytest.mark.parametrize(("spread", "events"), [(0.11, QUIET), (0.09, WARNED), (0.04, STOPPED)])
@pytest.mark.parametrize("loss", [DOT_PRODUCT, CLASSIFIER])
def test_a_loss_that_reads_the_scale_may_ask_for_a_mean(spread, events, loss):
    assert after(State(100), State(100, spread), loss) == events


@pytest.mark.parametrize(("spread", "events"), [(1e-5, QUIET), (1e-9, STOPPED)])
def test_a_loss_that_ignores_the_mean_is_stopped_only_at_one_point(spread, events):
    assert after(State(100), State(100, spread), BARLOW) == events


@pytest.mark.parametrize(
    ("loss", "size", "events"),
    [
        (BARLOW, 0.51, QUIET),
        (BARLOW, 0.49, WARNED),
        (BARLOW, 0.32, STOPPED),
        (DOT_PRODUCT, 0.32, STOPPED),
        (CLASSIFIER, 0.07, QUIET),
        (CLASSIFIER, 0.06, WARNED),
        (CLASSIFIER, 0.03, STOPPED),
        (CONTRASTIVE, 0.001, QUIET),
    ],
)
def test_size_against_its_reference(loss, size, events):
    assert after(State(100), State(100, size=size), loss) == events


@pytest.mark.parametrize(("size", "stop"), [(0.31, None), (0.29, 7)])
def test_the_means_of_a_vae_against_its_prior(size, stop):
    run = Run(State(8, 0.1, size=0.1), [State(8, size=size)] * 12, evidence=VAE)
    assert run.stop == stop
    assert stop is None or "size of 0.29" in run.alerts[-1].message


@pytest.mark.parametrize(("rank", "events"), [(21, QUIET), (19, WARNED), (12, STOPPED)])
def test_rank_against_its_reference(rank, events):
    assert after(State(40), State(rank), CONTRASTIVE) == events


@pytest.mark.parametrize(
    ("needed", "rank", "events"), [(9, 5, QUIET), (9, 4, WARNED), (9, 2.9, STOPPED), (1, 1, QUIET)]
)
def test_no_more_directions_are_expected_than_the_loss_needs(needed, rank, events):
    assert after(State(100), State(rank), {**CLASSIFIER, "needed_dims": needed}) == events


def test_nor_more_than_the_samples_classes_fill():
    many = {**CLASSIFIER, "needed_dims": 999}
    assert after(State(100), State(2), many) == STOPPED
    assert after(State(100), State(2), {**many, "classes": 3}) == QUIET


@pytest.mark.parametrize(
    ("state", "events"),
    [
        (State(3.5), []),
        (State(3.3), [("warning", 5)]),
        (State(2.2), [("warning", 5), ("critical", 7)]),
        (State(30, 0.11), []),
        (State(30, 0.09), [("warning", 5)]),
        (State(30, 0.0009), [("warning", 5), ("critical", 7)]),
    ],
)
def test_the_floors(state, events):
    assert Run(state, [state] * 12, evidence=CONTRASTIVE).events == events


@pytest.mark.parametrize(("now", "events"), [(0.68, QUIET), (0.64, WARNED), (0.59, STOPPED)])
def test_quality_against_the_pretrained_model(now, events):
    start = State(100, view_retrieval=0.8)
    assert Run(start, [replace(start, view_retrieval=now)] * 6, pretrained=True).events == events


@pytest.mark.parametrize(("now", "events"), [(0.52, QUIET), (0.5, WARNED), (0.4, STOPPED)])
def test_quality_against_its_best(now, events):
    best = State(100, view_retrieval=0.8)
    assert after(best, replace(best, view_retrieval=now), CONTRASTIVE) == events


def test_a_fall_in_quality_within_the_sampling_noise_is_none():
    start = State(30, view_retrieval=0.08)
    assert Run(start, [replace(start, view_retrieval=0.059)] * 9, pretrained=True).events == QUIET


@pytest.mark.parametrize(("distance", "events"), [(0.5, QUIET), (0.6, WARNED), (0.71, STOPPED)])
def test_the_distance_between_views(distance, events):
    close = State(100, view_retrieval=0.8, view_distance=0.2)
    assert after(close, replace(close, view_distance=distance), CONTRASTIVE) == events


@pytest.mark.parametrize(
    "state",
    [
        State(100, view_retrieval=0.014, view_distance=1),
        State(100, knn_accuracy=0.2),
        State(100, view_retrieval=0.1, view_distance=0.5),
    ],
)
def test_a_run_that_learns_nothing_is_never_healthy_and_never_stopped(state):
    run = Run(state, [state] * 20, evidence=CONTRASTIVE)
    assert run.events == [("warning", 10)]
    assert "nothing is being learnt" in run.alerts[0].message
    assert {run.up_to(checks).status for checks in range(1, 21)} == {"cannot_judge", "warning"}


def test_a_good_check_resets_the_count_and_every_check_counts():
    states = [State(rank) for rank in [40] * 100 + [12, 12, 15, 12, 12, 12]]
    for cadence in ({}, {"steps": 1, "checks_an_epoch": 1000}):
        assert Run(None, states, **cadence).events == [("warning", 101), ("critical", 106)]


@pytest.mark.parametrize(
    ("rank", "outlook"),
    [
        (12, "This is bad check 1 of 3."),
        (19, "It stays a warning unless the value goes under 12.7."),
    ],
)
def test_a_warning_gives_the_reference_and_says_where_the_count_stands(rank, outlook):
    run = Run(None, [State(40)] * 8 + [State(rank)])
    level, now = (run.reports[at].metrics["centred_effective_rank"] for at in (0, -1))
    (alert,) = run.alerts
    assert (
        f"{now:.3g} of 256 directions (centred effective rank), down from {level:.3g} earlier"
        in alert.message
    )
    assert f"{outlook} To check:" in alert.message


@pytest.mark.parametrize(("back", "status"), [(125, "warning"), (220, "healthy")])
def test_recovered_means_back_near_the_reference(back, status):
    run = Run(None, [State(rank) for rank in [250] * 8 + [90, 90] + [back] * 10])
    assert (run.status, "recovered" in run.severities) == (status, status == "healthy")


def test_a_warning_does_not_end_while_its_measure_stays_low():
    fallen = [State(30, 0.35, knn_accuracy=0.5), *[State(30, 0.32, knn_accuracy=0.7)] * 9]
    run = Run(None, [State(30, knn_accuracy=0.5)] * 8 + fallen, evidence=CONTRASTIVE)
    assert (run.severities, run.status) == (["warning"], "warning")


@pytest.mark.parametrize(("retrieval", "status"), [(0.42, "warning"), (0.58, "healthy")])
def test_rank_without_quality_is_no_recovery(retrieval, status):
    states = [State(60, view_retrieval=0.6)] * 8 + [State(10, view_retrieval=0.42)] * 2
    run = Run(None, states + [State(60, view_retrieval=retrieval)] * 9, evidence=CONTRASTIVE)
    assert run.status == status


@pytest.mark.parametrize("state", [State(30, 0.0002), State(1.5), State(30, 1e-9)])
@pytest.mark.parametrize("start", [None, State(30, 0.05), State(30, 0.0002), State(30, 0.4)])
def test_one_point_or_two_directions_are_never_green(start, state):
    run = Run(start, [state] * 12)
    assert "healthy" not in [run.up_to(checks).status for checks in range(1, 13)]
    assert run.status == "collapsed"


@pytest.mark.parametrize("measured", [{}, {"view_retrieval": 1.0}, {"knn_accuracy": 0.7}])
def test_a_slow_fall_is_stopped_while_quality_merely_holds(measured):
    ranks = [78] * 8 + ramp(78, 3.5, 30)
    run = Run(None, [State(rank, **measured) for rank in ranks], evidence=CONTRASTIVE)
    assert run.status == "collapsed"


def test_a_warning_quotes_the_nearer_of_two_lines():
    (alert,) = Run(None, [State(6)] * 8 + [State(2.7)]).alerts
    assert "unless the value goes under 2.25." in alert.message


def test_the_last_healthy_check_before_a_fall_in_size_is_found():
    run = Run(None, [State(100)] * 8 + [State(100, size=0.1)] * 3, evidence=BARLOW)
    history = History(run.reports)
    assert last_healthy(history, worst_problem(history, "complete_collapse")) is history[7]
