"""Falls in rank and spread: when they are warned, when stopped, and what may excuse them."""

import pytest

from benchmarks.scratch.scripted import ramp
from tests.rules.histories import Run, State

UNTRAINED = State(30, 0.05)
STOPPED = ["warning", "critical"]


def from_scratch(ranks, **measured):
    """It climbs to the first of these ranks and holds it, and then follows the rest."""
    climb = ramp(ranks[0] / 4, ranks[0], 6) + [ranks[0]] * 6
    start = State(30, 0.05, **measured, view_distance=0.6)
    return Run(start, [State(rank, **measured) for rank in climb + ranks])


def fine_tune(start, states):
    return Run(start, [start] * 4 + states, pretrained=True)


@pytest.mark.parametrize("measured", [{}, {"view_retrieval": 1.0}, {"view_retrieval": 0.014}])
@pytest.mark.parametrize("checks", [2, 20])
@pytest.mark.parametrize(
    ("end", "severities"), [(150, []), (85, ["warning"]), (21, STOPPED), (9, STOPPED)]
)
def test_a_quality_at_its_ceiling_or_at_chance_excuses_no_fall(measured, checks, end, severities):
    run = from_scratch(ramp(250, end, checks) + [end] * 8, **measured)
    assert run.severities == severities


def test_a_retrieval_that_could_have_fallen_excuses_a_fall():
    assert from_scratch([250] + [21] * 12, view_retrieval=0.6).status == "healthy"


def test_labels_that_are_learnt_need_no_more_directions():
    run = fine_tune(
        State(200, knn_accuracy=0.7, view_retrieval=1.0),
        [State(6, knn_accuracy=0.85, view_retrieval=0.3)] * 12,
    )
    assert (run.alerts, run.status) == ([], "healthy")


def test_labels_that_merely_hold_from_scratch_spare_the_stop_and_not_the_warning():
    run = from_scratch([250] + [21] * 12, knn_accuracy=0.7, view_retrieval=1.0)
    assert (run.severities, run.status) == (["warning"], "warning")


def test_the_rank_of_an_untrained_batchnorm_network_is_no_level():
    frozen = [State(36, 0.6, view_retrieval=0.3, view_distance=0.6)] * 12
    settled = [State(6, view_retrieval=0.3, view_distance=0.1)] * 20
    run = Run(UNTRAINED, frozen + settled)
    assert (run.alerts, run.status) == ([], "healthy")


@pytest.mark.parametrize(("pretrained", "severities"), [(True, ["warning"]), (False, STOPPED)])
def test_with_no_quality_only_trained_weights_are_spared_the_stop(pretrained, severities):
    run = Run(State(250), [State(250)] * 8 + [State(21)] * 8, pretrained)
    assert run.severities == severities


@pytest.mark.parametrize("start", [State(4, knn_accuracy=1.0), State(4, 0.3, knn_accuracy=1.0)])
def test_any_baseline_above_chance_counts(start):
    run = Run(start, [State(11, start.spread, knn_accuracy=0.2)] * 6)
    assert [(a.rule, a.severity) for a in run.alerts] == [("degraded", s) for s in STOPPED]


@pytest.mark.parametrize("state", [State(30, 0.0002), State(1.5), State(30, 1e-9)])
@pytest.mark.parametrize("start", [None, UNTRAINED, State(30, 0.0002), State(30, 0.4)])
def test_one_point_or_two_directions_are_never_green(start, state):
    run = Run(start, [state] * 12)
    assert "healthy" not in [run.up_to(checks).status for checks in range(1, 13)]
    assert run.status == "collapsed"


def test_a_layer_that_is_opening_out_cannot_be_judged_and_raises_no_alert():
    run = Run(State(30, 1e-4), [State(30, spread) for spread in ramp(2e-4, 1, 16)])
    assert (run.alerts, run.up_to(8).status, run.status) == ([], "cannot_judge", "healthy")


@pytest.mark.parametrize(("back", "status"), [(125, "warning"), (220, "healthy")])
def test_recovered_means_back_near_the_level(back, status):
    run = from_scratch([250, 90, 90] + [back] * 10)
    assert (run.status, "recovered" in run.severities) == (status, status == "healthy")


def test_a_fine_tune_that_stays_in_a_cone_does_not_recover():
    spreads = ramp(0.9, 0.005, 12) + [0.005] * 20
    run = fine_tune(
        State(45, view_retrieval=0.7), [State(45, s, view_retrieval=0.7) for s in spreads]
    )
    assert "recovered" not in run.severities
    assert run.status in ("warning", "collapsed")


def test_the_message_gives_the_level_that_the_rank_fell_from():
    run = from_scratch([250] + [21] * 4)
    level, now = (run.reports[at].metrics["centred_effective_rank"] for at in (12, -1))
    assert f"centred effective rank is {now:.3g}, down from {level:.3g}" in run.alerts[-1].message


@pytest.mark.parametrize(("spread", "status"), [(0.3, "warning"), (0.01, "collapsed")])
def test_a_class_of_97_percent_explains_only_so_much_of_a_fall_in_spread(spread, status):
    lopsided = {"knn_accuracy": 0.97, "majority": 0.97}
    assert Run(State(30, **lopsided), [State(30, spread, **lopsided)] * 12).status == status


def test_a_regression_that_learns_its_bins_in_two_directions_is_only_warned():
    states = [State(rank, 0.9, knn_accuracy=0.6) for rank in [12, 10, 6, 3] + [2.1] * 12]
    assert Run(State(15, 0.3, knn_accuracy=0.22), states).severities == ["warning"]


def test_rows_that_draw_together_while_their_classes_are_sorted_are_only_warned():
    states = [State(8, 5e-4, knn_accuracy=0.96)] * 6
    assert Run(State(20, 0.17, knn_accuracy=0.85), states).severities == ["warning"]


def test_a_shared_mean_that_comes_with_better_quality_is_only_warned():
    states = [State(12, 0.3, knn_accuracy=0.6)] * 12
    assert Run(State(26, 1.0, knn_accuracy=0.21), states).severities == ["warning"]


def test_labels_that_an_untrained_network_told_apart_leave_a_fall_warned():
    run = from_scratch([77] + [6] * 12, knn_accuracy=1.0, view_retrieval=1.0)
    assert run.severities == ["warning"]
