"""Private readers of the user's data. They never advance the user's loader or its samplers."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils import data

from uniformity_monitor._base.devices import HOST, host_copy
from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture._compat import (
    is_ordinary,
    stop_workers,
    watch_workers,
    without_shared_workers,
    workers_are_alive,
)
from uniformity_monitor._capture.containers import cloned, leaves, map_tensors
from uniformity_monitor._capture.isolation.randomness import is_generator, seed, seeded_for_now
from uniformity_monitor._capture.isolation.reach import private_copy, reachable
from uniformity_monitor._capture.sharding import is_a

BATCH_SIZE = 64
PATIENCE_SECONDS = 300.0
"""How long a worker may take over one batch before the check is given up."""
HELD_BYTES = 2**28
"""The most host memory that is spent on holding a stream's batches fixed."""
_FINGERPRINT_VALUES = 256
_BATCHES_IN_A_SAMPLE, _FEWEST_ROWS = 64, 8

_Task = tuple[int, list[int]]
"""A batch's number, and its samples."""


def as_batches(held_out: Any) -> Any:
    """A re-iterable of batches, or a Dataset that is still to be batched."""
    if isinstance(held_out, torch.Tensor | np.ndarray):
        held_out = data.TensorDataset(torch.as_tensor(held_out))
    if isinstance(held_out, data.Dataset):
        return held_out
    if isinstance(held_out, Iterator):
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


def batched(dataset: Any, rows: int | None) -> Iterable[Any]:
    """In batches of at most `rows`, or with None as it comes."""
    return data.DataLoader(dataset, batch_size=rows and min(rows, BATCH_SIZE))


def scattered(total: int, budget: int) -> list[int]:
    """A fixed random choice of positions. The first rows of a sorted set would be few classes."""
    if total <= budget:
        return list(range(total))
    return sorted(np.random.RandomState(0).permutation(total)[:budget].tolist())


