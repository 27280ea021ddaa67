"""Each group's spread, rank and quality, and each class's recall.

The estimates for a group do not shrink with the group's size.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.parts import FEWEST_IN_A_GROUP, Group, Recall
from uniformity_monitor._measure.parts.row_info import (
    RowInfo,
    column_blocks,
    one_for_each_input,
    unpacked,
)
from uniformity_monitor.functional._stack import Stack

ROWS_FOR_A_RANK = 64
_POINT = 1e-13
"""Rows with less spread differ by rounding, in no real direction."""

Indices = NDArray[np.intp]

_FEWEST_ROWS, _MOST_CLASSES = 32, 64


def measure_groups(
    stack: Stack, info: RowInfo, host: Mapping[str, Tensor], names: Mapping[int, str]
) -> tuple[Group, ...]:
    """Return each group's measures, sorted by name. This syncs with the device once."""
    if info.groups is None:
        return ()
    rows = info.order[np.argsort(info.groups[info.order], kind="stable")]
    codes, starts = np.unique(info.groups[rows], return_index=True)
    usable = zip(codes.tolist(), np.split(rows, starts)[1:], strict=True)
    places = {code: one_for_each_input(own, info.inputs) for code, own in usable}
    large = {code: own for code, own in places.items() if len(own) >= FEWEST_IN_A_GROUP}
    shapes = dict(zip(large, _spreads_and_ranks(stack, list(large.values())), strict=True))
    quality = _qualities(info, host)
    zeros = Counter(info.groups[host["lengths"].numpy() == 0].tolist())

    def group(code: int) -> Group:
        name, size = names.get(code, str(code)), len(places.get(code, ()))
        if zeros[code] >= max(size, FEWEST_IN_A_GROUP):
            # Zero rows have no direction, but they are one point.
            return Group(name, size + zeros[code], 0.0, 0.0)
        return (
            Group(name, size, *shapes[code], quality.get(code))
            if code in shapes
            else Group(name, size)
        )

    groups = map(group, np.unique(info.groups).tolist())
    return tuple(sorted(groups, key=lambda group: (len(group.name), group.name)))


def worst_of(groups: Sequence[Group]) -> dict[str, float]:
    """Return the lowest value of each measure. They need not come from one group."""
    values = {
        f"worst_group_{name}": [v for group in groups if (v := getattr(group, name)) is not None]
        for name in ("spread", "rank", "quality")
    }
    return {name: min(own) for name, own in values.items() if own}


def _spreads_and_ranks(stack: Stack, groups: list[Indices]) -> list[tuple[float, float]]:
    """Return each group's spread over all of its rows, and its rank over some of them."""
    if not groups:
        return []
    owners = np.full(len(stack), len(groups))
    for index, own in enumerate(groups):
        owners[own] = index
    chosen = [_evenly_spaced(own) for own in groups]
    bins, spots = _packed_into_bins(chosen)
    lengths, grams = _sums_and_grams(stack, owners, len(groups), bins)
    shapes = []
    for own, some, length, (bin_index, start) in zip(groups, chosen, lengths, spots, strict=True):
        size, span = len(own), slice(start, start + len(some))
        spread = max(1 - (float(length) - size) / (size * (size - 1)), 0.0)
        shapes.append((spread, min(_participation(grams[bin_index, span, span]), stack.dim)))
    return shapes


def _evenly_spaced(rows: Indices) -> Indices:
    count = min(len(rows), ROWS_FOR_A_RANK)
    return rows[np.arange(1, 2 * count, 2) * len(rows) // (2 * count)]


def _packed_into_bins(groups: list[Indices]) -> tuple[Indices, list[tuple[int, int]]]:
    """Pack whole groups into bins of one length. Return the bins and each group's position."""
    spots, bin_index, start = [], 0, 0
    for rows in groups:
        if start + len(rows) > ROWS_FOR_A_RANK:
            bin_index, start = bin_index + 1, 0
        spots.append((bin_index, start))
        start += len(rows)
    bins = np.zeros((bin_index + 1, ROWS_FOR_A_RANK), np.intp)
    for rows, (bin_index, start) in zip(groups, spots, strict=True):
        bins[bin_index, start : start + len(rows)] = rows
    return bins, spots


def _sums_and_grams(
    stack: Stack, owners: Indices, count: int, bins: Indices
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the squared length of each group's sum, and the Gram matrix of each bin."""
    both = torch.from_numpy(np.concatenate([owners, bins.ravel()]))
    owner, binned = devices.moved(both, stack.lengths.device).split([len(owners), bins.size])
    lengths = stack.lengths.new_zeros(count + 1)
    grams = stack.lengths.new_zeros(*bins.shape, ROWS_FOR_A_RANK)
    for unit in map(stack.unit, column_blocks(stack)):
        sums = unit.new_zeros(count + 1, unit.shape[1]).index_add_(0, owner, unit)
        lengths += sums.square_().sum(1)
        rows = unit.index_select(0, binned).view(*bins.shape, -1)
        grams.baddbmm_(rows, rows.mT)
    values = torch.cat([lengths, grams.flatten()]).cpu().numpy()
    return values[:count], values[count + 1 :].reshape(grams.shape)


def _participation(gram: NDArray[np.float64]) -> float:
    """Return (tr Σ)² / tr Σ², with the unbiased tr Σ² of Himeno and Yamada (2014)."""
    n, means = len(gram), gram.mean(0)
    centred = gram - means - means[:, None] + means.mean()
    trace = float(centred.trace()) / (n - 1)
    if trace < _POINT:
        return 0.0
    squares = float(np.square(centred).sum()) / (n - 1) ** 2
    fourth = float(np.square(centred.diagonal()).sum()) / (n - 1)
    unbiased = (n - 1) * (n - 2) * squares + trace**2 - n * fourth
    unbiased *= (n - 1) / (n * (n - 2) * (n - 3))
    return max(trace**2 / unbiased, 1.0) if unbiased > 0 else np.inf


def _qualities(info: RowInfo, host: Mapping[str, Tensor]) -> dict[int, float]:
    """Return each group's kNN accuracy if there are labels, and otherwise its view retrieval."""
    assert info.groups is not None
    if "knn" in host and host["knn"][3] > 1:
        if info.labels is None:
            return {}
        return _means(info.groups[info.order], host["right"].numpy()[info.order])
    groups = unpacked(host, "groups_of_pairs")
    if groups is None:
        return {}
    reciprocals, paired, _ = host["retrieval"].numpy()
    return _means(groups[paired > 0], reciprocals[paired > 0])


def _means(groups: NDArray[np.int64], values: NDArray[np.float64]) -> dict[int, float]:
    codes, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    means = np.bincount(places, values, len(codes)) / sizes
    return {
        int(code): float(mean)
        for code, mean, size in zip(codes, means, sizes, strict=True)
        if size >= FEWEST_IN_A_GROUP
    }


def recalls(host: Mapping[str, Tensor], info: RowInfo) -> tuple[Recall, ...]:
    if info.labels is None or "right" not in host:
        return ()
    usable = info.order
    labels, places, sizes = np.unique(info.labels[usable], return_inverse=True, return_counts=True)
    right = np.bincount(places, host["right"].numpy()[usable], len(labels))
    largest = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    return tuple(
        Recall(int(labels[i]), int(sizes[i]), float(right[i] / sizes[i]))
        for i in largest
        if sizes[i] >= _FEWEST_ROWS and len(labels) > 1
    )
