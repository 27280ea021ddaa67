"""The default rules on the recorded fine-tunes."""

from statistics import median

import pytest
from click.testing import CliRunner

from benchmarks.detection import score, store
from benchmarks.detection.__main__ import main
from benchmarks.finetune.runs import RUNS, label
from uniformity_monitor.rules._readings import is_pretrained


@pytest.fixture(scope="module")
def recorded():
    return store.read(store.FILES["finetune"])


def test_the_record_holds_each_run_once_from_a_trained_start(recorded):
    assert sorted(recorded) == sorted(run.name for run in RUNS)
    assert all(is_pretrained(run.reports[0]) for run in recorded.values())


@pytest.mark.parametrize("split", ["tune", "test"])
def test_lost_runs_are_stopped_soon_and_good_ones_never(recorded, split):
    rates, saved = score.finetune_rates(recorded, split, score.by_the_rules)
    assert (rates.false_stops, rates.green) == ([], [])
    assert rates.warned <= 0.1 * rates.healthy
    assert len(rates.delays) >= 0.9 * rates.collapsing
    assert median(rates.delays) <= 4
    assert saved >= score.finetune_rates(recorded, split, score.by_early_stopping)[1]


def test_the_score_command_lists_the_runs_between_the_cut_offs_apart(recorded):
    output = CliRunner().invoke(main, ["score", "finetune"]).output
    labels = [label(run.task_scores) for run in recorded.values()]
    assert output.count(": between") == labels.count("between") > 0
