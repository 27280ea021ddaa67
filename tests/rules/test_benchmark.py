"""The default rules on the recorded training runs and on the scripted histories."""

from statistics import median

import pytest
from click.testing import CliRunner

from benchmarks.detection import score, store
from benchmarks.detection.__main__ import main
from benchmarks.outcomes import Outcome, Rates
from benchmarks.scratch.runs import GUARDS, RUNS, Run, textbook_runs
from benchmarks.scratch.train import train
from uniformity_monitor.rules._snapshot import diagnose


@pytest.fixture(scope="module")
def recorded():
    return store.read()


def test_the_record_holds_each_run_once(recorded):
    assert sorted(recorded) == sorted(run.name for run in RUNS)


@pytest.mark.parametrize("views", [lambda recorded: recorded, score.single_view])
def test_the_textbook_runs_are_all_judged_rightly(recorded, views):
    rates = Rates.of(score.outcomes(views(recorded), textbook_runs()))
    assert (rates.healthy, rates.collapsing) == (7, 8)
    assert (rates.warned, rates.false_stops, rates.misses) == (0, [], [])


def test_the_last_report_alone_tells_the_textbook_runs_apart(recorded):
    for run in textbook_runs():
        verdict = diagnose(recorded[run.name]["projector"][-1])
        assert {finding.severity for _, finding in verdict} <= {"critical"}, run.name
        assert bool(verdict) == bool(run.fault), run.name


@pytest.mark.slow
def test_the_scripted_histories_are_all_judged_rightly():
    rates = Rates.of(score.scripted_outcomes())
    assert (rates.healthy, rates.collapsing) == (90, 90)
    assert (rates.false_stops, rates.misses) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("views", [lambda recorded: recorded, score.single_view])
def test_the_error_rates_on_the_last_seen_seeds_stay_within_bounds(recorded, views):
    rates = Rates.of(score.outcomes(views(recorded), score.last_seen()))
    # Two settings that are healthy by construction lose their spread, and are stopped for it.
    assert all("dino batchnorm=False" in n or "wmse encoder=conv" in n for n in rates.false_stops)
    assert rates.warned <= 0.11 * rates.healthy
    assert len(rates.delays) >= 0.89 * rates.collapsing
    assert median(rates.delays) <= 9
    assert rates.green == []


@pytest.mark.slow
@pytest.mark.parametrize("views", [lambda recorded: recorded, score.single_view])
def test_the_error_rates_on_the_test_seeds_are_the_manuals(recorded, views):
    rates = Rates.of(score.outcomes(views(recorded), score.labelled("test")))
    assert len(rates.false_stops) <= 3
    assert rates.warned <= 7
    assert len(rates.delays) >= 52
    assert rates.green == []


@pytest.mark.slow
def test_the_score_command_prints_the_rules_beside_their_baselines():
    result = CliRunner().invoke(main, ["score"])
    assert result.exit_code == 0, result.output
    for title in ["Test |", "Scripted", *(f"Test, {name}" for name in score.BASELINES)]:
        assert f"| {title}" in result.output


def test_a_stop_before_the_fault_is_a_false_stop():
    rates = Rates.of(
        [
            Outcome("early", onset=5, warned=1, stopped=3),
            Outcome("caught", onset=5, warned=5, stopped=7),
            Outcome("missed", onset=0, warned=None, stopped=None, collapsed=True, ends_green=True),
            Outcome("healthy", onset=None, warned=2, stopped=None),
        ]
    )
    assert (rates.false_stops, rates.misses, rates.delays) == (["early"], ["missed"], [2])
    assert rates.row("Runs") == "| Runs | 1 | 1 of 1 | 1 of 3 | 2 | 1 of 1 |"


@pytest.mark.parametrize("method", GUARDS)
def test_each_method_trains_and_its_record_reads_back(method, tmp_path):
    history = train(Run("digits", method, dim=32, epochs=1))
    store.append(tmp_path / "runs.gz", method, history)
    (_, before), (_, after) = (
        history["projector"],
        store.read(tmp_path / "runs.gz")[method]["projector"],
    )
    assert (after.n_samples, after.dim, after.step) == (512, 32, 10)
    assert dict(after.metrics) == pytest.approx({m: before.metrics[m] for m in store.METRICS}, 1e-4)
