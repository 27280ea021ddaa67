"""What the monitor asks of an accelerator, counted exactly."""

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.gpu import counts, fits
from benchmarks.gpu.strict import StrictDevice
from tests.locate.steps import repel
from tests.models import Model, Stream, Validated, held_out, loader_of, rows, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._measure.limits import working_bytes
from uniformity_monitor._session import retracer

CPU = torch.device("cpu")


class Wide(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.projector = counts.network()

    def training_step(self, batch, batch_idx):
        return repel(self.projector(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class WideAndValidated(Wide):
    def validation_step(self, batch, batch_idx):
        self.projector(batch[0])


@pytest.mark.slow
@pytest.mark.parametrize("rank", [counts.WIDTH, 4], ids=["healthy", "collapsed"])
def test_a_check_in_a_plain_loop(rank):
    cost = counts.cost_in_a_plain_loop(CPU, rank)
    assert cost.is_within_limits(), cost


@pytest.mark.slow
@pytest.mark.parametrize("is_overheard", [False, True])
def test_a_check_in_lightning(is_overheard):
    def second_epoch(size):
        model, counted = WideAndValidated() if is_overheard else Wide(), []
        x, x2, labels = counts.samples().tensors
        loader = loader_of(*(x, labels) if is_overheard else (x, x2, labels), batch_size=size)
        monitor = UniformityMonitor(held_out=None if is_overheard else loader, strict=True)
        with StrictDevice().enforced() as strict:
            count = L.callbacks.LambdaCallback(
                on_train_epoch_start=lambda *_: counted.append(strict.count(model)),
                # The fit's end reads the weights once, which is no part of a check.
                on_train_end=lambda *_: strict.count(),
            )
            trainer = trainer_with(count, monitor, limit_train_batches=1, num_sanity_val_steps=0)
            trainer.fit(model, loader, loader if is_overheard else None)
        assert [report.n_samples for report in monitor.history["projector"]] == [counts.ROWS] * 2
        return len(loader), counted[1]

    cost = counts.Cost.between(second_epoch(256), second_epoch(16), counts.size_of(Wide()))
    assert cost.is_within_limits(), cost


def test_waits_and_operations_do_not_grow_with_the_weights():
    def check_of(depth):
        model = nn.Sequential(*(nn.BatchNorm1d(16) for _ in range(depth)), nn.Linear(16, 8))
        with StrictDevice().enforced() as strict:
            monitor = RepresentationMonitor(model, "output", held_out=held_out(), strict=True)
            repel(model(rows())).backward()
            own = strict.count(model)
            monitor.check()
        return own.operations, own.waits

    assert check_of(40) == check_of(2)


def counts_of_each_step(model, data, **settings):
    each_step = []
    with StrictDevice().enforced() as strict:
        count = L.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: each_step.append(strict.count()),
            on_train_epoch_end=lambda *_: strict.count(),
        )
        monitor = UniformityMonitor(strict=True, max_samples=64, **settings)
        trainer_with(count, monitor, limit_val_batches=0).fit(model, data)
    assert [report.n_samples for report in next(iter(monitor.history.values()))] == [64, 64]
    return each_step


def test_between_checks_of_held_out_samples_a_step_takes_one_operation(monkeypatch):
    monkeypatch.setattr(retracer, "_FREE_SECONDS", 1e9)
    later = counts_of_each_step(Validated(), loader_of(rows(), rows()), held_out=held_out())[1:]
    # The last step before each check is traced, and detaches and copies its two tensors.
    assert [step.operations.total() for step in later] == [1] * 4 + [5] + [1] * 5 + [5]
    assert not any(step.waits or step.bytes_to_host for step in later)


@pytest.mark.parametrize("is_a_stream", [False, True])
def test_of_trainings_batches_only_those_for_the_check_go_to_the_host(is_a_stream):
    x = rows(640)
    data = DataLoader(Stream(x, x + 1), 16) if is_a_stream else loader_of(x, x + 1)
    first_epoch, second_epoch = (
        steps[1:]
        for each in [counts_of_each_step(Model(), data)]
        for steps in (each[:40], each[39:])
    )
    for steps in (first_epoch, second_epoch):
        *others, traced = sorted(step.operations.total() for step in steps)
        assert max(others) <= 5
        assert traced <= 5 + 4
        assert not any(step.waits for step in steps)
        # One batch to spare, since the last may be short.
        assert sum(step.bytes_to_host for step in steps) <= 2 * x[: 64 + 16].nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", [fits.two_towers, fits.lstm_with_dropout, fits.overflowing_first_step]
)
def test_the_runs_of_the_gpu_check_keep_the_rules(run):
    try:
        with StrictDevice().enforced():
            assert "bit-identical" in run(CPU)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "width"), [(2048, 768), (8192, 128), (512, 2048)])
def test_the_estimate_of_memory_is_within_a_factor_of_two(n, width):
    model, x = nn.Sequential(nn.Linear(16, width), nn.Tanh()), rows(n)
    loader = loader_of(x, x + 0.1, torch.arange(n) % 10, batch_size=256)
    with StrictDevice().enforced() as strict:
        own = strict.count()
        RepresentationMonitor(model, "output", held_out=loader, max_samples=n, strict=True)
    assert 0.5 < working_bytes(n, width, 2, on_host=False) / own.peak_bytes < 2
