"""Read several batches of rows as one matrix, a block at a time, without copying them whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor.functional._rows import lengths_of, pooled, where_float64_works

_CACHED_VALUES = 2**18
_ACCELERATOR_VALUES = 2**23


@dataclass(frozen=True)
class Stack:
    """Batches that form one matrix. Zero and non-finite rows stay, as dropping them would sync."""

    batches: tuple[Tensor, ...]
    lengths: Tensor
    """The rows' norms in float64, which are not finite where the row is not."""

    @staticmethod
    def of(*batches: Tensor) -> Stack:
        own = tuple(where_float64_works(batch.detach()) for batch in batches)
        blocks = (block for z in own for block in z.split(lines_in_a_block(z, z.shape[1])))
        return Stack(own, torch.cat(list(map(lengths_of, blocks))))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def dim(self) -> int:
        return self.batches[0].shape[1]

    @property
    def finite(self) -> Tensor:
        return self.lengths.isfinite()

    @property
    def usable(self) -> Tensor:
        return self.norms > 0

    @property
    def norms(self) -> Tensor:
        """The rows' norms, with 0 for a row that is not finite."""
        return self.lengths.nan_to_num(0, 0, 0)

    @property
    def longest(self) -> Tensor:
        """The largest norm, but above 0, so that it can be a divisor."""
        return self.norms.max().clamp_min(torch.finfo(torch.float64).tiny)

    @property
    def count(self) -> Tensor:
        """The number of usable rows, but at least 1, so that it can be a divisor."""
        return self.usable.sum().clamp_min(1).double()

    def parts(self, least: int = 1) -> Iterator[Stack]:
        """Yield blocks of rows that fit the cache, but have the `least` that a product needs."""
        return self.runs(max(lines_in_a_block(self.lengths, self.dim), least))

    def runs(self, height: int) -> Iterator[Stack]:
        pieces, start, stop = [], 0, 0
        for batch in self.batches:
            while len(batch):
                size = min(start + height - stop, len(batch))
                pieces.append(batch.narrow(0, 0, size))
                batch, stop = batch.narrow(0, size, len(batch) - size), stop + size
                if stop in (start + height, len(self)):
                    yield Stack(tuple(pieces), self.lengths.narrow(0, start, stop - start))
                    pieces, start = [], stop

    def columns(self, width: int) -> Iterator[Tensor]:
        for pieces in zip(*(batch.split(width, 1) for batch in self.batches), strict=True):
            yield pooled(pieces)

    def unit(self, columns: Tensor | None = None) -> Tensor:
        """Return a float64 copy of the unit rows, or of their `columns`. Unusable rows are 0."""
        values = pooled(self.batches) if columns is None else columns
        return values.to(torch.float64, copy=True).div_(self.lengths.unsqueeze(1)).nan_to_num_(0)

    def mean(self) -> Tensor:
        """Return the mean of the usable unit rows."""
        total = self.lengths.new_zeros(self.dim)
        for part in self.parts():
            total += part.unit().sum(0)
        return total / self.count

    def where(self, chosen: Tensor) -> Stack:
        masks = chosen.split([len(batch) for batch in self.batches])
        return Stack(tuple(map(Tensor.__getitem__, self.batches, masks)), self.lengths[chosen])


def lines_in_a_block(beside: Tensor, length: int) -> int:
    """Return how many rows or columns of this length to process at once on `beside`'s device."""
    values = _CACHED_VALUES if devices.is_host(beside.device) else _ACCELERATOR_VALUES
    return max(values // length, 1)
