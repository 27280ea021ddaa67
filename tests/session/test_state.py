"""A pass puts back all that it can reach, shares no iterator, and cleans up however it ends."""

import gc
import multiprocessing
import random
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    TensorDataset,
)
from torchmetrics import MeanMetric

from tests.models import Model, Validated, X, held_out, loader_of, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._data import loaders

pytestmark = pytest.mark.filterwarnings(
    "ignore:You defined a `validation_step`", "ignore:uniformity_monitor"
)


def new_buffer(m, x):
    if not hasattr(m, "centre"):
        m.register_buffer("centre", x.mean(0))
    return x - m.centre


def rebound_parameter(m, x):
    m.moving = nn.Parameter(0.9 * m.moving + 0.1 * x.mean(0), requires_grad=False)
    return x - m.moving


def flag(m, x):
    if not m.ready:
        m.moving.data.copy_(x.mean(0))
        m.ready = True
    return x - m.moving


def nested_state(m, x):
    m.notes.seen["means"].append(x.mean().item())
    m.notes.total += x.sum()
    return x + len(m.notes.seen["means"]) + m.notes.total.tanh()


def metric(m, x):
    m.mean.update(x)
    return x - m.mean.compute()


HABITS = [new_buffer, rebound_parameter, flag, nested_state, metric]
HABITS += [lambda m, x: x + m.noise.normal(), lambda m, x: m.lazy(x)]


class Habitual(Validated):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.ready, self.mean = habit, False, MeanMetric()
        self.moving = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.notes = SimpleNamespace(seen={"means": []}, total=torch.zeros(()))
        self.noise = np.random.default_rng(0)
        if habit is HABITS[-1]:
            self.lazy = nn.LazyLinear(16)

    def forward(self, x):
        return self.projector(self.backbone(self.habit(self, x)))

    embed = forward


def assert_unharmed(run):
    torch.testing.assert_close(run(watched=True), run(watched=False), rtol=0, atol=0)


@pytest.mark.parametrize("habit", HABITS)
def test_what_a_forward_pass_changes_is_put_back(habit):
    def run(watched):
        model = Habitual(habit)
        monitor = watched and RepresentationMonitor(model, held_out=held_out(), strict=True)
        optimiser = model.configure_optimizers()
        for batch in train_loader():
            model.loss(batch).backward()
            optimiser.step()
            assert not watched or monitor.check()
        return model.state_dict()

    assert_unharmed(run)


class Noise:
    def __init__(self, rng):
        self.draw = rng.random

    def __call__(self, x):
        return x * (1 + self.draw())


class Transformed(Dataset):
    def __init__(self, rng):
        self.steps = {"train": [Noise(rng)]}

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return X[index], self.steps["train"][0](X[index] + 1)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_at_any_depth_is_put_back_and_gives_every_check_the_same(kind):
    def run(watched):
        model, data = Model(), DataLoader(ConcatDataset([Transformed(kind(0))]), 16)
        trainer_with(*[UniformityMonitor(held_out=data, strict=True)] * watched).fit(model, data)
        return model.state_dict()

    assert_unharmed(run)
    data = Transformed(kind(0))
    monitor = RepresentationMonitor(Model(), held_out=data)
    first = monitor.check()["projector"].metrics
    data[0]
    assert monitor.check()["projector"].metrics == first


class ItsOwnIterator(IterableDataset):
    def __iter__(self):
        self.position = SimpleNamespace(at=0)
        return self

    def __next__(self):
        self.position.at += 1
        if self.position.at > len(X):
            raise StopIteration
        return (X[self.position.at - 1],)


def test_a_validation_stream_is_not_cut_short():
    model, seen, monitor = Model(), [], UniformityMonitor(strict=True)
    model.validation_step = lambda batch, batch_idx: seen.append(len(batch[0]))
    trainer_with(monitor, num_sanity_val_steps=0).fit(
        model, train_loader(), DataLoader(ItsOwnIterator(), 16)
    )
    assert sum(seen) == 2 * len(X)
    assert [report.n_samples for report in monitor.history["projector"]] == [len(X)] * 2


@pytest.mark.parametrize("given", [None, X])
def test_a_failed_check_holds_no_activation(given):
    held, alive = [], []

    def fail(module, x):
        if module.current_epoch == 0 and module.global_step:
            activation = torch.empty(1000)
            held.append(weakref.ref(activation))
            raise torch.OutOfMemoryError("out of memory")
        return module.embed(x)

    model = Validated()
    model.on_validation_batch_start = model.on_train_batch_start = lambda *_: alive.extend(
        r for r in held if r() is not None
    )
    gc.disable()
    try:
        trainer_with(UniformityMonitor(held_out=given, forward=fail)).fit(
            model, train_loader(), loader_of(X)
        )
    finally:
        gc.enable()
    assert held
    assert alive == []


