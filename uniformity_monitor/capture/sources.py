"""Where the inputs of a check come from, and which rank takes which."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

from uniformity_monitor.capture import loaders
from uniformity_monitor.capture.isolation import seed
from uniformity_monitor.capture.runtime import Runtime
from uniformity_monitor.capture.views import count_rows, map_tensors
from uniformity_monitor.errors import SetupError

Split = Callable[[Any], list[Any]]

_TRANSFER_SEED = 0x7A11_0000


@dataclass(frozen=True)
class Inputs:
    """One batch's views, on the device."""

    number: int
    views: list[Any]
    keep: slice
    """The rows that count, since the budget may end inside a batch."""


class Source(Protocol):
    @property
    def samples(self) -> int | None:
        """About how many samples this rank will give, if that is known."""

    def inputs(self) -> Generator[Inputs, None, None]:
        """This rank's share."""


class LoaderSource:
    """The same samples of a loader at every check, each on one rank."""

    def __init__(self, batches: Iterable[Any], budget: int, split: Split, runtime: Runtime) -> None:
        self._batches: Any = batches
        self._budget = budget
        self._split = split
        self._runtime = runtime
        self._indices = loaders.index_batches(batches, budget)
        self._total = None if self._indices is None else sum(map(len, self._indices))
        self.on_every_rank = True
        self.splits_itself = False
        """Whether the loader gives each rank other samples, as a sharded stream does."""

    def __str__(self) -> str:
        return f"up to {self._budget} samples" if self._total is None else f"{self._total} samples"

    @property
    def samples(self) -> int | None:
        return None if self._total is None else self._runtime.peers.share(self._total)

    def first_views(self, what: str) -> list[Any] | None:
        """The first batch's views, or None on an empty rank. All ranks must call this together."""
        first: list[list[Any]] = []

        def peek() -> tuple[int, str]:
            with closing(self._read(range(min(len(self._indices or ()), 1)))) as batches:
                first.extend(views for _, views in [next(batches, (0, []))] if views)
            if not first:
                return 0, ""
            return count_rows(first[0][0]), _fingerprint(first[0]) if self._shared else ""

        peeks = self._runtime.peers.everyone(peek)
        if not any(rows for rows, _ in peeks) or self._total == 1:
            raise SetupError(
                f"{what} is empty, or has a single sample. Set held_out= to a DataLoader, Dataset "
                "or list of batches with at least two; check drop_last if it is a small one."
            )
        self.on_every_rank = all(rows for rows, _ in peeks)
        self.splits_itself = self._indices is None and len(set(peeks)) > 1
        return first[0] if first else None

    def inputs(self) -> Generator[Inputs, None, None]:
        peers = self._runtime.peers
        mine = range(peers.rank, len(self._indices or ()), peers.size)
        all_mine = self._indices is not None or self.splits_itself
        left = peers.share(self._budget) if self.splits_itself else self._budget
        with closing(self._read(mine)) as batches:
            for number, views in batches:
                if all_mine or number % peers.size == peers.rank:
                    yield Inputs(number, views, slice(left))
                left -= count_rows(views[0])
                if left <= 0 and self._indices is None:
                    return

    @property
    def _shared(self) -> bool:
        return self._runtime.peers.size > 1

    def _read(self, numbers: range) -> Generator[tuple[int, list[Any]], None, None]:
        if self._indices is None:
            batches = loaders.read_in_order(self._batches)
        else:
            batches = loaders.read_by_index(self._batches, self._indices, numbers)
        for number, batch in batches:
            if batch is None:
                continue
            if self._indices is None:
                # Transfer hooks may write to a batch that the user keeps in a list.
                batch = map_tensors(torch.Tensor.clone, batch)
            seed(_TRANSFER_SEED + number, self._runtime.device)
            yield number, self._split(self._runtime.transfer(batch))


class RecentBatches:
    """The latest training batches, kept on the host until a check runs them in eval mode."""

    def __init__(self, budget: int, runtime: Runtime) -> None:
        self.budget = runtime.peers.share(budget)
        self._device = runtime.device
        self._kept: deque[tuple[int, list[Any]]] = deque()
        self._rows = 0

    @property
    def samples(self) -> int:
        return min(self._rows, self.budget)

    def remember(self, views: list[Any]) -> None:
        rows = count_rows(views[0])
        self._kept.append((rows, map_tensors(lambda t: t.detach().to("cpu", copy=True), views)))
        self._rows += rows
        while len(self._kept) > 1 and self._rows - self._kept[0][0] >= self.budget:
            self._rows -= self._kept.popleft()[0]

    def inputs(self) -> Generator[Inputs, None, None]:
        surplus = max(self._rows - self.budget, 0)
        for number, (_, views) in enumerate(self._kept):
            on_device = map_tensors(lambda t: t.to(self._device), views)
            yield Inputs(number, on_device, slice(0 if number else surplus, None))


def _fingerprint(views: list[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves(views[0]):
        if isinstance(leaf, torch.Tensor):
            digest.update(leaf.cpu().float().contiguous().numpy().tobytes())
        elif isinstance(leaf, str):
            digest.update(leaf.encode())
    return digest.hexdigest()