def scattered_over(sizes: Mapping[int, int], budget: int) -> dict[int, list[int]]:
    """For some of the batches with these sizes, the rows to measure. Each batch costs a pass."""
    numbers = list(sizes)
    order = [numbers[i] for i in np.random.RandomState(0).permutation(len(numbers))]
    filling = np.searchsorted(np.cumsum([sizes[number] for number in order]), budget) + 1
    read = sorted(order[: max(int(filling), min(_BATCHES_IN_A_SAMPLE, budget // _FEWEST_ROWS))])
    rows = [(number, row) for number in read for row in range(sizes[number])]
    chosen: dict[int, list[int]] = {}
    for position in scattered(len(rows), budget):
        chosen.setdefault(rows[position][0], []).append(rows[position][1])
    return chosen


def index_batches(
    loader: Any, budget: int, own_sampler: Callable[[Any], Any]
) -> list[list[int]] | None:
    """The samples to measure, in batches, if `loader` is plain enough to be rebuilt by index."""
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
    chosen = [indices[position] for position in scattered(total, budget)]
    return [chosen[start : start + size] for start in range(0, len(chosen), size)]


def has_distributed_sampler(loader: Any) -> bool:
    owners = loader, getattr(loader, "batch_sampler", None)
    return any(isinstance(getattr(o, "sampler", None), data.DistributedSampler) for o in owners)


def samples_run(loader: Any, n_batches: float, ranks: int) -> int | None:
    """How many distinct samples a loop of `n_batches` runs over all ranks, if that is known."""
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
    """Reads chosen samples through a loader like the user's. Its workers persist if those do."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._tasks: list[_Task] = []
        self._kept: tuple[data.DataLoader[Any], Any] | None = None
        """A private loader with persistent workers, and its iterator."""

    def read(self, tasks: Sequence[_Task]) -> Generator[tuple[int, Any], None, None]:
        """The numbered batches."""
        self._tasks[:] = tasks
        numbers = [number for number, _ in tasks]
        if self._loader.persistent_workers:
            with self._resumed() as iterator:
                yield from zip(numbers, iterator, strict=True)
            return
        # Even one batch is read in a worker: a file that the dataset opened in this process would
        # be shared by every worker forked later.
        private = self._private(min(self._loader.num_workers, len(tasks)))
        with _iterating(private, self._loader) as iterator:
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
            timeout=_timeout(loader) if workers else 0,
            persistent_workers=loader.persistent_workers,
            pin_memory=loader.pin_memory and torch.cuda.is_available(),
        )


def read_in_order(batches: Iterable[Any]) -> Generator[tuple[int, Any], None, None]:
    """The numbered batches of any iterable, with the same random draws each time."""
    private = _with_its_own_position(batches)
    with _iterating(private, [batches, private]) as iterator:
        for number in count():
            seed(_loading_seed(number), HOST)
            batch = next(iterator, _END)
            if batch is _END:
                return
            yield number, batch


_END = object()


@contextmanager
def _iterating(private: Iterable[Any], owner: Any) -> Iterator[Iterator[Any]]:
    """However the loop ends, its workers are gone and the owner's generators are as they were."""
    with seeded_for_now(reachable([owner], enters=_may_hold_a_generator)):
        seed(0, HOST)
        iterator = iter(private)
        try:
            yield iterator
        finally:
            stop_workers(iterator)


def _may_hold_a_generator(thing: Any) -> bool:
    return not is_a(thing, "Trainer", "_BaseDataLoaderIter")


def _with_its_own_position(batches: Iterable[Any]) -> Iterable[Any]:
    """A stream may be its own iterator, which the user's loop may be half way through."""
    if isinstance(batches, list | tuple):
        return batches
    if not isinstance(batches, data.DataLoader):
        return private_copy(batches, _is_not_a_position)  # type: ignore[no-any-return]
    parts = {name: getattr(batches, name) for name in ("dataset", "sampler", "batch_sampler")}
    own = {
        name: private_copy(part, _is_not_a_position)
        for name, part in parts.items()
        if not _is_not_a_position(part)
    }
    timeout = _timeout(batches) if batches.num_workers else 0
    return without_shared_workers(batches, timeout=timeout, **own)


def apart_from_training(loader: Any) -> data.DataLoader[Any] | None:
    """A copy of a training loader that can be read without a trace, unless it is a stream."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return None
    own = {
        name: private_copy(getattr(loader, name), lambda part: not _may_hold_a_generator(part))
        for name in ("dataset", "collate_fn")
    }
    return without_shared_workers(loader, **own)


def _is_not_a_position(thing: Any) -> bool:
    is_table = isinstance(thing, data.Dataset) and not isinstance(thing, data.IterableDataset)
    return is_table or not _may_hold_a_generator(thing)


def _timeout(loader: data.DataLoader[Any]) -> float:
    return loader.timeout or PATIENCE_SECONDS


class SteadyStream:
    """Keeps the batches of its first whole pass if they fit, since a stream may give others."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._held: Sequence[Any] | None = batches if isinstance(batches, list | tuple) else None
        self._may_hold = True
        self._read: list[Any] = []
        self._prints: list[str] = []
        self._last_prints: list[str] | None = None

    def read(self) -> Generator[tuple[int, Any], None, None]:
        """Copies of the numbered batches, since transfer hooks may write to them."""
        self._read, self._prints, size = [], [], 0
        with closing(read_in_order(self._batches if self._held is None else self._held)) as batches:
            for number, batch in batches:
                if self._held is None:
                    self._prints.append(fingerprint(batch))
                    size += sum(t.numel() * t.element_size() for t in leaves(batch))
                    self._may_hold = self._may_hold and size <= HELD_BYTES
                    self._read = (
                        [*self._read, map_tensors(host_copy, batch)] if self._may_hold else []
                    )
                yield number, cloned(batch)

    def end_pass(self) -> bool:
        """Whether this pass differed from the one before."""
        if self._held is not None or not self._prints:
            return False
        self._held = self._read if self._may_hold else None
        before, self._last_prints = self._last_prints, self._prints
        return before not in (None, self._prints)


def fingerprint(batch: Any) -> str:
    """A digest of some values of each tensor, or of a batch of texts."""
    tensors = [tensor for tensor in leaves(batch) if is_ordinary(tensor)]
    texts = [text for text in batch if isinstance(text, str)] if isinstance(batch, Sequence) else []
    some = [t.flatten()[:: 1 + t.numel() // _FINGERPRINT_VALUES].tolist() for t in tensors]
    return hashlib.sha256(repr((some, texts)).encode()).hexdigest()


@dataclass
class _SeededBatches(data.Dataset[Any]):
    """Seeds each batch by its number, so that ranks and workers do not change what it holds."""

    dataset: Any
    collate: Any

    def __getitem__(self, task: _Task) -> Any:
        number, indices = task
        seed(_loading_seed(number), HOST)
        fetch = getattr(self.dataset, "__getitems__", None)
        with seeded_for_now(self._generators, _loading_seed(number)):
            batch = self.collate(fetch(indices) if fetch else [self.dataset[i] for i in indices])
        # Batches are kept for a while, and another function may fill the same memory again.
        is_fresh = self.collate is data.default_collate
        return batch if is_fresh else cloned(batch)

    @cached_property
    def _generators(self) -> list[Any]:
        held = reachable([self.dataset, self.collate], enters=_may_hold_a_generator)
        return list(filter(is_generator, held))


def _loading_seed(number: int) -> int:
    # Far from the small seeds that users choose, and from those for running the model.
    return 0x51ED_0000 + number


def _unchanged(batch: Any) -> Any:
    return batch
