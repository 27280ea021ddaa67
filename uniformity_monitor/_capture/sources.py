"""Where the batches of a check come from, and which rank takes which."""

import hashlib
import math
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import torch

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture import loaders
from uniformity_monitor._capture.batch import Batch, ToBatch
from uniformity_monitor._capture.containers import leaves, map_tensors
from uniformity_monitor._capture.isolation import preserved_rng, seed
from uniformity_monitor._capture.runtime import Runtime

_TRANSFER_SEED = 0x7A11_0000


class Source(Protocol):
    """The batches of a check. Its `str` tells the user which they are."""

    suffix: str
    """What the layers' names end in when they are measured on these batches."""

    @property
    def samples(self) -> int | None:
        """About how many samples this rank will give, if that is known."""

    def first(self) -> Batch | None:
        """A batch to try the model on, or None on an empty rank. All ranks call this together."""

    def batches(self) -> Generator[Batch, None, None]:
        """This rank's share."""


class LoaderSource:
    """The same samples of a loader at every check, each on one rank."""

    suffix = ""

    def __init__(
        self, loader: Iterable[Any], name: str, budget: int, to_batch: ToBatch, runtime: Runtime
    ) -> None:
        """`name` is what messages call the loader."""
        self.loader: Any = loader
        self.name = name
        self.budget = budget
        self.to_batch = to_batch
        self.on_every_rank = True
        self.splits_itself = False
        """Whether the loader gives each rank other samples, as a sharded stream does."""
        self._runtime = runtime
        self._indices = loaders.index_batches(loader, budget, runtime.own_sampler)
        self._total = None if self._indices is None else sum(map(len, self._indices))

    def __str__(self) -> str:
        count = f"up to {self.budget}" if self._total is None else self._total
        return f"{count} samples of {self.name.rstrip('=')}"

    @property
    def samples(self) -> int | None:
        return None if self._total is None else self._runtime.peers.share(self._total)

    def first(self) -> Batch | None:
        peers = self._runtime.peers
        first = None

        def peek() -> tuple[int, str]:
            nonlocal first
            with closing(self._read(range(min(len(self._indices or ()), 1)))) as batches:
                first = next(batches, None)
            if first is None:
                return 0, ""
            return first.rows, _fingerprint(first) if peers.size > 1 else ""

        peeks = peers.everyone(peek)
        if not any(rows for rows, _ in peeks) or self._total == 1:
            raise SetupError(
                f"{self.name} is empty, or has a single sample. Set held_out= to a DataLoader, "
                "Dataset or list of batches with at least two; check drop_last if it is a small "
                "one."
            )
        self.on_every_rank = all(rows for rows, _ in peeks)
        self.splits_itself = self._indices is None and len(set(peeks)) > 1
        return first

    def batches(self) -> Generator[Batch, None, None]:
        peers = self._runtime.peers
        mine = range(peers.rank, len(self._indices or ()), peers.size)
        all_mine = self._indices is not None or self.splits_itself
        left = peers.share(self.budget) if self.splits_itself else self.budget
        with closing(self._read(mine)) as batches:
            for batch in batches:
                if all_mine or batch.number % peers.size == peers.rank:
                    yield replace(batch, keep=slice(left))
                left -= batch.rows
                if left <= 0 and self._indices is None:
                    return

    def _read(self, numbers: range) -> Generator[Batch, None, None]:
        if self._indices is None:
            loaded = loaders.read_in_order(self.loader)
        else:
            loaded = loaders.read_by_index(self.loader, self._indices, numbers)
        for number, raw in loaded:
            if raw is None:
                continue
            if self._indices is None:
                # Transfer hooks may write to a batch that the user keeps in a list.
                raw = map_tensors(torch.Tensor.clone, raw)
            seed(_TRANSFER_SEED + number, self._runtime.device)
            yield replace(self.to_batch(self._runtime.transfer(raw)), number=number)


class TrainingSource:
    """The latest training batches, kept on the host until a check runs them in eval mode."""

    suffix = "_train"

    def __init__(self, first: Any, budget: int, to_batch: ToBatch, runtime: Runtime) -> None:
        self._first = first
        self._budget = budget
        self._share = runtime.peers.share(budget)
        self._to_batch = to_batch
        self._runtime = runtime
        self._batch_size = 1
        self._kept: deque[Batch] = deque()
        self._rows = 0
        self._fault: Exception | None = None

    def __str__(self) -> str:
        return (
            f"up to {self._budget} samples of the last training batches, logged under _train "
            "keys. Set held_out= for held-out values"
        )

    @property
    def samples(self) -> int:
        return min(self._rows, self._share)

    def first(self) -> Batch:
        raw, self._first = self._first, None
        batch = self._runtime.peers.each(lambda: self._to_batch(raw))
        self._batch_size = max(batch.rows, 1)
        return batch

    def offer(self, raw: Any, batches_to_check: float) -> None:
        """Keep a training batch if the next check is near. A fault waits for that check."""
        # One more than the budget needs, since the last batch may be short.
        if batches_to_check > math.ceil(self._share / self._batch_size):
            return
        try:
            with preserved_rng(self._runtime.device):
                self._kept.append(self._to_batch(raw).on_host())
        except Exception as error:
            self._fault = error
            return
        self._rows += self._kept[-1].rows
        while len(self._kept) > 1 and self._rows - self._kept[0].rows >= self._share:
            self._rows -= self._kept.popleft().rows

    def is_empty(self) -> bool:
        """Whether no rank has kept a batch since the last check."""
        return not any(self._runtime.peers.everyone(lambda: bool(self.samples)))

    def batches(self) -> Generator[Batch, None, None]:
        kept, fault, surplus = self._kept, self._fault, max(self._rows - self._share, 0)
        self._kept, self._fault, self._rows = deque(), None, 0
        if fault:
            raise fault
        for number, batch in enumerate(kept):
            keep = slice(0 if number else surplus, None)
            yield replace(batch.to(self._runtime.device), number=number, keep=keep)


def _fingerprint(batch: Batch) -> str:
    digest = hashlib.sha256()
    for leaf in leaves(batch.views[0], (torch.Tensor, str)):
        if isinstance(leaf, str):
            digest.update(leaf.encode())
        else:
            digest.update(leaf.cpu().float().contiguous().numpy().tobytes())
    return digest.hexdigest()
