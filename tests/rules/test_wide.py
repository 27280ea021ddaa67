"""The default rules on the recorded runs of high rank."""

import pytest
from click.testing import CliRunner

from benchmarks.detection import score, store
from benchmarks.detection.__main__ import main
from benchmarks.wide.runs import LOWEST_RANK, RUNS


@pytest.fixture(scope="module")
def recorded():
    return store.read(store.FILES["wide"])


def test_the_record_holds_each_run_once_and_half_are_healthy(recorded):
    assert sorted(recorded) == sorted(run.name for run in RUNS)
    assert 2 * sum(run.onset is None for run in RUNS) == len(RUNS) >= 40


def test_every_run_has_a_high_rank_before_anything_changes(recorded):
    for run in RUNS:
        last_unchanged = recorded[run.name].reports[run.change_epoch if run.change else -1]
        assert last_unchanged.metrics["centred_effective_rank"] > LOWEST_RANK, run.name


@pytest.mark.parametrize("given", score.HIDDEN)
@pytest.mark.parametrize("split", ["tune", "test"])
def test_no_healthy_run_is_stopped_and_no_collapse_goes_unsaid(recorded, split, given):
    rates = score.wide_rates(recorded, split, given)
    assert rates.false_stops == []
    # A fine-tune that keeps all its kNN accuracy looks like a good classifier, given nothing else.
    known = {"e5 simclr change=hot change_epoch=1 ramp=3 epochs=10 seed=405"}
    assert {*rates.silent, *rates.green} <= (known if given == "one view and labels" else set())


@pytest.mark.parametrize(("split", "stopped"), [("tune", 10), ("test", 8)])
def test_most_faults_are_stopped_given_two_views(recorded, split, stopped):
    assert len(score.wide_rates(recorded, split, "two views").delays) >= stopped


@pytest.mark.slow
def test_the_score_command_prints_both_halves():
    output = CliRunner().invoke(main, ["score", "wide"]).output
    assert all(f"| {half}, two views |" in output for half in ("Test", "Tuning"))
