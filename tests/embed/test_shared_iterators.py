"""The monitor never draws from an iterator that training uses, and measures a copy instead."""

import itertools
import multiprocessing
import queue
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.embed.runs import outcome_of, reports_of, seed_all
from tests.models import X2, Model, Validated, X, assert_measured, loader_of, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._data.loaders import read_in_order
from uniformity_monitor._isolation.copies import Copier, recipe_without_pickling

BATCHES = 6
FORKED = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}


def shuffled(kind=DataLoader, **options):
    return kind(TensorDataset(X, X2), 15, shuffle=True, **options)


def forever(items):
    while True:
        yield from items


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return forever(self.sampler)


class MultiEpochs(DataLoader):
    """As timm's MultiEpochsDataLoader."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return BATCHES

    def __iter__(self):
        for _ in range(BATCHES):
            yield next(self.iterator)


class Infinite(MultiEpochs):
    """As ultralytics' InfiniteDataLoader, which stops its workers when it is collected."""

    def __del__(self):
        if hasattr(self.iterator, "_workers"):
            self.iterator._shutdown_workers()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Prefetcher:
    """It is its own iterator, and is one batch ahead."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        self.iterator = iter(self.loader)
        self.ahead = next(self.iterator)
        return self

    def __next__(self):
        batch, self.ahead = self.ahead, next(self.iterator, None)
        if batch is None:
            raise StopIteration
        return batch


class Epochs:
    __slots__ = ("draw",)

    def __init__(self, iterator):
        self.draw = iterator.__next__

    def __iter__(self):
        return (self.draw() for _ in range(BATCHES))


class Holding(IterableDataset):
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return itertools.islice(self.iterator, BATCHES)


def streamed(dataset):
    return DataLoader(dataset, batch_size=None)


def in_a_closure():
    iterator = forever(shuffled())

    class Enclosing(IterableDataset):
        def __iter__(self):
            return itertools.islice(iterator, BATCHES)

    return streamed(Enclosing())


class OfAGlobal(IterableDataset):
    def __init__(self):
        global SHARED
        SHARED = forever(shuffled())

    def __iter__(self):
        for _ in range(BATCHES):
            yield next(SHARED)


class Jittered(TensorDataset):
    def __init__(self):
        super().__init__(X, X2)
        self.noise = itertools.cycle([0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6])

    def __getitem__(self, index):
        return X[index] + next(self.noise), X2[index]


class ShuffledInPlace(IterableDataset):
    def __init__(self):
        self.order = np.arange(len(X))

    def __iter__(self):
        np.random.shuffle(self.order)
        for rows in self.order.reshape(BATCHES, -1):
            yield X[rows], X2[rows]


class OfAFile(IterableDataset):
    def __init__(self):
        np.savetxt("rows.txt", np.arange(len(X)), "%d")
        self.file = open("rows.txt")  # noqa: SIM115

    def __iter__(self):
        self.file.seek(0)
        return ((X[int(line)], X2[int(line)]) for line in self.file)

    def __del__(self):
        self.file.close()


LOADERS = {
    "multi-epoch": lambda: shuffled(MultiEpochs),
    "infinite, with workers": lambda: shuffled(Infinite, **FORKED),
    "wrapped infinite": lambda: Wrapper(shuffled(Infinite, **FORKED)),
    "wrapped persistent": lambda: Wrapper(shuffled(persistent_workers=True, **FORKED)),
    "prefetcher": lambda: Prefetcher(shuffled()),
    "bound method in a slot": lambda: Epochs(forever(shuffled())),
    "generator": lambda: forever(shuffled()),
    "generator expression": lambda: ((a, b) for a, b in forever(shuffled())),
    "cycle": lambda: itertools.cycle(shuffled()),
    "cycle of a prefetcher": lambda: itertools.cycle(map(tuple, Prefetcher(shuffled()))),
    "stream with a generator": lambda: streamed(Holding(forever(shuffled()))),
    "stream with a closure": in_a_closure,
    "stream with a global": lambda: streamed(OfAGlobal()),
    "stream with an order": lambda: streamed(ShuffledInPlace()),
    "stream with a file": lambda: DataLoader(OfAFile(), 15),
    "table with a cycle": lambda: DataLoader(Jittered(), 15, shuffle=True),
}


def stop_workers(loader):
    """The garbage collector would close their queues first, and then wait 5 s for each."""
    for value in getattr(getattr(loader, "loader", loader), "__dict__", {}).values():
        if hasattr(value, "_shutdown_workers"):
            value._shutdown_workers()


def fitted(make_loader, make_monitor=None):
    model = Model()
    seed_all()
    loader = make_loader()
    monitors = [make_monitor(loader)] if make_monitor else []
    trainer_with(*monitors, limit_train_batches=BATCHES).fit(model, loader)
    stop_workers(loader)
    return outcome_of(model), model, *monitors


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_that_training_uses_too_is_measured_and_not_advanced(name):
    def make_monitor(loader):
        return UniformityMonitor(held_out=loader, every_n_steps=4, max_samples=90, strict=True)

    outcome, model, monitor = fitted(LOADERS[name], make_monitor)
    assert outcome == fitted(LOADERS[name])[0]
    assert [report.n_samples for report in reports_of(monitor)] == [90] * 3
    if "cycle" not in name:
        assert_measured(reports_of(monitor)[-1].metrics, model)


@pytest.mark.parametrize("name", ["multi-epoch", "infinite, with workers", "table with a cycle"])
def test_the_baseline_is_taken_from_a_copy_of_the_training_loader(name):
    outcome, _, monitor = fitted(LOADERS[name], lambda _: UniformityMonitor(strict=True))
    assert outcome == fitted(LOADERS[name])[0]
    assert monitor.baseline["projector_train"].n_samples == 90


def test_the_workers_of_a_copy_are_stopped_and_the_originals_are_not():
    loader = Prefetcher(shuffled(Infinite, **FORKED))
    before = set(multiprocessing.active_children())
    batches = read_in_order(loader)
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 1
    batches.close()
    assert set(multiprocessing.active_children()) == before
    assert len(list(loader)) == BATCHES


def test_a_copy_keeps_the_start_method():
    loader = DataLoader(range(4), num_workers=1, multiprocessing_context="spawn")
    assert Copier()(Wrapper(loader)).loader.multiprocessing_context.get_start_method() == "spawn"


class Threaded:
    """A thread fills its queue, which no copy can read without taking training's batches."""

    def __init__(self):
        self.queue = queue.Queue()
        batches = list(loader_of(X, X2, batch_size=15)) * 4
        thread = threading.Thread(target=lambda: [*map(self.queue.put, batches)])
        thread.start()
        thread.join()

    def __len__(self):
        return BATCHES

    def __iter__(self):
        return (self.queue.get(timeout=10) for _ in range(BATCHES))


