"""Where the batches of a check come from, and which rank takes which."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, Protocol

import torch

from uniformity_monitor._core.errors import SetupError, without_frames
from uniformity_monitor._data import loaders
from uniformity_monitor._data.batch import Batch, Reader, is_empty
from uniformity_monitor._data.parking import ParkedBatches
from uniformity_monitor._data.views import main_tensor
from uniformity_monitor._isolation.copies import SharedIteratorError
from uniformity_monitor._isolation.randomness import preserved_rng, seed
from uniformity_monitor._isolation.writes import unguarded
from uniformity_monitor._torch.containers import cloned, leaves, to_device
from uniformity_monitor._torch.runtime import Runtime

_TRANSFER_SEED = 0x7A11_0000
_PEEKS = 4


class Source(Protocol):
    """The batches of a check. Its `str` tells the user which they are."""

    suffix: str
    """What the layers' names end in when they are measured on these batches."""
    reader: Reader
    skipped: int
    """The batches of the latest pass that this rank could not use."""
    varies: bool
    """Whether the latest pass gave other samples than the one before, though it should not."""
    evaluated_rows: float
    """How many samples the user's own evaluation runs at once. Infinite if it forms the batches."""
    most_rows: int | None
    """Where it forms its batches itself, the most in one."""

    @property
    def samples(self) -> int | None:
        """About how many samples this rank will give, if that is known."""

    def first(self) -> Batch | None:
        """A batch to try the model on, or None on an empty rank. All ranks call this together."""

    def first_as_loaded(self) -> Any:
        """The same in the loader's own form, by this rank alone."""

    def for_the_baseline(self) -> "Source | None":
        """A collective: batches like a check's that can be read before training, if any can."""

    def batches(self) -> Generator[Batch, None, None]:
        """This rank's share."""

    def end_check(self) -> None:
        """Those batches will not be asked for again."""

    def close(self) -> None:
        """Stop any workers."""


