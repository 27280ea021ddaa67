"""Mergeable moments and a bounded sample of a stream of rows. Nothing here syncs with the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.metric_table import EXACT_ROWS
from uniformity_monitor._measure.samples import Matched, Sample, joined, row_keys
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor.functional._pairs import paired_distances
from uniformity_monitor.functional._repeats import row_hashes
from uniformity_monitor.functional._rows import Rows, pooled, prepare, where_float64_works
from uniformity_monitor.functional._spectra import gram
from uniformity_monitor.functional._stack import Stack, lines_in_a_block

_BLOCK = 2048

_Parts = TypeVar("_Parts", "Tally", "Moments")


@dataclass(frozen=True)
class Tally:
    """Counts of rows, and the range of each column."""

    usable: Tensor
    non_finite: Tensor
    norms: Tensor
    """The sum of the rows' lengths."""
    lowest: Tensor
    highest: Tensor

    @staticmethod
    def of(z: Tensor, rows: Rows | Stack) -> Tally:
        unusable = rows.usable.logical_not().unsqueeze(1)
        masked = z.masked_fill(unusable, torch.inf)
        lowest = masked.amin(0)
        highest = masked.masked_fill_(unusable, -torch.inf).amax(0)
        return Tally(
            rows.usable.sum(), rows.finite.logical_not().sum(), rows.norms.sum(), lowest, highest
        )

    @property
    def dead(self) -> Tensor:
        """How many columns are constant."""
        return (self.highest <= self.lowest).sum()

    def merge(self, other: Tally) -> Tally:
        return Tally(
            usable=self.usable + other.usable,
            non_finite=self.non_finite + other.non_finite,
            norms=self.norms + other.norms,
            lowest=torch.minimum(self.lowest, other.lowest),
            highest=torch.maximum(self.highest, other.highest),
        )


