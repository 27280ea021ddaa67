"""The training batches that wait for a check take a bounded amount of the host's memory."""

import pytest
import torch

from benchmarks.gpu.strict import StrictDevice
from tests.console import printed
from tests.embed.runs import outcome_of, seed_all
from tests.models import X2, Model, X, assert_measured, loader_of, trainer_with
from uniformity_monitor import UniformityMonitor
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.batch import Reader
from uniformity_monitor._sets import training_set
from uniformity_monitor._sets.eval_set import NextCheck
from uniformity_monitor._torch.runtime import Runtime


def test_a_check_and_its_baseline_take_the_samples_that_fit(monkeypatch, capsys):
    def fitted(*monitors):
        model = Model()
        seed_all()
        trainer_with(*monitors).fit(model, loader_of(X, X2, batch_size=10))
        return model, outcome_of(model)

    monkeypatch.setattr(training_set, "MAX_BYTES", 2 * X[:50].nbytes)
    monitor = UniformityMonitor(strict=True)
    model, outcome = fitted(monitor)
    assert outcome == fitted()[1]
    assert "Up to 40 samples of recent training batches" in printed(capsys)
    assert monitor.baseline["projector_train"].n_samples == 40
    assert_measured(monitor.history["projector_train"][-1].metrics, model, x=X[50:], x2=X2[50:])


def kept_of(batches):
    runtime = Runtime(device=torch.device("cpu"), peers=Peers(), transfer=lambda batch: batch)
    kept = training_set.TrainingSet(None, 1000, Reader(labels=False), runtime, preview=None)
    for batch in batches:
        kept.on_train_batch(batch, NextCheck(batches_left=0))
    return kept


def test_batches_that_grow_stay_within_the_bound(monkeypatch):
    monkeypatch.setattr(training_set, "MAX_BYTES", 4000)
    kept = kept_of(torch.zeros(10, width) for width in (10, 20, 30, 40, 50))
    assert [batch.views[0].shape[1] for batch in kept.batches(None)] == [40, 50]


@pytest.mark.parametrize(("limit", "waits"), [(2**15, 0), (2**14, 2), (2**14 - 1, 3)])
def test_pinned_memory_is_counted_in_whole_blocks(limit, waits, monkeypatch):
    monkeypatch.setattr(training_set, "MAX_PINNED_BYTES", limit)
    with StrictDevice().enforced() as strict:
        counts = strict.count()
        # Each batch's 5,760 bytes take a block of 8,192.
        kept = kept_of([X] * 4)
    assert sum(counts.waits.values()) == waits
    assert kept.samples == 4 * len(X)
