"""Mergeable moments and a bounded sample of a stream of rows. Nothing here syncs with the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.metric_table import EXACT_ROWS
from uniformity_monitor._measure.samples import KeyedRows, Reservoir, joined, row_keys
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor.functional._pairs import paired_distances
from uniformity_monitor.functional._repeats import row_hashes
from uniformity_monitor.functional._rows import Rows, pooled, prepare, where_float64_works
from uniformity_monitor.functional._spectra import gram
from uniformity_monitor.functional._stack import Stack, lines_in_a_block

_BLOCK = 2048


@dataclass(frozen=True)
class RowCounts:
    """Counts of rows, and the range of each column."""

    usable: Tensor
    non_finite: Tensor
    norms: Tensor
    """The sum of the rows' lengths."""
    lowest: Tensor
    highest: Tensor

    @staticmethod
    def of(z: Tensor, rows: Rows | Stack) -> RowCounts:
        unusable = rows.usable.logical_not().unsqueeze(1)
        masked = z.masked_fill(unusable, torch.inf)
        lowest = masked.amin(0)
        highest = masked.masked_fill_(unusable, -torch.inf).amax(0)
        return RowCounts(
            rows.usable.sum(), rows.finite.logical_not().sum(), rows.norms.sum(), lowest, highest
        )

    @property
    def dead(self) -> Tensor:
        """The number of constant columns."""
        return (self.highest <= self.lowest).sum()

    def merge(self, other: RowCounts) -> RowCounts:
        return RowCounts(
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
        """Return the moments of both, by the update of Chan, Golub and LeVeque (1979)."""
        count = self.count + other.count
        share = other.count / count.clamp_min(1)
        shift = other.mean - self.mean
        return Moments(
            count=count,
            mean=self.mean + share * shift,
            scatter=torch.addr(self.scatter + other.scatter, shift * (self.count * share), shift),
            raw_factor=_factor(torch.cat([self.raw_factor, other.raw_factor])),
        )


@dataclass(frozen=True)
class Summary:
    """What remains of rows that were too many to keep."""

    tally: RowCounts
    moments: Moments
    sample: KeyedRows


@dataclass(eq=False)
class RowStore:
    """A stream of rows, in bounded memory.

    Rows are kept as they come while they fit the capacity, or number no more than their width,
    because the N×N Gram matrix is then the smaller one. Beyond that they are folded into moments,
    and a uniform sample of `capacity` rows is kept for uniformity.
    """

    waiting: list[KeyedRows] = field(default_factory=list)
    waiting_rows: int = 0
    folded: Summary | None = None

    def add(self, batch: KeyedRows, capacity: int) -> None:
        if len(batch.keys):
            self.waiting.append(batch)
            self.waiting_rows += len(batch.keys)
        if self.waiting_rows > max(capacity, batch.rows.shape[1]):
            self._fold(capacity)

    def merge(self, other: RowStore, capacity: int) -> RowStore:
        """Add the rows of `other` in place, and return this store."""
        if other.folded is not None:
            self._absorb(other.folded, capacity)
        for batch in other.waiting:
            self.add(batch, capacity)
        return self

    @property
    def dtype(self) -> torch.dtype:
        """The least precise dtype of the rows that are held."""
        held = [*self.waiting, *([self.folded.sample] if self.folded else [])]
        return max({batch.rows.dtype for batch in held}, key=lambda dtype: torch.finfo(dtype).eps)

    def contents(self, capacity: int) -> Stack | Summary:
        if self.folded is None:
            return Stack.of(*(batch.rows for batch in self.waiting))
        self._fold(capacity)
        return replace(self.folded, sample=self.folded.sample.shuffled())

    def _fold(self, capacity: int) -> None:
        if not self.waiting:
            return
        batch = joined(self.waiting)
        self.waiting, self.waiting_rows = [], 0
        blocks = batch.rows.split(max(_BLOCK, batch.rows.shape[1]))
        tally, moments = reduce(_merge_totals, map(_totals, blocks))
        self._absorb(Summary(tally, moments, batch), capacity)

    def _absorb(self, new: Summary, capacity: int) -> None:
        tally, moments, samples = new.tally, new.moments, [new.sample]
        if self.folded is not None:
            tally, moments = self.folded.tally.merge(tally), self.folded.moments.merge(moments)
            samples.append(self.folded.sample)
        keys = np.concatenate([part.keys for part in samples])
        last = np.sort(keys)[:capacity][-1]
        self.folded = Summary(tally, moments, joined([part.up_to(last) for part in samples]))


def _reduced_by(reduction: Callable[[Any, Any, int], Any]) -> dict[str, Any]:
    """Return the metadata of a field that is merged by `reduction(ours, theirs, capacity)`."""
    return {"reduction": reduction}


def _sum(ours: Any, theirs: Any, capacity: int) -> Any:
    """Add numbers or tensors, or concatenate lists. None stands for no value yet."""
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    return ours + theirs


def _union(ours: dict[int, str], theirs: dict[int, str], capacity: int) -> dict[int, str]:
    return ours | theirs


def _same_width(ours: int | None, theirs: int | None, capacity: int) -> int | None:
    if None not in (ours, theirs) and ours != theirs:
        raise ValueError(
            f"All batches must have the same width, got {theirs} columns after {ours}."
        )
    return ours if theirs is None else theirs


@dataclass(eq=False, repr=False)
class Statistics:
    """What a report needs from one layer's rows, in bounded memory.

    Each piece of state is declared once, with its reduction. `merge` and `to` go by the fields.
    """

    stream: int = 0
    """Distinguishes statistics that will be merged, such as those of several ranks."""
    capacity: int = EXACT_ROWS

    # The width comes first, so that a merge that is refused changes nothing.
    dim: int | None = field(default=None, metadata=_reduced_by(_same_width))
    seen: int = field(default=0, metadata=_reduced_by(_sum))
    rows: RowStore = field(default_factory=RowStore, metadata=_reduced_by(RowStore.merge))
    pairs: Reservoir = field(default_factory=Reservoir, metadata=_reduced_by(Reservoir.merged))
    labelled: Reservoir = field(default_factory=Reservoir, metadata=_reduced_by(Reservoir.merged))
    grouped: Reservoir = field(default_factory=Reservoir, metadata=_reduced_by(Reservoir.merged))
    groups_of_pairs: Reservoir = field(
        default_factory=Reservoir, metadata=_reduced_by(Reservoir.merged)
    )
    group_names: dict[int, str] = field(default_factory=dict, metadata=_reduced_by(_union))
    """The names of the groups that are not numbers."""
    alignment: Tensor | None = field(default=None, metadata=_reduced_by(_sum))
    """The sum of the squared distances between views, and the number of pairs."""
    tokens: Tensor | None = field(default=None, metadata=_reduced_by(_sum))
    """The `token_sums` of all samples."""
    hashes: list[Tensor] = field(default_factory=list, metadata=_reduced_by(_sum))
    """A hash of every row, so that repeats are counted exactly."""
    input_hashes: list[Tensor] = field(default_factory=list, metadata=_reduced_by(_sum))
    """A hash of each usable row's input, where a monitor knows the inputs."""

    @staticmethod
    def merged(parts: Iterable[Statistics], device: torch.device) -> Statistics:
        whole = Statistics()
        for part in parts:
            whole.merge(part.to(device))
        return whole

    @property
    def nbytes(self) -> int:
        """The approximate size of the tensors held."""
        pairs = sum(t.nbytes for sample, rest in self.pairs.parts for t in (sample.rows, *rest))
        counts = self.seen, self.grouped.seen, self.labelled.seen
        rows, dim = sum(min(count, 2 * self.capacity) for count in counts), self.dim or 0
        if self.rows.folded:
            rows += 4 * dim
        return 4 * rows * dim + 16 * self.seen + pairs

    def add(
        self,
        z: Tensor,
        labels: Tensor | None = None,
        inputs: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> None:
        """Add a batch, which the caller must not change afterwards.

        `inputs` are equal for rows that come from the same input, and 0 where that is unknown.
        """
        self.dim = _same_width(self.dim, z.shape[1], self.capacity)
        keys = row_keys(self.stream, self.seen, len(z))
        self.seen += len(z)
        z = where_float64_works(z.detach())
        if len(z):
            hashes = row_hashes(z)
            _append_hashes(self.hashes, hashes)
            if inputs is not None:
                _append_hashes(self.input_hashes, devices.moved(inputs, z.device) * (hashes != 0))
        if labels is not None:
            classes = [devices.moved(labels, z.device)]
            self.labelled = self.labelled.added(z, classes, self.stream, self.capacity)
        if groups is not None:
            owners = [devices.moved(groups, z.device)]
            self.grouped = self.grouped.added(z, owners, self.stream, self.capacity)
        self.rows.add(KeyedRows(z, keys), self.capacity)

    def add_pairs(
        self, first: Tensor, second: Tensor, *search: Tensor, groups: Tensor | None = None
    ) -> None:
        """Add two views of a batch, which the caller must not change afterwards.

        `search` is a `Search`'s inputs and then its hard negatives. A view may be N×T×d tokens.
        """
        first, second, *rest = (where_float64_works(t.detach()) for t in (first, second, *search))
        self.pairs = self.pairs.added(first, [second, *rest], self.stream, self.capacity)
        if groups is not None:
            owners = devices.moved(groups, first.device)
            self.groups_of_pairs = self.groups_of_pairs.added(
                owners, [], self.stream, self.capacity
            )
        first, second = as_rows(first), as_rows(second)
        height = lines_in_a_block(first, first.shape[1])
        for a, b in zip(first.split(height), second.split(height), strict=True):
            views = prepare(a, normalize=True), prepare(b, normalize=True)
            sums = torch.stack(paired_distances(*views, alpha=2))
            self.alignment = _sum(self.alignment, sums, self.capacity)

    def add_tokens(self, sums: Tensor) -> None:
        """Add the `token_sums` of a batch."""
        self.tokens = _sum(self.tokens, sums, self.capacity)

    def add_group_names(self, names: Mapping[int, str]) -> None:
        self.group_names.update(names)

    def merge(self, other: Statistics) -> None:
        """Add everything that `other` has seen."""
        for state in fields(self):
            if reduction := state.metadata.get("reduction"):
                ours, theirs = getattr(self, state.name), getattr(other, state.name)
                setattr(self, state.name, reduction(ours, theirs, self.capacity))

    def to(self, device: torch.device) -> Statistics:
        """Return a copy whose tensors are on `device`, or on the host in place of MPS."""
        moved: Statistics = _moved(self, devices.HOST if device.type == "mps" else device)
        return moved

    def contents(self) -> Stack | Summary:
        """Return every row if none has been folded, and otherwise the summary of all of them."""
        return self.rows.contents(self.capacity)

    def sample(self) -> Tensor:
        """Return every row, or a uniform sample of them once they have been folded."""
        contents = self.contents()
        return pooled(contents.batches) if isinstance(contents, Stack) else contents.sample.rows

    def labels_of_all(self) -> Tensor | None:
        """Return the labels in the rows' order, if every row is held and has one."""
        if not 1 < self.seen == self.labelled.seen <= self.capacity:
            return None
        return torch.cat(self.labelled.batches(self.capacity)[1])


def _moved(value: Any, device: torch.device) -> Any:
    """Return a copy of nested dataclasses and containers, with their tensors on `device`."""
    if isinstance(value, Tensor):
        return devices.moved(value, device)
    if isinstance(value, list | tuple):
        return type(value)(_moved(part, device) for part in value)
    if isinstance(value, dict):
        return {key: _moved(part, device) for key, part in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_moved(vars(value), device))
    return value


def _append_hashes(kept: list[Tensor], hashes: Tensor) -> None:
    # Keep few tensors, since each small one that lasts keeps a freed batch's memory from reuse.
    while kept and len(kept[-1]) < 2 * len(hashes):
        hashes = torch.cat([kept.pop(), hashes])
    kept.append(hashes)


def _totals(z: Tensor) -> tuple[RowCounts, Moments]:
    rows = prepare(z, normalize=True)
    return RowCounts.of(z, rows), Moments.of(rows)


def _merge_totals(
    a: tuple[RowCounts, Moments], b: tuple[RowCounts, Moments]
) -> tuple[RowCounts, Moments]:
    return a[0].merge(b[0]), a[1].merge(b[1])


def _factor(x: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.qr(x, mode="r").R
    return factor
