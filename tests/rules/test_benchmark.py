"""The default rules on the tuning runs and on scripted histories. No test reads the test split."""

import pytest
from click.testing import CliRunner

from benchmarks.detection import store
from benchmarks.detection.__main__ import main
from benchmarks.detection.run import Run
from benchmarks.detection.score import judge_all, tally
from benchmarks.detection.splits import SPLITS
from benchmarks.detection.train import record
from tests.rules.scripted import scripted_runs
from uniformity_monitor.rules import replay


@pytest.fixture(scope="module")
def judged():
    return judge_all(store.read("tuning"))


@pytest.mark.slow
def test_each_tuning_run_is_recorded_once_and_none_is_a_test_run(judged):
    names = [run.name for run in SPLITS["tuning"]]
    assert sorted(each.run.name for each in judged) == sorted(names)
    assert set(names).isdisjoint(run.name for run in SPLITS["test"])


def test_no_good_run_without_a_fault_is_stopped_or_called_miswired(judged):
    sound = tally([each for each in judged if not each.run.fault], "good")
    assert (sound.stopped, sound.miswired) == (0, 0)
    assert sound.warned <= sound.runs / 10


def test_the_error_rates_get_no_worse(judged):
    good, lost = tally(judged, "good"), tally(judged, "lost")
    assert good.stopped <= 3
    assert lost.stopped >= 0.9 * lost.runs
    assert lost.green <= 1


def test_every_lost_fine_tune_is_stopped_and_no_good_one_is_warned(judged):
    finetunes = [each for each in judged if each.run.is_finetune]
    good, lost = tally(finetunes, "good"), tally(finetunes, "lost")
    assert good.warned == 0 < good.runs
    assert lost.stopped == lost.runs > 0


@pytest.mark.slow
def test_the_scripted_histories_are_all_judged_rightly():
    for name, script, history in scripted_runs():
        stops = [alert.epoch for alert in replay(history) if alert.severity == "critical"]
        assert stops == [] if script.onset is None else stops[:1] > [script.onset], name


@pytest.mark.slow
def test_the_score_command_prints_a_row_for_each_kind():
    result = CliRunner().invoke(main, ["score", "tuning", "--misjudged"])
    assert result.exit_code == 0, result.output
    assert all(f"| {run.kind} |" in result.output for run in SPLITS["tuning"])


def test_a_run_trains_and_its_record_reads_back(tmp_path):
    recording = record(Run("bpr", dim=8, steps=30))
    store.append(tmp_path / "runs.gz", store.encode(recording))
    (read,) = store.read(tmp_path / "runs.gz").values()
    assert (read.run, list(read.history)) == (recording.run, list(recording.history))
    before, after = (each.history["user"][-1] for each in (recording, read))
    assert dict(after.reference) == pytest.approx(dict(before.reference), rel=1e-3)
    assert after.metrics["spread"] == pytest.approx(before.metrics["spread"], rel=1e-3)
