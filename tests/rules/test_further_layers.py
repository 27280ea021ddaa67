"""The layers that a monitor adds by itself are warned of a collapse, and do nothing else."""

from dataclasses import replace

import pytest
import torch

from tests.rules.backbones import PRETRAINED, judge, of_a_layer, rows, status_alone
from tests.rules.histories import random_run
from uniformity_monitor import Alert
from uniformity_monitor._core.metric_table import WARNS_ONLY
from uniformity_monitor.rules import Finding, Threshold, replay
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._verdict import verdict_inputs

FURTHER = {WARNS_ONLY: 1}
QUIET = [], "healthy"
COLLAPSES = {
    "complete_collapse": torch.ones(256, 64),
    "dimensional_collapse": rows(4),
    "non_finite": torch.full((256, 64), torch.nan),
}


@pytest.mark.parametrize("rule", COLLAPSES)
def test_a_collapse_is_warned_at_once_and_is_critical_only_for_a_layer_that_may_stop(rule):
    def run(keys):
        sound, collapsed = of_a_layer(rows(40), keys), of_a_layer(COLLAPSES[rule], keys)
        return judge(sound, [sound] * 8 + [collapsed] * 6)

    assert run(FURTHER) == ([(8, rule, "warning")], "warning")
    assert run({})[1] == "collapsed"


def test_a_layer_that_is_one_point_from_the_start_is_warned_at_the_first_check():
    point = of_a_layer(torch.ones(256, 64), FURTHER)
    for start in (point, None):
        assert judge(start, [point] * 12) == ([(0, "complete_collapse", "warning")], "warning")
    assert status_alone(point) == "warning"


@pytest.mark.parametrize("spike", [1.0, PRETRAINED])
def test_quality_far_under_the_baseline_is_warned(spike):
    labels = torch.arange(256) % 8
    good, lost = (of_a_layer(rows() + k * rows()[labels], FURTHER, labels=labels) for k in (1, 0))
    alerts, status = judge(good, [lost] * 5, spike)
    assert "degraded" in [rule for _, rule, _ in alerts]
    assert status == "warning"


def test_a_dip_at_the_start_of_training_is_not_warned():
    def run(keys):
        start, dip = (of_a_layer(rows() + mean, keys) for mean in (2, 6))
        return judge(start, [dip] * 6 + [start])

    assert run(FURTHER) == QUIET
    assert run({})[0]


def test_it_never_makes_a_run_one_that_cannot_be_judged():
    for z in (rows(n=8), rows() + 30):
        assert judge(None, [of_a_layer(z, FURTHER)] * 2) == QUIET
        assert judge(None, [of_a_layer(z, {})] * 2)[1] == "cannot_judge"
    assert status_alone(of_a_layer(rows(n=8), FURTHER)) == "healthy"
    report = replace(of_a_layer(rows(), FURTHER), epoch=0, step=1)
    blind = Alert(layer="backbone", rule="blind", severity="warning", message="", epoch=0, step=1)
    for reports in ([report], []):
        histories = {"backbone": Track(reports, report).history()}
        assert verdict_inputs([blind], histories).verdict().status == "healthy"


def test_a_mean_that_is_usual_after_a_relu_is_no_warning_in_an_evaluation():
    z = rows() + 2.5
    assert status_alone(of_a_layer(z, FURTHER)) == "healthy"
    assert status_alone(of_a_layer(z, {})) == "warning"


def test_the_users_rules_apply_only_if_they_opt_in():
    class Always:
        name = "always"

        def __call__(self, history):
            return Finding("critical", "Always.")

    checks, own = [of_a_layer(rows(), FURTHER)] * 4, Always()
    assert judge(None, checks, rules=[own, Threshold("spread", below=2)]) == QUIET
    own.judges_further_layers = True
    assert judge(None, checks, rules=[own]) == ([(0, "always", "warning")], "warning")


@pytest.mark.parametrize("seed", range(40))
def test_whatever_would_stop_another_layer_is_a_warning(seed):
    run = random_run(seed)
    baseline, *reports = (
        r and replace(r, reference={**r.reference, **FURTHER}) for r in (run.baseline, *run.reports)
    )
    alerts = replay(reports, baseline=baseline)
    verdict = verdict_inputs(alerts, {"projector": Track(reports, baseline).history()}).verdict()
    assert verdict.status in ("healthy", "warning")
    assert all(alert.severity != "critical" for alert in alerts)
    assert {a.rule for a in run.alerts if a.severity == "critical"} <= {a.rule for a in alerts}
