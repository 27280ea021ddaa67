"""The default rules on the recorded fine-tunes."""

from statistics import median

import pytest
from click.testing import CliRunner

from benchmarks.finetune import score, store
from benchmarks.finetune.__main__ import main
from benchmarks.finetune.runs import RUNS
from uniformity_monitor.rules._start import is_pretrained


@pytest.fixture(scope="module")
def recorded():
    return store.read()


def test_the_record_holds_each_run_once_from_a_trained_start(recorded):
    assert sorted(recorded) == sorted(run.name for run in RUNS)
    assert all(is_pretrained(run.reports[0]) for run in recorded.values())


@pytest.mark.parametrize("split", ["tune", "test"])
def test_lost_runs_are_stopped_soon_and_good_ones_never(recorded, split):
    runs = list(score.of_split(recorded, split).values())
    rates = score.Rates.of(runs, score.by_the_rules)
    assert (rates.false_stops, rates.green) == (0, 0)
    assert rates.warned <= 0.1 * rates.good
    assert len(rates.delays) >= 0.9 * rates.lost
    assert median(rates.delays) <= 4
    assert rates.saved == max(score.Rates.of(runs, judge).saved for judge in score.JUDGES.values())


def test_the_score_command_lists_the_runs_between_the_cut_offs_apart(recorded):
    output = CliRunner().invoke(main, ["score"]).output
    assert output.count(": between") == sum(run.label == "between" for run in recorded.values()) > 0