class Troubled(Dataset):
    trouble = None

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if self.trouble:
            self.trouble()
        return X[index]


@pytest.mark.slow
@pytest.mark.parametrize(
    "trouble", [lambda: 1 / 0, lambda: time.sleep(60)], ids=["raises", "hangs"]
)
def test_no_worker_outlives_a_failed_check(trouble, monkeypatch):
    data, before = Troubled(), set(multiprocessing.active_children())
    monitor = RepresentationMonitor(
        Model(), held_out=DataLoader(data, 16, num_workers=1, multiprocessing_context="fork")
    )
    monkeypatch.setattr(loaders, "WORKER_TIMEOUT_SECONDS", 0.5)
    data.trouble = trouble
    assert monitor.check() == {}
    for child in set(multiprocessing.active_children()) - before:
        child.join(5)
    assert set(multiprocessing.active_children()) <= before


def test_a_fault_in_a_transfer_hook_leaves_the_shuffle_alone():
    class Hooked(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            assert self.trainer.training or self.global_step < 2
            return batch

    def run(watched):
        model, data = Hooked(), train_loader(shuffle=True, generator=torch.Generator())
        trainer_with(*[UniformityMonitor(held_out=data)] * watched, max_epochs=3).fit(model, data)
        return model.state_dict()

    assert_unharmed(run)


def test_a_check_inside_autocast_leaves_training_its_gradients():
    model = Model()
    with torch.autocast("cpu", torch.bfloat16):
        RepresentationMonitor(model, held_out=X, strict=True).check()
        model.embed(X).float().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_dataset_is_batched_no_larger_than_training():
    model, sizes = Model(), set()
    model.backbone.register_forward_hook(lambda _, inputs, z: sizes.add(len(z)))
    trainer_with(UniformityMonitor(held_out=TensorDataset(X))).fit(model, train_loader())
    assert max(sizes) == 16


@pytest.mark.filterwarnings(
    "ignore:The given NumPy array is not writable", "ignore:The PyTorch API of nested"
)
def test_a_model_may_hold_what_cannot_be_written_to():
    np.save("table.npy", X.numpy())
    model = Model()
    model.table = torch.from_numpy(np.load("table.npy", mmap_mode="r"))
    model.ragged = torch.nested.nested_tensor([X[:2], X[:3]])
    model.rng = np.random.RandomState(np.random.PCG64(0))
    assert RepresentationMonitor(model, held_out=X, strict=True).check()


def test_spectral_norm_takes_no_extra_iteration():
    def run(watched):
        model = Model()
        nn.utils.parametrizations.spectral_norm(model.projector[0])
        trainer_with(*[UniformityMonitor(held_out=X, strict=True)] * watched).fit(
            model, train_loader()
        )
        return model.state_dict()

    assert_unharmed(run)


def test_what_another_thread_writes_during_a_check_stays():
    model, asked, written = Model(), threading.Event(), threading.Event()
    model.results = []

    def work():
        asked.wait()
        model.results.append("done")
        written.set()

    monitor = RepresentationMonitor(model, held_out=X, strict=True)
    threading.Thread(target=work).start()

    def hand_over(*_):
        asked.set()
        written.wait()

    model.backbone.register_forward_hook(hand_over)
    monitor.check()
    assert model.results == ["done"]


def test_a_copy_of_a_stream_neither_finalises_nor_reorders_the_users():
    closed = []

    class Shuffling(IterableDataset):
        def __init__(self):
            self.order = list(range(2000))

        def __iter__(self):
            random.shuffle(self.order)
            return (X[index % len(X)] for index in self.order)

        def __del__(self):
            closed.append(True)

    stream = Shuffling()
    assert RepresentationMonitor(Model(), held_out=DataLoader(stream, 16), max_samples=64).check()
    gc.collect()
    assert (closed, stream.order) == ([], list(range(2000)))


def test_a_sampler_that_counts_epochs_is_not_advanced():
    class Counting(Sampler):
        epochs = 0

        def __iter__(self):
            self.epochs += 1
            return iter(range(len(X)))

    sampler = Counting()
    assert RepresentationMonitor(Model(), held_out=loader_of(X, sampler=sampler)).check()
    assert sampler.epochs == 0