class LoaderSource:
    """The same samples of a loader at every check, each on one rank."""

    suffix = ""

    def __init__(
        self, loader: Iterable[Any], name: str, budget: int, reader: Reader, runtime: Runtime
    ) -> None:
        """`name` is what messages call the loader."""
        self.loader: Any = loader
        self.name = name
        self.budget = budget
        self.reader = reader
        self.skipped, self.varies = 0, False
        self.on_every_rank = True
        self.splits_itself = False
        """Whether the loader gives each rank other samples, as a sharded stream does."""
        self._runtime = runtime
        self.evaluated_rows = math.inf
        self.most_rows: int | None = None
        self._chosen = loaders.index_batches(loader, budget, runtime.own_sampler)
        self._total = None if self._chosen is None else sum(map(len, self._chosen))
        self._index_reader = loaders.IndexReader(self.loader)
        self._stream = loaders.SteadyStream(loader)
        self._chosen_rows: list[list[int]] = []
        """For a sorted list of batches, the rows to measure of each that is read."""
        self._chosen_starts: list[int] = []
        self.origins: Sequence[int] | None = None
        """Each sample's place in the user's set, if the loader has them in another order."""

    def __str__(self) -> str:
        name = self.name.rstrip("=")
        if self._total is not None:
            return f"{self._total} samples of {name}"
        which = "from all over it" if self._chosen_rows else "the first that it gives"
        return f"up to {self.budget} samples of {name}, {which}"

    @property
    def samples(self) -> int | None:
        total = self._total or self._rows_in_a_list
        return self._runtime.peers.share(total) if total else None

    def first(self) -> Batch | None:
        peers = self._runtime.peers
        first = None

        def peek() -> tuple[int, str]:
            nonlocal first
            with closing(self._read(range(min(len(self._indices or ()), _PEEKS)))) as batches:
                for batch in islice(batches, _PEEKS):
                    first = batch
                    if batch.rows > 1:
                        break
            if first is None:
                return 0, ""
            return first.rows, loaders.fingerprint(first.views[0]) if peers.size > 1 else ""

        peeks = peers.everyone(peek)
        if not any(rows for rows, _ in peeks) or self._total == 1:
            raise SetupError(
                f"{self.name} is empty, or has a single sample. Set held_out= to a DataLoader, "
                "Dataset or list of batches with at least two; check drop_last if it is a small "
                "one.",
                about=["held_out"],
            )
        self.on_every_rank = all(rows for rows, _ in peeks)
        self.splits_itself = self._chosen is None and len(set(peeks)) > 1
        peers.each(lambda: self._sample_if_sorted(first))
        return first

    def first_as_loaded(self) -> Any:
        with closing(self._load(range(min(len(self._indices or ()), _PEEKS)))) as loaded:
            firsts = (raw for _, raw in islice(loaded, _PEEKS))
            raw = next(firsts, None)
            # Many models cannot take a single row.
            return raw if _has_rows(raw) else next(filter(_has_rows, firsts), raw)

    def for_the_baseline(self) -> "LoaderSource":
        return self

    def batches(self) -> Generator[Batch, None, None]:
        peers = self._runtime.peers
        mine = range(peers.shard, len(self._indices or ()), peers.shards)
        left = peers.share(self.budget) if self.splits_itself else self.budget
        self.skipped = 0
        with closing(self._read(mine)) as batches:
            for batch in map(self._chosen_part, self._with_places(batches)):
                if self._is_mine(batch.number):
                    yield replace(batch, keep=slice(left))
                left -= batch.rows
                if left <= 0 and self._chosen is None:
                    break
        self.varies = self._stream.end_pass()

    def end_check(self) -> None:
        pass

    def close(self) -> None:
        self._index_reader.close()

    @property
    def _indices(self) -> list[list[int]] | None:
        """The samples of each batch, if the loader can be read by index."""
        size = self.most_rows
        if not (self._chosen and size and size < len(self._chosen[0])):
            return self._chosen
        every = [index for batch in self._chosen for index in batch]
        return [every[start : start + size] for start in range(0, len(every), size)]

    @cached_property
    def _rows_in_a_list(self) -> int:
        batches = self.loader if isinstance(self.loader, list | tuple) else ()
        mains = (main_tensor(raw) for raw in batches)
        return min(sum(main.size(0) for main in mains if main is not None), self.budget)

    def _sample_if_sorted(self, first: Batch | None) -> None:
        """Where the start of a list lacks a class or a group, measure rows from all over it."""
        is_a_list = isinstance(self.loader, list | tuple)
        if not is_a_list or self._chosen_rows or first is None:
            return
        if first.labels is None and first.groups is None:
            return
        budget = self._runtime.peers.share(self.budget) if self.splits_itself else self.budget
        numbers, rows, labels, groups = zip(
            *((b.number, b.rows, b.labels, b.groups) for b in self._read(range(0))), strict=True
        )
        if _start_lacks_some(labels, budget) or _start_lacks_some(groups, budget):
            chosen = loaders.scattered_over(dict(zip(numbers, rows, strict=True)), budget)
            self._chosen_rows = list(chosen.values())
            starts = dict(zip(numbers, accumulate(rows, initial=0), strict=False))
            self._chosen_starts = [starts[number] for number in chosen]
            self._stream = loaders.SteadyStream([self.loader[number] for number in chosen])

    def _with_places(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        indices, start = self._indices, 0
        for batch in batches:
            start = self._chosen_starts[batch.number] if self._chosen_starts else start
            own = range(start, start + batch.rows) if indices is None else indices[batch.number]
            start += batch.rows
            is_known = len(own) == batch.rows and not self.splits_itself
            places = (self.origins[place] if self.origins else place for place in own)
            yield replace(batch, places=tuple(places)) if is_known else batch

    def _chosen_part(self, batch: Batch) -> Batch:
        part = batch.take(self._chosen_rows[batch.number]) if self._chosen_rows else batch
        # Packed texts cannot be cut.
        return batch if part.rows == batch.rows else part

    def _is_mine(self, number: int) -> bool:
        """Of a stream that every rank reads whole, each takes its turn."""
        peers = self._runtime.peers
        reads_only_its_own = self._chosen is not None or self.splits_itself
        return reads_only_its_own or number % peers.shards == peers.shard

    def _read(self, numbers: range) -> Generator[Batch, None, None]:
        with closing(self._load(numbers)) as loaded:
            for number, raw in loaded:
                yield replace(self.reader(raw), number=number)

    def _load(self, numbers: range) -> Generator[tuple[int, Any], None, None]:
        if (indices := self._indices) is None:
            loaded = self._stream.read()
        else:
            loaded = self._index_reader.read([(number, indices[number]) for number in numbers])
        with closing(loaded), _naming(self.name):
            for number, raw in unguarded(loaded):
                if is_empty(raw):
                    self.skipped += self._is_mine(number)
                    continue
                seed(_TRANSFER_SEED + number, self._runtime.device)
                yield number, self._runtime.transfer(raw)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """A loader that cannot be read apart from training is a mistake only if the user chose it."""
    try:
        yield
    except SharedIteratorError as error:
        kind = SetupError if name.startswith("held_out") else SharedIteratorError
        raise kind(
            f"The monitor cannot read {name}. {error} Set held_out= to a DataLoader, a Dataset or "
            "a list of batches."
        ) from error


def _start_lacks_some(batches: Iterable[torch.Tensor | None], rows: int) -> bool:
    """Whether some of these labels or groups are not among the first `rows`."""
    known = [each for each in batches if each is not None]
    every = torch.cat(known) if known else torch.empty(0)
    return len(every[:rows].unique()) < len(every.unique())


def _has_rows(raw: Any) -> bool:
    return not leaves(raw) or any(tensor.ndim and tensor.size(0) > 1 for tensor in leaves(raw))


class TrainingSource:
    """The latest training batches, kept on the host until a check runs them in eval mode."""

    suffix, evaluated_rows = "_train", 0.0

    def __init__(
        self, first: Any, budget: int, reader: Reader, runtime: Runtime, preview: Source | None
    ) -> None:
        """`preview` reads the training set apart from training, if that can be done."""
        # A copy, since the step may write to its batch.
        self._first = cloned(first)
        self._has_parked = False
        self._preview = preview
        self._budget = budget
        self._share = runtime.peers.share(budget)
        self.reader = reader
        self.skipped, self.varies = 0, False
        self._runtime = runtime
        self.most_rows: int | None = None
        self._batch_size = 1
        self._kept = ParkedBatches(self._share)
        self._fault: Exception | None = None

    def __str__(self) -> str:
        return (
            f"up to {self._budget} samples of recent training batches, logged under _train "
            "keys. Set held_out= for held-out values"
        )

    @property
    def samples(self) -> int:
        return min(self._kept.rows, self._share)

    def first(self) -> Batch:
        batch = self._runtime.peers.each(lambda: self.reader(self.first_as_loaded()))
        self._batch_size = max(batch.rows, 1)
        return batch

    def first_as_loaded(self) -> Any:
        return to_device(self._first, self._runtime.device)

    def for_the_baseline(self) -> Source | None:
        if self._preview:
            self._preview.first()
        return self._preview

    def offer(self, raw: Any, batches_to_check: float, *, may_come_early: bool) -> None:
        """Keep a training batch if the next check is near. A fault waits for that check.

        If that `may_come_early`, as in an epoch of unknown length, the first batches are kept too.
        """
        if not self._has_parked:
            self._first, self._has_parked = self._kept.park_for_good(self._first), True
        # One more than the budget needs, since the last batch may be short.
        is_near = batches_to_check <= math.ceil(self._share / self._batch_size)
        if not (is_near or (may_come_early and not self._kept.is_full)) or is_empty(raw):
            return
        try:
            with preserved_rng(self._runtime.device):
                self._kept.add(self.reader(raw))
        except Exception as error:
            self._fault = without_frames(error)

    def batches(self) -> Generator[Batch, None, None]:
        self.skipped, surplus = 0, max(self._kept.rows - self._share, 0)
        if self._fault:
            raise self._fault
        for number, batch in enumerate(self._kept):
            keep = slice(0 if number else surplus, None)
            yield replace(batch.to(self._runtime.device), number=number, keep=keep)

    def end_check(self) -> None:
        self._kept.clear()
        self._fault = None

    def close(self) -> None:
        self.end_check()
