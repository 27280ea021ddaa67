"""Read the user's data through private copies, without advancing the user's loader or samplers."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from uniformity_monitor._core.devices import HOST, host_copy
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._isolation.copies import (
    Copier,
    SharedIteratorError,
    Unavailable,
)
from uniformity_monitor._isolation.iterators import Substitutes, reachable_from_data
from uniformity_monitor._isolation.randomness import (
    is_generator,
    preserved_rng,
    seed,
    seeded_for_now,
)
from uniformity_monitor._torch._compat import (
    is_ordinary,
    stop_workers,
    watch_workers,
    workers_are_alive,
)
from uniformity_monitor._torch.containers import cloned, leaves, map_tensors, register_batch
from uniformity_monitor._torch.sparse import bytes_of, components

BATCH_SIZE = 64
WORKER_TIMEOUT_SECONDS = 300.0
"""How long a worker may take over one batch before the check is abandoned."""
CACHE_BYTES = 2**28
"""The most CPU memory that is used to cache a stream's batches."""
_FINGERPRINT_VALUES = 256
_BATCHES_IN_A_SAMPLE, _FEWEST_ROWS = 64, 8
_BATCHES_IN_A_PROBE = 4
"""A prefetcher may already hold a batch or two."""

_Task = tuple[int, list[int]]
"""A batch's number, and the indices of its samples."""


def as_batches(held_out: Any) -> Any:
    """Return `held_out` as a re-iterable of batches, or as a Dataset that is not yet batched."""
    if isinstance(held_out, torch.Tensor | np.ndarray):
        held_out = data.TensorDataset(torch.as_tensor(held_out))
    if isinstance(held_out, data.Dataset):
        return held_out
    if isinstance(held_out, Iterator) and not _can_be_copied(held_out):
        raise SetupError(
            f"held_out= is a {type(held_out).__name__}, which can be read only once. "
            "Give a DataLoader, a Dataset or a list of batches."
        )
    if isinstance(held_out, str | dict) or not isinstance(held_out, Iterable):
        raise SetupError(
            "held_out= must be a DataLoader, a Dataset or a re-iterable of batches, "
            f"got {type(held_out).__name__}."
        )
    return held_out


def _can_be_copied(iterator: Iterator[Any]) -> bool:
    with closing(Copier()) as copier:
        return not isinstance(copier(iterator), Unavailable)


def batched(dataset: Any, rows: int | None) -> Iterable[Any]:
    """Return a loader with batches of at most `rows` samples, or without batching if it is None."""
    return data.DataLoader(dataset, batch_size=rows and min(rows, BATCH_SIZE))


def sample_positions(total: int, budget: int) -> list[int]:
    """Return a fixed random choice of positions, as a sorted set starts with only a few classes."""
    if total <= budget:
        return list(range(total))
    return sorted(np.random.RandomState(0).permutation(total)[:budget].tolist())


