"""The strict device itself: what it refuses and what it counts."""

import _thread
import queue
from collections import deque
from contextlib import suppress
from functools import partial

import pytest
import torch

from benchmarks.gpu.strict import StrictDevice
from tests.models import X
from uniformity_monitor import analyze, functional
from uniformity_monitor._core import devices
from uniformity_monitor.functional._rows import pooled

BEYOND = torch.tensor([90])


@pytest.mark.parametrize(
    "lookup",
    [
        lambda: X[BEYOND],
        lambda: X.gather(0, BEYOND[:, None]),
        lambda: X.index_select(0, BEYOND),
        lambda: torch.nn.functional.embedding(BEYOND, X),
        lambda: torch.nn.functional.embedding_bag(BEYOND[None], X),
        lambda: torch.nn.functional.cross_entropy(X[:1], BEYOND),
    ],
)
def test_an_index_out_of_range_fails_even_if_it_is_caught(lookup):
    caught = suppress(IndexError, RuntimeError)
    with (
        pytest.raises(AssertionError, match="would not survive"),
        StrictDevice().enforced(),
        caught,
    ):
        lookup()


def test_so_does_mixing_the_hosts_tensors_with_the_devices():
    with pytest.raises(AssertionError, match="cat in pooled mixes"), StrictDevice().enforced() as s:
        pooled([X, s.on_host(X.clone())])


def test_copies_and_waits_are_counted_for_the_monitor_alone():
    with StrictDevice().enforced() as strict:
        counts = strict.count()
        X.sum().item()
        assert not counts.operations
        waited, parked = devices.host_copy(X), devices.pinned_copy(X)
        devices.moved(parked, X.device)
        assert devices.is_host(waited.device)
        assert not devices.is_host(X.device)
    assert counts.waits == {"host_copy": 1}
    assert counts.bytes_to_host == 2 * X.nbytes


def test_the_accelerators_branches_give_the_same_report():
    z, labels = torch.randn(1200, 40), torch.arange(1200) % 7
    expected = analyze(z, z + 1, labels=labels).metrics
    with StrictDevice().enforced() as strict:
        counts = strict.count()
        metrics = analyze(z, z + 1, labels=labels).metrics
        assert functional.uniformity(z).item() == pytest.approx(expected["uniformity"], abs=1e-6)
    assert dict(metrics) == pytest.approx(dict(expected), abs=1e-6)
    assert "screened_ranks" not in counts.operations


def test_a_kernel_may_come_from_a_thread_with_no_python_caller():
    """So does each kernel of a backward pass on a GPU, from autograd's own thread."""
    strict, results = StrictDevice(torch.device("cuda")), queue.SimpleQueue()
    dispatch = partial(strict.__torch_dispatch__, torch.ops.aten.neg.default, ())
    # Only built-in functions lead to the call, so that no Python frame lies above it.
    work = map(results.put, map(dispatch, [(X,)]))
    _thread.start_new_thread(deque, (work,))
    assert torch.equal(results.get(timeout=60), -X)
