"""Retrieval, nearest neighbours and repeats, a strip of rows at a time and with no host sync."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uniformity_monitor.functional._rows import Rows, where_float64_works

NEIGHBOURS = 5

_TIE = 2.0**-44
"""Cosines this close are equal but for the rounding of a float64 product."""
_STRIP_VALUES = {"cpu": 2**20}
_ACCELERATOR_STRIP_VALUES = 2**24
_GRID = 2.0**16
_HASHED_VALUES = 2**18
_ODD = -0x61C8864680B583EB


def reciprocal_ranks(first: Rows, second: Rows) -> tuple[Tensor, Tensor]:
    """The sum of 1/rank of each sample's own second view, and the samples with both views."""
    paired, total = first.usable & second.usable, first.values.new_zeros(())
    for start, cosines in _strips(first.values, second.values):
        own = cosines.diagonal(start).unsqueeze(1) - _TIE
        ranks = (cosines >= own).logical_and_(paired).sum(1).clamp_min(1)
        total = total + (paired.narrow(0, start, len(ranks)) / ranks.double()).sum()
    return total, paired.sum()


def knn_votes(rows: Rows, labels: Tensor) -> Tensor:
    """The rows whose neighbours vote for their label, all usable rows, the largest class's size,
    and the number of classes that repeat."""
    usable, right = rows.usable, rows.values.new_zeros(())
    for start, cosines in _strips(rows.values, rows.values):
        own = labels.narrow(0, start, len(cosines)).unsqueeze(1)
        # Of equally near rows, those of another class come first.
        cosines.add_(labels == own, alpha=-_TIE).masked_fill_(~usable, -torch.inf)
        cosines.diagonal(start).fill_(-torch.inf)
        nearest = cosines.topk(min(NEIGHBOURS, len(labels) - 1), dim=1)
        theirs, counts = labels.take(nearest.indices), nearest.values.isfinite()
        votes = ((theirs.unsqueeze(2) == theirs.unsqueeze(1)) & counts.unsqueeze(1)).sum(2)
        wins = (votes * (theirs == own)).amax(1) > (votes * (theirs != own)).amax(1)
        right = right + (wins & usable.narrow(0, start, len(wins))).sum()
    sizes = group_sizes(labels, usable)
    repeating = ((sizes > 1) / sizes.clamp_min(1)).sum().round()
    return torch.stack([right, usable.sum().double(), sizes.amax(), repeating])


def row_hashes(z: Tensor) -> Tensor:
    """Equal for rows that agree to 16 bits of their largest value, and 0 for an unusable row.

    A straight-through quantiser's copies of one code differ in their last bits.
    """
    z = where_float64_works(z.detach())
    weights = _mixed(torch.arange(1, z.shape[1] + 2, device=z.device)).bitwise_or(1)
    hashes = []
    for block in z.split(max(_HASHED_VALUES // z.shape[1], 1)):
        x = block.to(torch.promote_types(z.dtype, torch.float32))
        largest = x.abs().amax(1, keepdim=True)
        # The offset keeps round values, such as 1, away from a change of scale.
        exponent = (largest.log2() + 0.37).floor().nan_to_num(0, 0, 0)
        cells = (x / exponent.exp2()).mul_(_GRID).round_().nan_to_num_(0, 0, 0)
        sums = (torch.cat([cells, exponent], 1).long().mul_(weights)).sum(1)
        hashes.append(sums.bitwise_or(1) * ((largest > 0) & largest.isfinite()).squeeze(1))
    return torch.cat(hashes)


def repeats(hashes: Tensor) -> Tensor:
    """The number of different rows, and exp H of their shares."""
    usable = hashes != 0
    sizes, count = group_sizes(hashes, usable).clamp_min(1), usable.sum().clamp_min(1)
    distinct = (usable / sizes).sum().round()
    return torch.stack([distinct, (count.double().log() - sizes.log().sum() / count).exp()])


def group_sizes(values: Tensor, counted: Tensor) -> Tensor:
    """For each counted value, how many counted ones equal it; and 0 for the others."""
    ordered, order = values.sort()
    before = torch.nn.functional.pad(counted.take(order).cumsum(0), (1, 0))
    first, last = (torch.searchsorted(ordered, values, right=side) for side in (False, True))
    return ((before.take(last) - before.take(first)) * counted).double()


def _strips(queries: Tensor, others: Tensor) -> Iterator[tuple[int, Tensor]]:
    values = _STRIP_VALUES.get(queries.device.type, _ACCELERATOR_STRIP_VALUES)
    height = max(values // len(others), 32)
    for start in range(0, len(queries), height):
        yield start, queries.narrow(0, start, min(height, len(queries) - start)) @ others.T


def _mixed(x: Tensor) -> Tensor:
    for shift in (30, 27, 31):
        x = x * _ODD
        x = x.bitwise_xor(x.bitwise_right_shift(shift))
    return x
