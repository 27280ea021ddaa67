"""What a check and a long run hold in memory, and the size at which a check is refused."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.console import printed
from tests.models import Model, loader_of, rows, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor._measure import limits
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import to_state
from uniformity_monitor._session import readiness
from uniformity_monitor.cli import main


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._alive = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self._alive = {ref: size for ref, size in self._alive.items() if not ref.expired()}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.nbytes > 2**16:
                storage = tensor.untyped_storage()
                self._alive[StorageWeakRef(storage)] = storage.nbytes()
        self.bytes = max(self.bytes, sum(self._alive.values()))
        return result


class Spread(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shape = shape

    def forward(self, x):
        return torch.empty(len(x), *self.shape).uniform_()


@pytest.mark.parametrize("pool", ["cls", "last", lambda tokens: tokens[:, 1]])
def test_pooled_rows_do_not_keep_their_tokens(pool):
    model = nn.ModuleDict({"encoder": Spread(200, 64)})
    monitor = RepresentationMonitor(model, "encoder", held_out=loader_of(rows(400)), pool=pool)
    with Peak() as peak:
        assert monitor.check()
    assert peak.bytes < 400 * 200 * 64 * 4 / 4


def test_wide_rows_are_never_copied_whole():
    model = nn.ModuleDict({"encoder": Spread(40_000)})
    batches = loader_of(rows(128), batch_size=8)
    monitor = RepresentationMonitor(model, "encoder", held_out=batches)
    with Peak() as peak:
        assert monitor.check()
    assert 1 < peak.bytes / (128 * 40_000 * 4) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("width", [24, 128, 600])
def test_the_state_of_a_long_run_stays_small(width):
    z, record = rows(700, width=width), Record()
    report = analyze(z, z, labels=torch.arange(700) % 3)
    for step in range(3000):
        record.add({"projector": replace(report, epoch=step, step=step)})
    torch.save(to_state(record), file := io.BytesIO())
    assert file.tell() < 5e6
    oldest, *_, latest = record.history["projector"]
    assert latest.spectrum == report.spectrum
    assert (oldest.spectrum_ranks[0], oldest.spectrum_ranks[-1]) == (1, width)
    assert oldest.spectrum == tuple(report.spectrum[rank - 1] for rank in oldest.spectrum_ranks)


def test_a_check_that_is_too_large_is_refused_before_training(monkeypatch):
    model = nn.ModuleDict({"encoder": Spread(20_000)})
    with pytest.raises(ValueError, match=r"at most 16,384\. Set max_samples="):
        RepresentationMonitor(model, "encoder", held_out=rows(17_000), max_samples=17_000)
    monkeypatch.setattr(readiness, "host_bytes", lambda: 1000)
    trainer = trainer_with(UniformityMonitor(held_out=rows()))
    with pytest.raises(ValueError, match=r"96 rows of width 12 need about .* Set max_samples="):
        trainer.fit(Model(), train_loader())
    assert trainer.global_step == 0


def test_inspect_refuses_what_memory_cannot_hold(monkeypatch):
    np.save("z.npy", rows(500, width=400))
    monkeypatch.setattr(limits, "host_bytes", lambda: 2**20)
    result = CliRunner().invoke(main, ["inspect", "z.npy"])
    assert (result.exit_code, "Save a sample of 64 rows" in result.output) == (2, True)


def test_the_printed_line_gives_the_expected_share(capsys):
    trainer_with(UniformityMonitor(held_out=rows(48))).fit(Model(), train_loader())
    # 48 rows forward, against 64 samples in two views, forward and backward.
    assert "Its forward passes add about 12% to training" in printed(capsys)
