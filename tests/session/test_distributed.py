"""Two real gloo processes, against one process and against the model itself."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.launch import on_two_ranks
from tests.models import (
    X2,
    Collapsing,
    Model,
    Validated,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from tests.naive import assert_matches
from tests.session.two_ranks import Noisy, in_parts
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor._record.log import read_log

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_two_ranks("tests.session.two_ranks", folder, timeout=280)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def trained(result, kind=Model):
    model = kind()
    model.load_state_dict(result["weights"])
    return model


@pytest.mark.parametrize(
    ("scenario", "x", "x2"),
    [
        *[
            (scenario, X, X2)
            for scenario in [
                *("held out", "one batch", "a list", "uneven shards", "an empty shard", "by step"),
                *("training", "a collective", "plain loop", "FSDP", "FSDP2", "out of memory"),
            ]
        ],
        *[(name, X[:45], None) for name in ("padded, heard", "padded, run", "not distributed")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_sample_counts_once_and_all_ranks_agree(ranks, scenario, x, x2):
    first, second = (rank[scenario] for rank in ranks)
    assert first["history"] == second["history"]
    (*_, report), (*_, backbone) = first["history"].values()
    assert report.n_samples == backbone.n_samples == len(x)
    model = trained(first)
    assert_measured(backbone.metrics, model, model.backbone, x=x, x2=x2)
    assert_measured(report.metrics, trained(first), x=x, x2=x2)


@pytest.mark.parametrize(
    "scenario", ["held out", "an empty shard", "a collective", "FSDP", "FSDP2"]
)
def test_the_route_is_verified_on_all_ranks(ranks, scenario):
    assert [rank[scenario]["verified"] for rank in ranks] == [
        {"projector": True, "backbone": True}
    ] * 2


def test_trainings_own_rows_are_merged_where_it_is_not(ranks):
    first, second = (rank["unverified"] for rank in ranks)
    assert (first["history"], first["alerts"]) == (second["history"], second["alerts"])
    assert first["history"]["projector_train"][-1].n_samples == 64
    assert "complete collapse in `projector_train`" in first["stop_reason"]


def test_quality_and_the_baseline_are_those_of_one_process(ranks):
    first, second = (rank["labelled"] for rank in ranks)
    assert first["baseline"] == second["baseline"]
    for model, report in [
        (Model(), first["baseline"]["projector"]),
        (trained(first), first["history"]["projector"][-1]),
    ]:
        z, z2 = (model.eval().embed(x).detach() for x in (X, X2))
        expected = analyze(z, z2, labels=X[:, :3].argmax(1)).metrics
        assert dict(report.metrics) == pytest.approx(dict(expected), abs=1e-5)


def test_the_pass_is_shared(ranks):
    # Training's own call twice; the route on the step's rows, on them reordered and on one fewer;
    # and on held-out rows, once in the proof and three times in the rehearsal.
    start_up = 4 * 16 + 15 + 4 * 16
    checks, views, half_of_the_batches = 3, 2, 3
    baseline_by_depth = half_of_the_batches * 16
    expected = start_up + baseline_by_depth + checks * views * half_of_the_batches * 16
    assert [rank["held out"]["rows_run"] for rank in ranks] == [expected, expected]


def test_two_processes_see_the_augmentations_that_one_sees(ranks):
    result = ranks[0]["augmented"]
    alone = RepresentationMonitor(trained(result), held_out=DataLoader(Noisy(), 16), max_samples=70)
    expected = dict(alone.check()["projector"].metrics)
    assert dict(result["history"]["projector"][-1].metrics) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("checked", "plain"), [("by step", "no monitor"), ("FSDP", "FSDP, no monitor")]
)
def test_the_weights_are_unharmed(ranks, checked, plain):
    for rank in ranks:
        torch.testing.assert_close(rank[checked]["weights"], rank[plain]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scenario", "tolerance"),
    [
        ("FSDP2, a teacher", 2e-5),
        ("tensor parallel", 2e-5),
        ("FSDP, weights in the root", 2e-5),
        ("FSDP2, mixed", 0.05),
        ("FSDP, mixed", 0.05),
    ],
)
def test_a_split_model_is_measured_and_left_as_it_was(ranks, scenario, tolerance):
    for watched, alone in (rank[scenario] for rank in ranks):
        torch.testing.assert_close(watched["weights"], alone["weights"], rtol=0, atol=0)
    watched, model = ranks[0][scenario][0], Model()
    model.load_state_dict(watched["weights"], strict=False)
    report = watched["history"]["projector"][-1]
    assert report.n_samples == len(X)
    assert_measured({**report.metrics}, model, tolerance=tolerance)


def test_all_ranks_stop_on_the_same_step_and_one_writes(ranks, folder):
    first, second = (rank["collapse"] for rank in ranks)
    for key in ("history", "alerts", "stop_reason", "step", "logged"):
        assert first[key] == second[key]
    assert "complete collapse" in first["stop_reason"]
    assert first["step"] < 20
    (log,) = folder.glob("**/*.jsonl")
    assert log.read_text().count('"type": "report"') == sum(map(len, first["history"].values()))
    assert read_log(log).stop_reason == first["stop_reason"]
    assert log.with_name("healthy.ckpt").exists()


def test_a_fault_on_one_rank_skips_one_check_on_all(ranks):
    for result in (rank["a fault"] for rank in ranks):
        assert [report.step for report in result["history"]["projector"]] == [4]
        (warning,) = result["warnings"]
        assert "out of memory" in warning


def test_what_a_collective_writes_to_a_buffer_is_undone(ranks):
    assert [rank["a collective"]["usage"] for rank in ranks] == [1, 1]


def test_ranks_whose_steps_differ_say_so_and_go_on_by_names(ranks):
    first, second = (rank["steps that differ"] for rank in ranks)
    assert first["history"] == second["history"]
    assert set(first["verified"].values()) == {None}
    assert "first steps differ" in first["warnings"][0]


def test_a_mistake_on_one_rank_fails_all_at_the_start(ranks):
    assert all("Nothing was captured" in rank["a mistake"] for rank in ranks)
    assert ranks[0]["a mistake"].startswith("On rank 1")


def test_a_mistake_that_is_a_lack_of_memory_on_one_rank_fails_all_too(ranks):
    assert all("similarity= must" in rank["a mistake that is a lack of memory"] for rank in ranks)


def test_a_rank_whose_validation_stops_running_the_layer_costs_one_check(ranks):
    first, second = (rank["one rank stops running the layer"] for rank in ranks)
    assert first["history"] == second["history"]
    assert [report.epoch for report in first["history"]["projector"]] == [0, 2, 3]


def test_the_metric_merges_ranks_of_which_one_is_empty(ranks):
    for rank in ranks:
        assert_matches(rank["metric"], X, (X, X2))


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_record_comes_back_to_the_parent(strategy, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True, strict=True)
    trainer = trainer_with(monitor, devices=2, strategy=strategy, max_epochs=30)
    trainer.fit(Collapsing(), train_loader())
    assert "complete collapse" in monitor.stop_reason
    assert monitor.history["projector"][-1].n_samples == len(X)
    assert trainer.callback_metrics["projector/collapsed"] == 1
    assert set(monitor.verified.values()) == {True}


def test_sets_and_their_parts_are_those_of_one_process(ranks):
    first, second = (rank["parts"] for rank in ranks)
    assert first["history"] == second["history"]
    alone = in_parts()
    trainer_with(alone).validate(trained(first, Validated), loader_of(X), verbose=False)
    assert list(first["history"]) == ["projector", "backbone", "projector_bare", "backbone_bare"]
    for key, (expected,) in alone.history.items():
        report = first["history"][key][-1]
        assert dict(report.metrics) == pytest.approx(dict(expected.metrics), abs=1e-6)
        assert len(report.groups) == 2
        for own, other in zip(report.groups, expected.groups, strict=True):
            assert vars(own) == pytest.approx(vars(other))


@pytest.mark.parametrize(
    ("scenario", "cause", "module"),
    [
        ("mispaired", "pairs", None),
        ("stale", "batch_norm", "backbone.4"),
        ("FSDP2, a collapse", None, "projector.1"),
    ],
)
def test_all_ranks_have_one_diagnosis(ranks, scenario, cause, module):
    first, second = (rank[scenario]["diagnosis"] for rank in ranks)
    assert first == second
    assert cause is None or first.causes[0] == cause
    assert module in (None, first.module)
    assert len(set(first.samples)) == 20


def test_every_rank_follows_a_head_that_joins_and_a_schedule(ranks):
    first, second = (each["training changes"] for each in ranks)
    assert first["history"] == second["history"]
    assert [report.dim for report in first["history"]["projector"]] == [24] * 5 + [12] * 2
    model = trained(first)
    metrics = first["history"]["projector"][-1].metrics
    assert_measured(metrics, model, lambda x: model.projector(model.backbone(x) + 1.3))