def sample_rows_by_batch(sizes: Mapping[int, int], budget: int) -> dict[int, list[int]]:
    """Choose the rows to measure, by batch number. Few batches are used, as each costs a pass."""
    numbers = list(sizes)
    order = [numbers[i] for i in np.random.RandomState(0).permutation(len(numbers))]
    filling = np.searchsorted(np.cumsum([sizes[number] for number in order]), budget) + 1
    read = sorted(order[: max(int(filling), min(_BATCHES_IN_A_SAMPLE, budget // _FEWEST_ROWS))])
    rows = [(number, row) for number in read for row in range(sizes[number])]
    chosen: dict[int, list[int]] = {}
    for position in sample_positions(len(rows), budget):
        chosen.setdefault(rows[position][0], []).append(rows[position][1])
    return chosen


def index_batches(
    loader: Any, budget: int, own_sampler: Callable[[Any], Any]
) -> list[list[int]] | None:
    """Return batches of the indices to measure, if `loader` can be rebuilt from indices."""
    if (
        not isinstance(loader, data.DataLoader)
        or type(loader).__iter__ is not data.DataLoader.__iter__
        or type(loader.batch_sampler) is not data.BatchSampler
    ):
        return None
    sampler = own_sampler(loader.batch_sampler.sampler)
    indices: Sequence[int]
    if isinstance(sampler, data.SubsetRandomSampler | list | range):
        indices = sorted(map(int, getattr(sampler, "indices", sampler)))
    elif type(sampler) is data.WeightedRandomSampler:
        indices = sampler.weights.nonzero().flatten().tolist()
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler):
        indices = range(len(sampler.data_source))
    elif type(sampler) is data.DistributedSampler:
        indices = range(len(sampler.dataset))  # type: ignore[arg-type]
    else:
        return None
    size = loader.batch_sampler.batch_size
    total = len(indices) - (len(indices) % size if loader.batch_sampler.drop_last else 0)
    chosen = [indices[position] for position in sample_positions(total, budget)]
    return [chosen[start : start + size] for start in range(0, len(chosen), size)]


def has_distributed_sampler(loader: Any) -> bool:
    owners = loader, getattr(loader, "batch_sampler", None)
    return any(isinstance(getattr(o, "sampler", None), data.DistributedSampler) for o in owners)


def count_samples(loader: Any, n_batches: float, ranks: int) -> int | None:
    """Return how many distinct samples a loop of `n_batches` covers over all ranks, if known."""
    if (
        not isinstance(loader, data.DataLoader)
        or isinstance(loader.dataset, data.IterableDataset)
        or not (loader.batch_size and isinstance(loader.sampler, Sized))
    ):
        return None
    if isinstance(loader.sampler, data.DistributedSampler):
        return int(min(len(loader.sampler.dataset), n_batches * loader.batch_size * ranks))  # type: ignore[arg-type]
    return int(min(len(loader.sampler), n_batches * loader.batch_size))


class IndexReader:
    """Reads chosen samples through a loader like the user's, with the same worker settings."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._tasks: list[_Task] = []
        self._kept: tuple[data.DataLoader[Any], Any] | None = None
        """A private loader with persistent workers, and its iterator."""

    def read(self, tasks: Sequence[_Task]) -> Generator[tuple[int, Any], None, None]:
        """Yield each batch with its number."""
        self._tasks[:] = tasks
        numbers = [number for number, _ in tasks]
        if self._loader.persistent_workers:
            with self._resumed() as iterator:
                yield from zip(numbers, iterator, strict=True)
            return
        # Even one batch is read in a worker: a file that the dataset opened in this process would
        # be shared by every worker forked later.
        private = self._private(min(self._loader.num_workers, len(tasks)))
        used = [self._loader.dataset, self._loader.collate_fn]
        with closing(Copier()) as copier, _iterating(private, used, copier) as iterator:
            yield from zip(numbers, iterator, strict=True)

    def close(self) -> None:
        kept, self._kept = self._kept, None
        if kept:
            stop_workers(kept[1])

    @contextmanager
    def _resumed(self) -> Iterator[Iterator[Any]]:
        if self._kept and not workers_are_alive(self._kept[1]):
            self.close()
        private = self._kept[0] if self._kept else self._private(self._loader.num_workers)
        try:
            seed(0, HOST)
            self._kept = private, iter(private)
            watch_workers(self._kept[1], on=True)
            yield self._kept[1]
        except Exception:
            self.close()
            raise
        finally:
            if self._kept:
                watch_workers(self._kept[1], on=False)

    def _private(self, workers: int) -> data.DataLoader[Any]:
        loader = self._loader
        return data.DataLoader(
            _SeededBatches(loader.dataset, loader.collate_fn),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context if workers else None,
            timeout=(loader.timeout or WORKER_TIMEOUT_SECONDS) if workers else 0,
            persistent_workers=loader.persistent_workers,
            pin_memory=loader.pin_memory and torch.cuda.is_available(),
        )


def read_in_order(batches: Iterable[Any]) -> Generator[tuple[int, Any], None, None]:
    """Yield each batch of any iterable with its number, using the same random draws each time."""
    with _iterating_a_copy(batches) as iterator:
        for number in count():
            seed(_loading_seed(number), HOST)
            batch = next(iterator, _END)
            if batch is _END:
                return
            register_batch(batch)
            yield number, batch


def first_items(items: Iterable[Any], most: int | None) -> list[Any]:
    """Return the first items of a dataset or stream, or all with None, without side effects."""
    with preserved_rng(HOST), _iterating_a_copy(items) as iterator:
        return list(islice(iterator, most))


def can_be_read_independently(batches: Iterable[Any]) -> bool:
    """Return whether a copy gives batches without using the original's iterator or queue."""
    with closing(Copier()) as copier:
        copier(batches)
    try:
        if copier.has_placeholders:
            first_items(batches, _BATCHES_IN_A_PROBE)
    except SharedIteratorError:
        return False
    return True


_END = object()


@contextmanager
def _iterating_a_copy(batches: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Iterate over a copy, since the user's loop may be half way through the same object."""
    with closing(Copier(timeout=WORKER_TIMEOUT_SECONDS)) as copier:
        is_a_list = type(batches) in (list, tuple)
        private = batches if is_a_list else copier(batches)
        with _iterating(private, [] if is_a_list else [private], copier) as iterator:
            yield iterator


@contextmanager
def _iterating(private: Iterable[Any], used: list[Any], copier: Copier) -> Iterator[Iterator[Any]]:
    """Iterate, and on any exit stop the workers and restore the generators in `used`.

    No item is drawn from an iterator that `used` reaches by a global, a closure or a shared
    dataset.
    """
    things = reachable_from_data(used)
    substitutes = Substitutes(things, copier)

    def draw() -> Iterator[Any]:
        while True:
            with substitutes.in_place():
                batch = next(iterator, _END)
            if batch is _END:
                return
            yield batch

    with seeded_for_now(things):
        seed(0, HOST)
        with substitutes.in_place():
            iterator = iter(private)
        try:
            yield draw()
        finally:
            with substitutes.in_place():
                stop_workers(iterator)


def independent_copy(loader: Any) -> data.DataLoader[Any] | None:
    """Return a copy of a training loader that has no side effects, or None for a stream."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return None
    private: data.DataLoader[Any] = Copier(copies_tables=True)(loader)
    has_own_loop = type(loader).__iter__ is not data.DataLoader.__iter__
    return None if has_own_loop and not can_be_read_independently(private) else private


class CachedStream:
    """Caches a stream's first complete pass if it fits, since later passes may differ."""

    def __init__(self, batches: Iterable[Any]) -> None:
        # An iterator is copied now, since training may use it up before a later check.
        self._batches = Copier()(batches) if isinstance(batches, Iterator) else batches
        self._cached: Sequence[Any] | None = batches if isinstance(batches, list | tuple) else None
        self._may_cache = True
        self._read: list[Any] = []
        self._fingerprints: list[str] = []
        self._last_fingerprints: list[str] | None = None

    def read(self) -> Generator[tuple[int, Any], None, None]:
        """Yield a copy of each batch with its number, since transfer hooks may write to batches."""
        self._read, self._fingerprints, size = [], [], 0
        with closing(
            read_in_order(self._batches if self._cached is None else self._cached)
        ) as batches:
            for number, batch in batches:
                if self._cached is None:
                    self._fingerprints.append(fingerprint(batch))
                    size += sum(map(bytes_of, leaves(batch)))
                    self._may_cache = self._may_cache and size <= CACHE_BYTES
                    self._read = (
                        [*self._read, map_tensors(host_copy, batch)] if self._may_cache else []
                    )
                yield number, cloned(batch)

    def end_pass(self) -> bool:
        """Finish a pass, and return whether it differed from the pass before."""
        if self._cached is not None or not self._fingerprints:
            return False
        self._cached = self._read if self._may_cache else None
        before, self._last_fingerprints = self._last_fingerprints, self._fingerprints
        return before not in (None, self._fingerprints)


def fingerprint(batch: Any) -> str:
    """Return a digest of some values of each tensor, or of a batch of texts."""
    tensors = [part for tensor in leaves(batch) for part in components(tensor) if is_ordinary(part)]
    texts = [text for text in batch if isinstance(text, str)] if isinstance(batch, Sequence) else []
    some = [t.flatten()[:: 1 + t.numel() // _FINGERPRINT_VALUES].tolist() for t in tensors]
    return hashlib.sha256(repr((some, texts)).encode()).hexdigest()


@dataclass
class _SeededBatches(data.Dataset[Any]):
    """Seeds each batch by its number, so that its contents do not depend on ranks or workers."""

    dataset: Any
    collate: Any

    def __getitem__(self, task: _Task) -> Any:
        number, indices = task
        seed(_loading_seed(number), HOST)
        fetch = getattr(self.dataset, "__getitems__", None)
        with seeded_for_now(self._generators, _loading_seed(number)):
            batch = self.collate(fetch(indices) if fetch else [self.dataset[i] for i in indices])
        register_batch(batch)
        # Batches are kept for a while, and a custom collate function may reuse its memory.
        is_fresh = self.collate is data.default_collate
        return batch if is_fresh else cloned(batch)

    @cached_property
    def _generators(self) -> list[Any]:
        return list(filter(is_generator, reachable_from_data([self.dataset, self.collate])))


def _loading_seed(number: int) -> int:
    # Far from the small seeds that users choose, and from the seeds for running the model.
    return 0x51ED_0000 + number


def _unchanged(batch: Any) -> Any:
    return batch
