"""What holds of the default rules on any history. `RULE_DRAWS=20000 pytest` makes more draws."""

import cProfile
import json
import os
from dataclasses import replace
from random import Random

import pytest

from tests.rules.histories import CHANCE, Run, State, random_run
from uniformity_monitor._core.console import Console
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import from_state, to_state
from uniformity_monitor._session.judging import new_alerts
from uniformity_monitor.rules import default_rules
from uniformity_monitor.rules._snapshot import diagnose
from uniformity_monitor.rules._status import BEST_TO_WORST

SEEDS = range(int(os.environ.get("RULE_DRAWS", 300)))


def worse(state, draw):
    name = draw.choice(["rank", "spread", *(n for n in CHANCE if getattr(state, n) is not None)])
    lowest = 1 if name == "rank" else 0
    left = draw.choice([0.9, 0.5, 0.1, 1e-4])
    return replace(state, **{name: lowest + left * (getattr(state, name) - lowest)})


def up_to_a_turn(seed):
    """A random run, cut at its end or at one of its alerts, where a verdict is least settled."""
    run = random_run(seed)
    turns = [alert.step // run.steps for alert in run.alerts]
    return run.up_to(Random(seed).choice([*turns, len(run.states)]))


@pytest.mark.slow
def test_a_worse_report_never_makes_the_verdict_milder():
    for seed in SEEDS:
        run = up_to_a_turn(seed)
        harmed = replace(run, states=[*run.states[:-1], worse(run.states[-1], Random(seed))])
        assert BEST_TO_WORST.index(harmed.status) >= BEST_TO_WORST.index(run.status), seed


def test_inspect_does_not_call_the_last_rows_of_a_healthy_run_collapsed():
    healthy = [run for run in map(random_run, SEEDS) if run.status == "healthy"]
    assert len(healthy) > len(SEEDS) / 10
    for run in healthy:
        assert "critical" not in [finding.severity for _, finding in diagnose(run.reports[-1])]


def test_every_stop_has_a_warning_before_it():
    stops = 0
    for seed in SEEDS:
        latest = {}
        for alert in random_run(seed).alerts:
            if alert.severity == "critical":
                assert latest.get(alert.rule) == "warning", seed
                stops += 1
            latest[alert.rule] = alert.severity
    assert stops > len(SEEDS) / 10


def checked(record, reports):
    """The record after these checks, as a live run adds and judges them."""
    for report in reports:
        record.add({"projector": report})
        record.add(alerts=new_alerts(record, ["projector"], default_rules(), Console(strict=True)))
    return record


@pytest.mark.slow
def test_a_resumed_run_gives_the_same_alerts():
    for seed in SEEDS:
        run = random_run(seed)
        reports, cut = run.reports, Random(seed).randrange(len(run.states))
        first = Record(baseline={"projector": run.baseline} if run.start else {})
        resumed = from_state(json.loads(json.dumps(to_state(checked(first, reports[:cut])))))
        assert checked(resumed, reports[cut:]).alerts == run.alerts, seed


def calls_in_a_check(earlier_checks, state):
    steady = Run(State(100), [State(100)] * earlier_checks + [state] * 5, pretrained=True)
    *earlier, last = steady.reports
    record = checked(Record(baseline={"projector": steady.baseline}), earlier)
    record.verdict_inputs(default_rules())
    with cProfile.Profile() as profile:
        checked(record, [last]).verdict_inputs(default_rules()).verdict()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("state", [State(100), State(10), State(100, 1e-9)])
def test_judging_a_check_takes_no_more_work_after_a_long_history(state):
    assert calls_in_a_check(700, state) == calls_in_a_check(550, state)
