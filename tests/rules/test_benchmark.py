"""The default rules on the recorded training runs and on the scripted histories."""

from statistics import median

import pytest
from click.testing import CliRunner

from benchmarks.detection import score, store
from benchmarks.detection.__main__ import main
from benchmarks.detection.score import LearningRates, Outcome
from benchmarks.detection.tables import rates_row
from benchmarks.scratch.runs import GUARDS, RUNS, Run, labelled, last_seen, textbook_runs
from benchmarks.scratch.train import record
from uniformity_monitor.rules._snapshot import diagnose


@pytest.fixture(scope="module")
def recorded():
    return store.read(store.FILES["scratch"])


def test_the_record_holds_each_run_once(recorded):
    assert sorted(recorded) == sorted(run.name for run in RUNS)


@pytest.mark.parametrize("given", ["two views and labels", "one view"])
def test_the_textbook_runs_are_all_judged_rightly(recorded, given):
    rates = LearningRates.of(score.scratch_outcomes(recorded, textbook_runs(), given))
    assert (rates.healthy, rates.collapsing) == (7, 8)
    assert (rates.warned, rates.false_stops, rates.misses) == (0, [], [])


def test_the_last_report_alone_tells_the_textbook_runs_apart(recorded):
    for run in textbook_runs():
        verdict = diagnose(recorded[run.name].reports[-1])
        assert {finding.severity for _, finding in verdict} <= {"critical"}, run.name
        assert bool(verdict) == bool(run.fault), run.name


@pytest.mark.slow
def test_the_scripted_histories_are_all_judged_rightly():
    rates = LearningRates.of(score.scripted_outcomes())
    assert (rates.healthy, rates.collapsing) == (90, 90)
    assert (rates.false_stops, rates.misses) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("given", ["two views and labels", "one view"])
def test_the_error_rates_on_the_last_seen_seeds_stay_within_bounds(recorded, given):
    rates = LearningRates.of(score.scratch_outcomes(recorded, last_seen(), given))
    # Two settings that are healthy by construction lose their spread, and are stopped for it.
    assert all("dino batchnorm=False" in n or "wmse encoder=conv" in n for n in rates.false_stops)
    assert rates.warned <= 0.11 * rates.healthy
    assert len(rates.delays) >= 0.89 * rates.collapsing
    assert median(rates.delays) <= 9
    assert rates.green == []


@pytest.mark.slow
@pytest.mark.parametrize("given", ["two views and labels", "one view"])
def test_the_error_rates_on_the_test_seeds_are_the_manuals(recorded, given):
    rates = LearningRates.of(score.scratch_outcomes(recorded, labelled("test"), given))
    assert len(rates.false_stops) <= 3
    assert rates.warned <= 7
    assert len(rates.delays) >= 52
    assert rates.green == []


@pytest.mark.slow
def test_the_score_command_prints_the_rules_beside_their_baselines():
    result = CliRunner().invoke(main, ["score", "scratch"])
    assert result.exit_code == 0, result.output
    for title in ["Test |", "Scripted", *(f"Test, {name}" for name in score.THRESHOLD_METRICS)]:
        assert f"| {title}" in result.output


def test_a_stop_before_the_fault_is_a_false_stop():
    rates = LearningRates.of(
        [
            Outcome("early", onset=5, warned=1, stopped=3),
            Outcome("caught", onset=5, warned=5, stopped=7),
            Outcome("missed", onset=0, warned=None, stopped=None, collapsed=True, ends_green=True),
            Outcome("healthy", onset=None, warned=2, stopped=None),
        ]
    )
    assert (rates.false_stops, rates.misses, rates.delays) == (["early"], ["missed"], [2])
    assert rates_row("Runs", rates) == "| Runs | 1 | 1 of 1 | 1 of 3 | 2 | 1 of 1 |"


@pytest.mark.parametrize("method", GUARDS)
def test_each_method_trains_and_its_record_reads_back(method, tmp_path):
    recording = record(Run("digits", method, dim=32, epochs=1))
    store.append(tmp_path / "runs.gz", method, recording, store.as_row)
    _, before = recording.reports
    _, after = store.read(tmp_path / "runs.gz")[method].reports
    assert (after.n_samples, after.dim, after.step) == (512, 32, 10)
    expected = {metric: before.metrics[metric] for metric in store.ROW_METRICS}
    assert dict(after.metrics) == pytest.approx(expected, 1e-4)


def test_the_train_command_records_only_the_missing_runs(tmp_path, monkeypatch):
    runs = [Run("digits", method, dim=32, epochs=1) for method in ("simclr", "vicreg")]
    # The command's settings would outlast the test.
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    path = tmp_path / "runs.gz"
    store.append(path, runs[0].name, store.Recording({}))
    monkeypatch.setattr("benchmarks.scratch.runs.RUNS", runs)
    refusal = CliRunner().invoke(main, ["score", "scratch", "--record", str(path)])
    assert "lacks 1 runs" in refusal.output
    assert CliRunner().invoke(main, ["train", "scratch", "--record", str(path)]).exit_code == 0
    assert [len(each.layers) for each in store.read(path).values()] == [0, 2]


@pytest.mark.parametrize("suite", ["finetune", "wide", "parts"])
def test_a_recording_is_stored_without_change(suite, tmp_path):
    name, recording = store.read(store.FILES[suite]).popitem()
    store.append(tmp_path / "runs.gz", name, recording)
    assert store.read(tmp_path / "runs.gz") == {name: recording}
