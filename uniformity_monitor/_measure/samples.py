"""Uniform samples of a stream of rows, which do not depend on how it was batched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor.functional._rows import pooled

MOST_TEXTS_BY_TOKEN = 512
"""The most texts that are scored by tokens, which takes thousands of times a cosine's work."""


@dataclass(frozen=True)
class KeyedRows:
    """Rows with pseudo-random keys. Those with the lowest keys are a uniform sample."""

    rows: Tensor
    keys: NDArray[np.uint64]
    """They stay on the host, so that choosing rows never waits for the device."""

    def up_to(self, key: np.uint64) -> KeyedRows:
        return self._take(np.flatnonzero(self.keys <= key))

    def shuffled(self) -> KeyedRows:
        """Return the rows in the order of their keys, so that any prefix is a uniform sample."""
        return self._take(self.keys.argsort())

    def _take(self, chosen: NDArray[np.intp]) -> KeyedRows:
        index = devices.moved(torch.from_numpy(chosen), self.rows.device)
        return KeyedRows(self.rows.index_select(0, index), self.keys[chosen])


@dataclass(frozen=True)
class Reservoir:
    """Rows with columns that go with them, such as labels. Past a capacity, a sample is kept."""

    parts: tuple[tuple[KeyedRows, tuple[Tensor, ...]], ...] = ()
    seen: int = 0

    def added(
        self, rows: Tensor, others: Sequence[Tensor], stream: int, capacity: int
    ) -> Reservoir:
        part = KeyedRows(rows, row_keys(stream, self.seen, len(rows))), tuple(others)
        return self.merged(Reservoir((part,) if len(rows) else (), len(rows)), capacity)

    def merged(self, other: Reservoir, capacity: int) -> Reservoir:
        both = Reservoir(self.parts + other.parts, self.seen + other.seen)
        capacity = both.limit(capacity)
        held = sum(len(sample.keys) for sample, _ in both.parts) if both.seen > capacity else 0
        return both._cut(capacity) if held > 2 * capacity else both

    def batches(self, capacity: int) -> list[list[Tensor]]:
        """Return the batches of the rows, and then the batches of each further column."""
        capacity = self.limit(capacity)
        return (self if self.seen <= capacity else self._cut(capacity))._columns()

    def _columns(self) -> list[list[Tensor]]:
        each_part = ((sample.rows, *others) for sample, others in self.parts)
        return list(map(list, zip(*each_part, strict=True)))

    def limit(self, capacity: int) -> int:
        holds_tokens = self.parts and self.parts[0][0].rows.ndim == 3
        return min(capacity, MOST_TEXTS_BY_TOKEN) if holds_tokens else capacity

    def _cut(self, capacity: int) -> Reservoir:
        keys = np.concatenate([sample.keys for sample, _ in self.parts])
        last = np.sort(keys)[:capacity][-1]
        rows, *others = (KeyedRows(padded(each), keys).up_to(last) for each in self._columns())
        return Reservoir(((rows, tuple(each.rows for each in others)),), self.seen)


def padded(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate batches, padding the second axis with zeros where they have fewer tokens."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return pooled(batches)
    longest = max(batch.shape[1] for batch in batches)
    return pooled([_padded_to(longest, list(run)) for _, run in groupby(batches, len)])


def _padded_to(longest: int, batches: list[Tensor]) -> Tensor:
    """Pad and concatenate batches of equally many rows, in a fixed number of operations."""
    lengths = np.array([[batch.shape[1]] for batch in batches])
    first, places = batches[0], np.arange(longest)
    side_by_side = torch.cat([first.new_zeros(len(first), 1, *first.shape[2:]), *batches], 1)
    index = np.where(places < lengths, 1 + lengths.cumsum(0) - lengths + places, 0)
    taken = side_by_side.index_select(
        1, devices.moved(torch.from_numpy(index.ravel()), first.device)
    )
    return torch.unflatten(taken, 1, index.shape).transpose(0, 1).flatten(0, 1)


def joined(batches: list[KeyedRows]) -> KeyedRows:
    return KeyedRows(pooled([b.rows for b in batches]), np.concatenate([b.keys for b in batches]))


def row_keys(stream: int, first: int, count: int) -> NDArray[np.uint64]:
    """Return SplitMix64 of the rows' positions, which needs no RNG and ignores the batch size."""
    first += stream << 40
    x = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)), np.uint64)
