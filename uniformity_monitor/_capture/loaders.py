"""Private readers of the user's data. They never advance the user's loader or its samplers."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils import data

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture._compat import without_shared_workers
from uniformity_monitor._capture.isolation import own_generators_restored, seed

_BATCH_SIZE = 64
_CPU = torch.device("cpu")
_WHOLE_DATASET_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def as_batches(held_out: Any) -> Iterable[Any]:
    """A re-iterable of batches for whatever `held_out=` accepts."""
    if isinstance(held_out, torch.Tensor | np.ndarray):
        held_out = data.TensorDataset(torch.as_tensor(held_out))
    if isinstance(held_out, data.Dataset):
        return data.DataLoader(held_out, batch_size=_BATCH_SIZE)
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


def scattered(total: int, budget: int) -> list[int]:
    """A fixed random choice of positions. The first rows of a sorted set would be few classes."""
    if total <= budget:
        return list(range(total))
    return sorted(np.random.RandomState(0).permutation(total)[:budget].tolist())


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
    elif type(sampler) in _WHOLE_DATASET_SAMPLERS:
        indices = range(len(loader.dataset))  # type: ignore[arg-type]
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


def read_by_index(
    loader: data.DataLoader[Any], batches: list[list[int]], numbers: Sequence[int]
) -> Iterator[tuple[int, Any]]:
    """The numbered batches, through a loader like the user's."""
    # Even one batch is read in a worker: a file that the dataset opened in this process would be
    # shared by every worker forked later.
    workers = min(loader.num_workers, len(numbers))
    private = data.DataLoader(
        _SeededBatches(loader.dataset, loader.collate_fn, batches),
        batch_size=None,
        sampler=numbers,
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        timeout=loader.timeout if workers else 0,
    )
    with own_generators_restored(loader):
        yield from zip(numbers, private, strict=True)


def read_in_order(batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """The numbered batches of any iterable, with the same random draws each time."""
    with own_generators_restored(batches):
        if isinstance(batches, data.DataLoader):
            batches = without_shared_workers(batches)
        seed(0, _CPU)
        iterator = iter(batches)
        for number in count():
            seed(_loading_seed(number), _CPU)
            batch = next(iterator, _END)
            if batch is _END:
                return
            yield number, batch


_END = object()


@dataclass
class _SeededBatches(data.Dataset[Any]):
    """Seeds each batch by its number, so that ranks and workers do not change what it holds."""

    dataset: Any
    collate: Any
    batches: list[list[int]]

    def __getitem__(self, number: int) -> Any:
        seed(_loading_seed(number), _CPU)
        indices = self.batches[number]
        fetch = getattr(self.dataset, "__getitems__", None)
        return self.collate(fetch(indices) if fetch else [self.dataset[i] for i in indices])


def _loading_seed(number: int) -> int:
    # Far from the small seeds that users choose, and from those for running the model.
    return 0x51ED_0000 + number


def _unchanged(batch: Any) -> Any:
    return batch
