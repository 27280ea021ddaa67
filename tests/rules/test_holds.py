"""The evidence that holds back a stop, each beside the same run without it."""

from dataclasses import replace

import pytest

from tests.rules.histories import BARLOW, CLASSIFIER, CONTRASTIVE, VAE, Run, State, after
from tests.rules.scripted import ramp, stamped
from uniformity_monitor.rules import replay

STOPPED = [("warning", 1), ("critical", 3)]
UNTRAINED = State(30, 1e-4)


@pytest.mark.parametrize(("rising", "stop"), [(0, 7), (4, 7), (12, 15), (30, None)])
def test_no_stop_until_the_learning_rate_has_warmed_up(rising, stop):
    run = Run(UNTRAINED, [UNTRAINED] * 30, rising=rising)
    assert run.stop == stop
    assert (run.up_to(rising or 4).alerts, run.up_to(rising or 4).status) == ([], "cannot_judge")


def test_frequent_checks_do_not_shorten_the_warm_up():
    run = Run(UNTRAINED, [UNTRAINED] * 60, steps=2, checks_an_epoch=1000)
    assert run.stop == 4 * 20 // 2 + 3
    states = [State(30)] * 4 + [State(2)] * 60
    warning, stop = Run(None, states, steps=2, checks_an_epoch=1000).alerts
    assert "it lasts until step 82, or epoch 4 if that is sooner" in warning.message
    assert stop.step == 82 + 2 * 2


def test_the_rank_that_an_untrained_network_keeps_through_the_warm_up_is_no_reference():
    states = [State(36, 0.6)] * 12 + [State(6)] * 20
    assert Run(UNTRAINED, states, rising=12).alerts == []
    assert Run(UNTRAINED, states).stop == 15


def test_no_warm_up_excuses_constant_output_or_the_loss_of_what_was_learnt():
    assert Run(UNTRAINED, [State(30, 0)] * 9, rising=9).stop == 3
    assert Run(UNTRAINED, [State(30)] * 4 + [UNTRAINED] * 5, rising=9).stop == 7
    qualities = [State(30, view_retrieval=each) for each in [0.1] + [0.8] * 4 + [0.1] * 5]
    assert Run(qualities[0], qualities[1:], rising=9).stop == 7


def test_a_layer_that_climbs_out_of_one_point_raises_no_alert():
    run = Run(State(30, 1e-9), [State(30, spread) for spread in ramp(2e-9, 1, 30)])
    assert (run.alerts, run.up_to(8).status, run.status) == ([], "cannot_judge", "healthy")


def test_a_rank_that_climbs_under_the_floor_is_only_warned_unless_it_has_been_healthy():
    climb = [State(rank) for rank in ramp(1.2, 2.2, 12)]
    run = Run(UNTRAINED, climb)
    assert run.severities == ["warning"]
    assert "There is no stop while it is still climbing from 1.2." in run.alerts[0].message
    assert Run(UNTRAINED, [State(30)] * 8 + climb).stop == 11


@pytest.mark.parametrize(
    ("spread", "rank", "events"),
    [(0.8, 20, [("warning", 1)]), (0.03, 20, STOPPED), (0.8, 2, STOPPED)],
)
def test_no_stop_while_batchnorm_lags(spread, rank, events):
    evidence = {**CONTRASTIVE, "train_mode_spread": spread, "train_mode_rank": rank}
    assert after(State(30), State(30, 1e-5), evidence) == events


@pytest.mark.parametrize(("spread", "status"), [(0.8, "warning"), (1e-9, "collapsed")])
def test_one_point_is_not_called_collapsed_while_batchnorm_lags(spread, status):
    evidence = {**CONTRASTIVE, "train_mode_spread": spread, "train_mode_rank": 20}
    assert Run(None, [State(30)] * 8 + [State(30, 1e-9)], evidence=evidence).status == status


def test_a_rank_too_collapsed_to_judge_goes_on_counting():
    run = Run(None, [State(30)] * 8 + [State(2), State(30, 1e-4), State(30, 1e-4)])
    (stop,) = [alert for alert in run.alerts if alert.severity == "critical"]
    assert (stop.rule, run.stop) == ("dimensional_collapse", 11)


@pytest.mark.parametrize(("accuracy", "rules"), [(0.7, []), (0.45, ["degraded"])])
def test_plain_accuracy_shows_learning_where_the_balanced_one_is_too_noisy(accuracy, rules):
    def report(state):
        plain = state.report(knn_balanced_accuracy=0.2, balanced_rows=8, **CLASSIFIER)
        return replace(plain, metrics={**plain.metrics, "knn_balanced_accuracy": 0.4})

    baseline = replace(report(State(9, 0.6, knn_accuracy=0.45)), epoch=0, step=0)
    history = stamped([report(State(9, 0.6, knn_accuracy=accuracy))] * 12)
    assert [alert.rule for alert in replay(history, baseline=baseline)] == rules


