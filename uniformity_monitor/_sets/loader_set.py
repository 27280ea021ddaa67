"""A set that is read from a loader, with each sample on one rank."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

import torch

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data import loaders
from uniformity_monitor._data.batch import Batch, Reader, is_empty
from uniformity_monitor._data.views import main_tensor
from uniformity_monitor._embed.accumulator import LayerStatistics
from uniformity_monitor._isolation.copies import SharedIteratorError
from uniformity_monitor._isolation.randomness import seed
from uniformity_monitor._isolation.writes import unguarded
from uniformity_monitor._sets.eval_set import EvalSet, SetResult
from uniformity_monitor._torch.containers import leaves, register_batch
from uniformity_monitor._torch.runtime import Runtime

_TRANSFER_SEED = 0x7A11_0000
_PEEKS = 4

Indices = list[list[int]] | None


class LoaderSet(EvalSet):
    """Reads the same samples of a loader at every check, each on one rank."""

    def __init__(
        self,
        loader: Iterable[Any],
        label: str,
        budget: int,
        reader: Reader,
        runtime: Runtime,
        *,
        name: str = "",
        is_required: bool = False,
        is_training_data: bool = False,
        evaluated_rows: float = math.inf,
        origins: Sequence[int] | None = None,
    ) -> None:
        """Set `is_required` if the user gave the loader as `held_out=`.

        `origins` are the samples' indices in the user's data, if the loader has another order.
        """
        super().__init__(label, budget, reader, runtime, name)
        self.loader: Any = loader
        self.is_required, self.is_training_data = is_required, is_training_data
        self.evaluated_rows, self._origins = evaluated_rows, origins
        self._skipped, self._varies = 0, False
        self._is_on_every_rank = True
        self._splits_itself = False
        """Whether the loader gives each rank other samples, as a sharded stream does."""
        self._chosen = loaders.index_batches(loader, budget, runtime.own_sampler)
        self._total = None if self._chosen is None else sum(map(len, self._chosen))
        self._index_reader = loaders.IndexReader(self.loader)
        self._stream = loaders.CachedStream(loader)
        self._chosen_rows: list[list[int]] = []
        """For a sorted list of batches, the rows to measure of each batch that is read."""
        self._chosen_starts: list[int] = []

    def __str__(self) -> str:
        name = self.label.rstrip("=")
        if self._total is not None:
            return f"{self._total} samples of {name}"
        which = "from all over it" if self._chosen_rows else "the first that it gives"
        return f"up to {self.budget} samples of {name}, {which}"

    @property
    def samples(self) -> int | None:
        total = self._total or self._rows_in_a_list
        return self._peers.share(total) if total else None

    def first_batch(self, most_rows: int | None) -> Batch | None:
        peers, indices = self._peers, self._indices(most_rows)
        first = None

        def peek() -> tuple[int, str]:
            nonlocal first
            with closing(self._read(indices, slice(_PEEKS))) as batches:
                for batch in islice(batches, _PEEKS):
                    first = batch
                    if batch.rows > 1:
                        break
            if first is None:
                return 0, ""
            return first.rows, loaders.fingerprint(first.views[0]) if peers.size > 1 else ""

        peeks = peers.all_gather(peek)
        if not any(rows for rows, _ in peeks) or self._total == 1:
            raise SetupError(
                f"{self.label} is empty, or has a single sample. Set held_out= to a DataLoader, "
                "Dataset or list of batches with at least two; check drop_last if it is a small "
                "one.",
                about=["held_out"],
            )
        self._is_on_every_rank = all(rows for rows, _ in peeks)
        self._splits_itself = self._chosen is None and len(set(peeks)) > 1
        peers.run_on_all(lambda: self._sample_if_sorted(first))
        return first

    def first_raw_batch(self, most_rows: int | None) -> Any:
        with closing(self._load(self._indices(most_rows), slice(_PEEKS))) as loaded:
            firsts = (raw for _, raw in islice(loaded, _PEEKS))
            raw = next(firsts, None)
            # Many models cannot take a single row.
            return raw if _has_rows(raw) else next(filter(_has_rows, firsts), raw)

    def batches(self, most_rows: int | None) -> Generator[Batch, None, None]:
        peers, indices = self._peers, self._indices(most_rows)
        left = peers.share(self.budget) if self._splits_itself else self.budget
        self._skipped = 0
        with closing(self._read(indices, slice(peers.shard, None, peers.shards))) as batches:
            for batch in map(self._chosen_part, self._with_places(batches, indices)):
                if self._is_mine(batch.number):
                    yield replace(batch, keep=slice(left))
                left -= batch.rows
                if left <= 0 and self._chosen is None:
                    break
        self._varies = self._stream.end_pass()

    def close(self) -> None:
        super().close()
        self._index_reader.close()

    def _result_of_pass(self, captured: LayerStatistics, skipped: int) -> SetResult:
        return SetResult(captured, self._skipped + skipped, self._varies)

    def _indices(self, most_rows: int | None) -> Indices:
        """Return the samples of each batch, if the loader can be read by index."""
        if not (self._chosen and most_rows and most_rows < len(self._chosen[0])):
            return self._chosen
        every = [index for batch in self._chosen for index in batch]
        return [every[start : start + most_rows] for start in range(0, len(every), most_rows)]

    @cached_property
    def _rows_in_a_list(self) -> int:
        batches = self.loader if isinstance(self.loader, list | tuple) else ()
        mains = (main_tensor(raw) for raw in batches)
        return min(sum(main.size(0) for main in mains if main is not None), self.budget)

    def _sample_if_sorted(self, first: Batch | None) -> None:
        """Choose rows from all over a list of batches, if its start lacks a class or a group."""
        is_a_list = isinstance(self.loader, list | tuple)
        if not is_a_list or self._chosen_rows or first is None:
            return
        if first.labels is None and first.groups is None:
            return
        budget = self._peers.share(self.budget) if self._splits_itself else self.budget
        numbers, rows, labels, groups = zip(
            *((b.number, b.rows, b.labels, b.groups) for b in self._read(None)), strict=True
        )
        if _start_lacks_some(labels, budget) or _start_lacks_some(groups, budget):
            chosen = loaders.sample_rows_by_batch(dict(zip(numbers, rows, strict=True)), budget)
            self._chosen_rows = list(chosen.values())
            starts = dict(zip(numbers, accumulate(rows, initial=0), strict=False))
            self._chosen_starts = [starts[number] for number in chosen]
            self._stream = loaders.CachedStream([self.loader[number] for number in chosen])

    def _with_places(
        self, batches: Iterable[Batch], indices: Indices
    ) -> Generator[Batch, None, None]:
        start = 0
        for batch in batches:
            start = self._chosen_starts[batch.number] if self._chosen_starts else start
            own = range(start, start + batch.rows) if indices is None else indices[batch.number]
            start += batch.rows
            is_known = len(own) == batch.rows and not self._splits_itself
            places = (self._origins[place] if self._origins else place for place in own)
            yield replace(batch, places=tuple(places)) if is_known else batch

    def _chosen_part(self, batch: Batch) -> Batch:
        part = batch.take(self._chosen_rows[batch.number]) if self._chosen_rows else batch
        # Packed texts cannot be split.
        return batch if part.rows == batch.rows else part

    def _is_mine(self, number: int) -> bool:
        """Return whether this rank measures the batch. Ranks take turns on a shared stream."""
        peers = self._peers
        reads_only_its_own = self._chosen is not None or self._splits_itself
        return reads_only_its_own or number % peers.shards == peers.shard

    def _read(self, indices: Indices, which: slice = slice(None)) -> Generator[Batch, None, None]:
        with closing(self._load(indices, which)) as loaded:
            for number, raw in loaded:
                yield replace(self.reader(raw), number=number)

    def _load(self, indices: Indices, which: slice) -> Generator[tuple[int, Any], None, None]:
        """Yield numbered batches on the device: `which` of the `indices`, or all of a stream."""
        if indices is None:
            loaded = self._stream.read()
        else:
            loaded = self._index_reader.read(list(enumerate(indices))[which])
        with closing(loaded), _explaining_shared_iterator(self.label, is_given=self.is_required):
            for number, raw in unguarded(loaded):
                register_batch(raw)
                if is_empty(raw):
                    self._skipped += self._is_mine(number)
                    continue
                seed(_TRANSFER_SEED + number, self._runtime.device)
                yield number, self._runtime.transfer(raw)


@contextmanager
def _explaining_shared_iterator(name: str, *, is_given: bool) -> Iterator[None]:
    """Name the set in a SharedIteratorError, and make it a SetupError if the user chose the set."""
    try:
        yield
    except SharedIteratorError as error:
        kind = SetupError if is_given else SharedIteratorError
        raise kind(
            f"The monitor cannot read {name}. {error} Set held_out= to a DataLoader, a Dataset or "
            "a list of batches."
        ) from error


def _start_lacks_some(batches: Iterable[torch.Tensor | None], rows: int) -> bool:
    """Return whether some of these labels or groups are not among the first `rows`."""
    known = [each for each in batches if each is not None]
    every = torch.cat(known) if known else torch.empty(0)
    return len(every[:rows].unique()) < len(every.unique())


def _has_rows(raw: Any) -> bool:
    return not leaves(raw) or any(tensor.ndim and tensor.size(0) > 1 for tensor in leaves(raw))
