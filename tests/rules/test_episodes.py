"""Episodes, messages and settings."""

import pickle
from dataclasses import dataclass, replace

import pytest
import torch

from tests.rules.scripted import report, stamped
from uniformity_monitor import analyze
from uniformity_monitor.rules import (
    CompleteCollapse,
    DimensionalCollapse,
    Finding,
    Misalignment,
    NonFinite,
    Threshold,
    default_rules,
    replay,
)
from uniformity_monitor.rules._episodes import open_alerts, review

RANK = "centred_effective_rank"


def ranks(*values):
    return stamped([report(value, n_samples=10**9) for value in values])


def events(history, *rules):
    return [(alert.severity, alert.epoch) for alert in replay(history, rules or None)]


def test_an_episode_warns_escalates_and_recovers_once_each():
    alerts = replay(ranks(9, 9, 3, 3, 3, 3, 3, 8), [Threshold(RANK, below=5)], layer="head")
    assert [(a.severity, a.epoch, a.step) for a in alerts] == [
        ("warning", 2, 300),
        ("critical", 4, 500),
        ("recovered", 7, 800),
    ]
    assert {(a.layer, a.since_epoch, a.since_step) for a in alerts} == {("head", 2, 300)}
    assert alerts[1].message == f"Since epoch 2 (step 300): {RANK} is 3, below the threshold of 5."
    assert "centred effective rank is 8 (was 3)" in alerts[2].message
    assert open_alerts(alerts[:2]) == [alerts[1]]
    assert open_alerts(alerts) == []


def test_a_value_that_hovers_at_a_threshold_does_not_flap():
    found = events(ranks(*[4.9, 5.1] * 20, 6, 6, 6), Threshold(RANK, below=5))
    assert found == [("warning", 0), ("recovered", 1), ("warning", 2), ("recovered", 42)]


def test_a_critical_alert_ends_at_the_first_clear_check_even_after_a_relapse():
    found = events(ranks(3, 9, 3, 3, 9), Threshold(RANK, below=5, patience=2))
    assert found[-2:] == [("critical", 3), ("recovered", 4)]


@pytest.mark.parametrize("worse", [torch.ones(64, 8), torch.full((64, 8), torch.nan)])
def test_getting_worse_is_not_a_recovery(worse):
    alerts = replay(stamped([report(30)] * 6 + [report(1.2)] * 3 + [analyze(worse)] * 3))
    assert [a.severity for a in alerts] == ["warning", "critical"] * 2


def test_layers_have_their_own_episodes():
    rules, history = [Threshold(RANK, below=5)], ranks(3)
    first = review("a", history, [], rules)
    assert [alert.layer for alert in review("b", history, first, rules)] == ["b"]
    assert review("a", history, first, rules) == []


def test_threshold_options():
    history = ranks(20, 20, 20, 20, 7)
    assert events(history, Threshold(RANK, above=10, warmup=2, patience=2)) == [
        ("warning", 2),
        ("critical", 3),
        ("recovered", 4),
    ]
    mild = Threshold(RANK, below=8, above=10, severity="warning")
    assert events(history, mild) == [("warning", 0)]
    assert events(history, Threshold("alignment", above=0)) == []


def test_a_misspelt_metric_lists_the_real_ones():
    with pytest.raises(ValueError, match=r"'sprad'.*spread"):
        replay(ranks(3), [Threshold("sprad", below=1)])


@dataclass(frozen=True)
class Constant:
    result: object
    name: str = "constant"

    def __call__(self, history):
        return self.result


def test_a_users_rule_needs_no_base_class_and_reports_need_no_epoch():
    (alert,) = replay([report(3)] * 2, [Constant(Finding("critical", "Bad."))])
    assert (alert.rule, alert.severity, alert.message) == ("constant", "critical", "Bad.")


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: replay(ranks(3), [NonFinite]), TypeError, r"Pass NonFinite\(\)"),
        (lambda: replay(ranks(3), [len]), TypeError, "needs a name"),
        (lambda: replay(ranks(3), [NonFinite()] * 2), ValueError, "Two rules"),
        (lambda: replay(ranks(3), [Constant(True)]), TypeError, "Finding or None, not True"),
        (lambda: replay({"projector": ranks(3)}), TypeError, "one layer's Reports"),
        (lambda: Finding("fatal", ""), ValueError, "'fatal'"),
        (lambda: CompleteCollapse(patience=0), ValueError, "patience.*at least 1, not 0"),
        (lambda: CompleteCollapse(floor=float("nan")), ValueError, "floor.*nan"),
        (lambda: DimensionalCollapse(fall=3), ValueError, "fall.*from 0 to 1, not 3"),
        (lambda: DimensionalCollapse(warmup=1.5), ValueError, "warmup.*integer"),
        (lambda: Misalignment(rise="2"), ValueError, "rise.*'2'"),
        (lambda: NonFinite(patience=True), ValueError, "patience.*True"),
        (lambda: Threshold("vne"), ValueError, "below= or above="),
        (lambda: Threshold("vne", below=2, above=1), ValueError, "Every value"),
        (lambda: Threshold("vne", below=2, severity="stop"), ValueError, "'stop'"),
    ],
)
def test_bad_input_names_its_cause(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_rules_survive_pickling():
    rules = [*default_rules(), Threshold("vne", below=2)]
    assert pickle.loads(pickle.dumps(rules)) == rules


@pytest.mark.parametrize("rule", [CompleteCollapse(), DimensionalCollapse()])
@pytest.mark.parametrize(("patience", "warmup"), [(1, 0), (1, 5), (6, 0), (40, 5)])
def test_patience_is_the_bad_checks_before_a_stop(rule, patience, warmup):
    bad = report(30, spread=0.01) if isinstance(rule, CompleteCollapse) else report(1.2)
    history = stamped([report(30)] * 50 + [bad] * 45)
    found = events(history, replace(rule, patience=patience, warmup=warmup))
    assert found[-1] == ("critical", 49 + patience)