def test_a_sample_of_one_class_is_not_judged_under_a_supervised_loss():
    states = [State(30)] * 8 + [State(1.5, 1e-4)] * 8
    run = Run(None, states, evidence={**CLASSIFIER, "classes": 1})
    assert (run.alerts, run.status) == ([], "cannot_judge")
    assert run.up_to(8).status == "cannot_judge"
    assert Run(None, states, evidence={**CONTRASTIVE, "classes": 1}).stop == 11


@pytest.mark.parametrize(
    ("supervised", "accuracy", "events"),
    [(1, 0.8, []), (0, 0.8, [("warning", 1)]), (1, 0.6, STOPPED)],
)
def test_no_stop_for_a_fall_in_rank_while_quality_has_risen(supervised, accuracy, events):
    evidence = {**CONTRASTIVE, "supervised": supervised, "classes": 100}
    fallen = State(10, knn_accuracy=accuracy)
    assert after(State(80, knn_accuracy=0.6), fallen, evidence) == events


@pytest.mark.parametrize(("retrieval", "stop"), [(0.6, None), (0.99, 3)])
def test_a_fine_tune_that_keeps_a_quality_with_room_to_fall_keeps_running(retrieval, stop):
    start = State(120, view_retrieval=retrieval)
    run = Run(start, [replace(start, rank=20)] * 9, pretrained=True, evidence=CONTRASTIVE)
    assert (run.stop, run.severities[0]) == (stop, "warning")


@pytest.mark.parametrize(("spread", "severities"), [(0.2, []), (0.05, ["warning"])])
def test_a_fine_tune_that_keeps_its_quality_may_gain_a_mean(spread, severities):
    start = State(120, view_retrieval=0.99)
    run = Run(start, [replace(start, spread=spread)] * 9, pretrained=True, evidence=CONTRASTIVE)
    assert run.severities == severities


@pytest.mark.parametrize(
    ("batchnorm", "rank", "spread", "stop"),
    [(1, 100, 0.75, 7), (1, 30, 0.75, 3), (0, 100, 0.75, 3)],
)
def test_pretrained_batchnorm_gets_a_warm_up_while_it_adapts(batchnorm, rank, spread, stop):
    start, dip = State(44, 0.6, view_retrieval=0.35), State(rank, spread, view_retrieval=0.17)
    assert Run(start, [dip] * 9, pretrained=True, evidence={"batchnorm": batchnorm}).stop == stop


def test_a_fine_tune_of_which_nothing_is_known_is_stopped_only_at_nearly_one_point():
    run = Run(State(200), [State(4)] * 9, pretrained=True)
    assert run.severities == ["warning"]
    assert "no stop without labels or a second view" in run.alerts[0].message
    assert replace(run, evidence=CONTRASTIVE).stop == 3
    assert replace(run, states=[State(30, 2e-4)] * 9).stop == 3


def test_a_dominant_class_explains_only_so_much_of_a_fall_in_spread():
    lopsided = {"knn_accuracy": 0.97, "majority": 0.97}
    evidence = {**CONTRASTIVE, "supervised": 1}
    assert after(State(30, **lopsided), State(30, 0.05, **lopsided), evidence) == []
    assert after(State(30, **lopsided), State(30, 0.02, **lopsided), evidence) == STOPPED


def test_a_spread_that_climbs_back_from_its_first_dip_is_not_stopped():
    climb = [State(1.2, spread) for spread in ramp(0.002, 0.01, 12)]
    regression = {**CLASSIFIER, "needed_dims": 1}
    assert Run(State(20, 0.23), climb, evidence=regression).alerts == []
    assert Run(State(20, 0.23), climb[:1] * 12, evidence=regression).stop == 7


def test_a_vae_whose_means_are_still_growing_is_not_stopped():
    growing = [State(8, size=size) for size in ramp(0.06, 0.28, 12)]
    assert Run(State(8, 0.1, size=0.05), growing, evidence=VAE).alerts == []
    assert Run(State(8, 0.1, size=0.05), [State(8)] * 6 + growing, evidence=VAE).stop == 9


def test_a_vae_is_only_warned_of_its_rank():
    assert after(State(8), State(1.5), VAE) == [("warning", 1)]


@pytest.mark.parametrize(("batchnorm", "stop"), [(1, None), (0, 7)])
def test_the_size_before_batchnorm_has_seen_the_data_is_no_reference(batchnorm, stop):
    evidence = {**BARLOW, "batchnorm": batchnorm}
    assert Run(State(30, size=255), [State(30)] * 12, evidence=evidence).stop == stop