@dataclass(frozen=True)
class Moments:
    """Float64 moments that give every spectral metric exactly, however many rows they hold."""

    count: Tensor
    mean: Tensor
    scatter: Tensor
    """The sum of (u − μ)(u − μ)ᵀ."""
    raw_factor: Tensor
    """R with RᵀR = ZᵀZ. The square itself would lose the small singular values RankMe needs."""

    @staticmethod
    def of(rows: Rows) -> Moments:
        mean, centred = rows.centred()
        raw = rows.values * rows.norms.unsqueeze(1)
        return Moments(rows.usable.sum().double(), mean, gram(centred.T), _factor(raw))

    def merge(self, other: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque (1979)."""
        count = self.count + other.count
        share = other.count / count.clamp_min(1)
        shift = other.mean - self.mean
        return Moments(
            count=count,
            mean=self.mean + share * shift,
            scatter=torch.addr(self.scatter + other.scatter, shift * (self.count * share), shift),
            raw_factor=_factor(torch.cat([self.raw_factor, other.raw_factor])),
        )


class Statistics:
    """What a report needs from one layer's rows, in bounded memory.

    Rows are kept as they come while they fit `capacity`, or number no more than their width,
    because the N×N Gram matrix is then the smaller one. Beyond that they fold into moments,
    and a uniform sample of `capacity` rows stays for uniformity.
    """

    def __init__(self, stream: int = 0, capacity: int = EXACT_ROWS) -> None:
        """`stream` tells apart statistics that will be merged, such as those of several ranks."""
        self.capacity = capacity
        self.seen = 0
        self.dim: int | None = None
        self.alignment: Tensor | None = None
        """The sum of the squared distances between views, and the number of pairs."""
        self.pairs = self.labelled = self.grouped = self.groups_of_pairs = Matched()
        self.group_names: dict[int, str] = {}
        """Of the groups that are not numbers."""
        self.tokens: Tensor | None = None
        """The `token_sums` of all samples."""
        self.hashes: list[Tensor] = []
        """Of every row, so that repeats are counted exactly."""
        self.input_hashes: list[Tensor] = []
        """Of the usable rows' inputs, where a monitor knows them."""
        self.folded: tuple[Tally, Moments, Sample] | None = None
        self._stream = stream
        self.waiting: list[Sample] = []
        self._waiting_rows = 0

    @staticmethod
    def merged(parts: Iterable[Statistics], device: torch.device) -> Statistics:
        whole = Statistics()
        for part in parts:
            whole.merge(part.to(device))
        return whole

    @property
    def nbytes(self) -> int:
        """About how much it holds."""
        pairs = sum(t.nbytes for sample, rest in self.pairs.parts for t in (sample.rows, *rest))
        rows = min(self.seen, 2 * self.capacity)
        rows += min(self.grouped.seen, 2 * self.capacity)
        rows += min(self.labelled.seen, 2 * self.capacity) + 4 * (self.dim or 0) * bool(self.folded)
        return 4 * rows * (self.dim or 0) + 16 * self.seen + pairs

    def add(
        self,
        z: Tensor,
        labels: Tensor | None = None,
        inputs: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> None:
        """Take in a batch, which the caller must not change afterwards.

        `inputs` are equal for rows that come from the same input, and 0 where that is unknown.
        """
        self._require_width(z.shape[1])
        keys = row_keys(self._stream, self.seen, len(z))
        self.seen += len(z)
        z = where_float64_works(z.detach())
        if len(z):
            hashes = row_hashes(z)
            _keep(self.hashes, hashes)
            if inputs is not None:
                _keep(self.input_hashes, devices.moved(inputs, z.device) * (hashes != 0))
        if labels is not None:
            classes = [devices.moved(labels, z.device)]
            self.labelled = self.labelled.added(z, classes, self._stream, self.capacity)
        if groups is not None:
            owners = [devices.moved(groups, z.device)]
            self.grouped = self.grouped.added(z, owners, self._stream, self.capacity)
        self._hold(Sample(z, keys))

    def add_pairs(
        self, first: Tensor, second: Tensor, *search: Tensor, groups: Tensor | None = None
    ) -> None:
        """Take in two views of a batch, which the caller must not change afterwards.

        `search` is a `Search`'s inputs and then its rivals. A view may be N×T×d tokens.
        """
        first, second, *rest = (where_float64_works(t.detach()) for t in (first, second, *search))
        self.pairs = self.pairs.added(first, [second, *rest], self._stream, self.capacity)
        if groups is not None:
            owners = devices.moved(groups, first.device)
            self.groups_of_pairs = self.groups_of_pairs.added(
                owners, [], self._stream, self.capacity
            )
        first, second = as_rows(first), as_rows(second)
        height = lines_in_a_block(first, first.shape[1])
        for a, b in zip(first.split(height), second.split(height), strict=True):
            views = prepare(a, normalize=True), prepare(b, normalize=True)
            self._add_alignment(torch.stack(paired_distances(*views, alpha=2)))

    def add_tokens(self, sums: Tensor) -> None:
        """Take in the `token_sums` of a batch."""
        self.tokens = sums if self.tokens is None else self.tokens + sums

    def merge(self, other: Statistics) -> None:
        """Take in everything that `other` has seen."""
        if other.dim is not None:
            self._require_width(other.dim)
        self.seen += other.seen
        self.pairs = self.pairs.merged(other.pairs, self.capacity)
        self.labelled = self.labelled.merged(other.labelled, self.capacity)
        self.grouped = self.grouped.merged(other.grouped, self.capacity)
        self.groups_of_pairs = self.groups_of_pairs.merged(other.groups_of_pairs, self.capacity)
        self.group_names |= other.group_names
        if other.tokens is not None:
            self.add_tokens(other.tokens)
        self.hashes += other.hashes
        self.input_hashes += other.input_hashes
        if other.alignment is not None:
            self._add_alignment(other.alignment)
        if other.folded is not None:
            self._absorb(*other.folded)
        for batch in other.waiting:
            self._hold(batch)

    def to(self, device: torch.device) -> Statistics:
        """A copy whose tensors are on `device`."""

        def move(tensor: Tensor) -> Tensor:
            return devices.moved(tensor, devices.HOST if device.type == "mps" else device)

        moved = Statistics(self._stream, self.capacity)
        moved.seen, moved.dim, moved._waiting_rows = self.seen, self.dim, self._waiting_rows
        moved.alignment = None if self.alignment is None else move(self.alignment)
        moved.pairs, moved.labelled = self.pairs.moved(move), self.labelled.moved(move)
        moved.grouped, moved.group_names = self.grouped.moved(move), dict(self.group_names)
        moved.groups_of_pairs = self.groups_of_pairs.moved(move)
        moved.tokens = None if self.tokens is None else move(self.tokens)
        moved.hashes = list(map(move, self.hashes))
        moved.input_hashes = list(map(move, self.input_hashes))
        moved.waiting = [Sample(move(batch.rows), batch.keys) for batch in self.waiting]
        if self.folded is not None:
            tally, moments, sample = self.folded
            sample = Sample(move(sample.rows), sample.keys)
            moved.folded = _mapped(tally, move), _mapped(moments, move), sample
        return moved

    def contents(self) -> Stack | tuple[Tally, Moments, Sample]:
        """Every row if none has been folded, and otherwise the summary of all of them."""
        if self.folded is None:
            return Stack.of(*(batch.rows for batch in self.waiting))
        self._fold()
        return *self.folded[:2], self.folded[2].shuffled()

    def sample(self) -> Tensor:
        """Every row, or a uniform sample of them once they have been folded."""
        contents = self.contents()
        return pooled(contents.batches) if isinstance(contents, Stack) else contents[2].rows

    def labels_of_all(self) -> Tensor | None:
        """In the order of the rows, if every row is held and has one."""
        if not 1 < self.seen == self.labelled.seen <= self.capacity:
            return None
        return torch.cat(self.labelled.batches(self.capacity)[1])

    def _require_width(self, dim: int) -> None:
        if self.dim not in (None, dim):
            raise ValueError(
                f"All batches must have the same width, got {dim} columns after {self.dim}."
            )
        self.dim = dim

    def _add_alignment(self, sums: Tensor) -> None:
        self.alignment = sums if self.alignment is None else self.alignment + sums

    def _hold(self, batch: Sample) -> None:
        if len(batch.keys):
            self.waiting.append(batch)
            self._waiting_rows += len(batch.keys)
        if self._waiting_rows > max(self.capacity, batch.rows.shape[1]):
            self._fold()

    def _fold(self) -> None:
        if not self.waiting:
            return
        batch = joined(self.waiting)
        self.waiting, self._waiting_rows = [], 0
        blocks = batch.rows.split(max(_BLOCK, batch.rows.shape[1]))
        tally, moments = reduce(_merge_summaries, map(_summary, blocks))
        self._absorb(tally, moments, batch)

    def _absorb(self, tally: Tally, moments: Moments, sample: Sample) -> None:
        samples = [sample]
        if self.folded is not None:
            tally, moments = _merge_summaries(self.folded[:2], (tally, moments))
            samples.append(self.folded[2])
        keys = np.concatenate([part.keys for part in samples])
        last = np.sort(keys)[: self.capacity][-1]
        self.folded = tally, moments, joined([part.up_to(last) for part in samples])


def _keep(kept: list[Tensor], hashes: Tensor) -> None:
    # Few tensors, since each small one that lasts keeps a freed batch's memory from reuse.
    while kept and len(kept[-1]) < 2 * len(hashes):
        hashes = torch.cat([kept.pop(), hashes])
    kept.append(hashes)


def _summary(z: Tensor) -> tuple[Tally, Moments]:
    rows = prepare(z, normalize=True)
    return Tally.of(z, rows), Moments.of(rows)


def _merge_summaries(a: tuple[Tally, Moments], b: tuple[Tally, Moments]) -> tuple[Tally, Moments]:
    return a[0].merge(b[0]), a[1].merge(b[1])


def _mapped(parts: _Parts, function: Callable[[Tensor], Tensor]) -> _Parts:
    return replace(parts, **{f.name: function(getattr(parts, f.name)) for f in fields(parts)})


def _factor(x: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.qr(x, mode="r").R
    return factor