def test_a_queue_as_held_out_is_refused_and_left_full():
    loader = Threaded()
    with pytest.raises(ValueError, match=r"held_out=.*Queue"):
        RepresentationMonitor(Model(), held_out=loader)
    assert loader.queue.qsize() == 4 * BATCHES


def test_a_queue_for_validation_is_left_to_validation():
    loader, monitor = Threaded(), UniformityMonitor(strict=True)
    trainer_with(monitor, num_sanity_val_steps=0).fit(Validated(), shuffled(), loader)
    assert loader.queue.qsize() == 2 * BATCHES
    assert len(monitor.history["projector_train"]) == 2


def test_an_iterator_that_training_uses_up_serves_later_checks():
    model, batches = Model(), iter(list(loader_of(X, X2)))
    monitor = RepresentationMonitor(model, held_out=batches, strict=True)
    assert sum(len(x) for x, _ in batches) == len(X)
    assert_measured(monitor.check()["projector"].metrics, model)


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: itertools.count(0.5, 2), lambda: itertools.cycle("abc")]
)
def test_counters_and_cycles_are_copied_where_python_cannot_pickle_them(make):
    iterator = make()
    next(iterator)
    function, arguments = recipe_without_pickling(iterator)
    copy = function(*Copier()(list(arguments)))
    assert list(itertools.islice(copy, 7)) == list(itertools.islice(iterator, 7))


def test_a_generator_is_restarted_with_each_kind_of_argument():
    def numbers(first, /, second, *rest, last, **more):
        yield from (first, second, *rest, last, *more.values(), scale)

    scale, generator = torch.ones(1), numbers(1, 2, 3, last=4, extra=5)
    next(generator)
    assert list(Copier()(generator)) == [1, 2, 3, 4, 5, scale]
    assert next(generator) == 2
