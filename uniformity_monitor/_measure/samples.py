"""Uniform samples of a stream of rows, which do not depend on how it was batched."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor.functional._rows import pooled


@dataclass(frozen=True)
class Sample:
    """Rows with pseudo-random keys. Those with the lowest keys are a uniform sample."""

    rows: Tensor
    keys: NDArray[np.uint64]
    """On the host, so that choosing rows never waits for the device."""

    def up_to(self, key: np.uint64) -> Sample:
        return self._take(np.flatnonzero(self.keys <= key))

    def shuffled(self) -> Sample:
        """In the order of the keys, so that the first rows are a uniform sample too."""
        return self._take(self.keys.argsort())

    def _take(self, chosen: NDArray[np.intp]) -> Sample:
        index = torch.from_numpy(chosen).to(self.rows.device)
        return Sample(self.rows.index_select(0, index), self.keys[chosen])


@dataclass(frozen=True)
class Matched:
    """Rows, each with its second view or its label. Beyond a capacity, a uniform sample."""

    parts: tuple[tuple[Sample, Tensor], ...] = ()
    seen: int = 0

    def added(self, rows: Tensor, others: Tensor, stream: int, capacity: int) -> Matched:
        part = Sample(rows, row_keys(stream, self.seen, len(rows))), others
        return self.merged(Matched((part,) if len(rows) else (), len(rows)), capacity)

    def merged(self, other: Matched, capacity: int) -> Matched:
        both = Matched(self.parts + other.parts, self.seen + other.seen)
        held = sum(len(sample.keys) for sample, _ in both.parts) if both.seen > capacity else 0
        return both._cut(capacity) if held > 2 * capacity else both

    def moved(self, move: Callable[[Tensor], Tensor]) -> Matched:
        parts = tuple((Sample(move(s.rows), s.keys), move(others)) for s, others in self.parts)
        return Matched(parts, self.seen)

    def batches(self, capacity: int) -> tuple[list[Tensor], list[Tensor]]:
        parts = (self if self.seen <= capacity else self._cut(capacity)).parts
        return [sample.rows for sample, _ in parts], [others for _, others in parts]

    def _cut(self, capacity: int) -> Matched:
        rows = joined([sample for sample, _ in self.parts])
        others = Sample(pooled([others for _, others in self.parts]), rows.keys)
        last = np.sort(rows.keys)[:capacity][-1]
        return Matched(((rows.up_to(last), others.up_to(last).rows),), self.seen)


def joined(batches: list[Sample]) -> Sample:
    return Sample(pooled([b.rows for b in batches]), np.concatenate([b.keys for b in batches]))


def row_keys(stream: int, first: int, count: int) -> NDArray[np.uint64]:
    """SplitMix64 of the rows' positions: the same for any batch size, and no RNG is drawn on."""
    first += stream << 40
    x = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)), np.uint64)
