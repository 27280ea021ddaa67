"""The rows that clumps, groups and classes are measured on, and what is known about each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional._labels import is_one_partition
from uniformity_monitor.functional._stack import Stack, lines_in_a_block

_FEWEST_COLUMNS = 64


@dataclass(frozen=True)
class RowInfo:
    """Each row's label, group and input, on the host."""

    order: NDArray[np.intp]
    """The usable rows in a fixed order that does not depend on batches or ranks."""
    counted: NDArray[np.bool_]
    """The usable rows, but only one for each input."""
    labels: NDArray[np.int64] | None
    """Also None if the labels only repeat the groups, since a tight group is not a success."""
    groups: NDArray[np.int64] | None
    inputs: NDArray[np.int64] | None
    """Hashes of the rows' inputs, or None unless all are known."""

    @staticmethod
    def of(host: Mapping[str, Tensor]) -> RowInfo:
        """Build it from the values of `rows_and_info`, once they are on the host."""
        order = host["order"].numpy().astype(np.intp)[: int(host["row_count"])]
        labels, groups, inputs = (unpacked(host, name) for name in ("labels", "groups", "sources"))
        inputs = inputs if inputs is not None and inputs[order].all() else None
        if labels is not None and groups is not None and is_one_partition(labels, groups):
            labels = None
        counted = np.zeros(len(host["order"]), bool)
        counted[one_for_each_input(order, inputs)] = True
        return RowInfo(order, counted, labels, groups, inputs)


def one_for_each_input(
    rows: NDArray[np.intp], inputs: NDArray[np.int64] | None
) -> NDArray[np.intp]:
    """Return the first of the `rows` for each input, in their original order."""
    return rows if inputs is None else rows[np.sort(np.unique(inputs[rows], return_index=True)[1])]


def rows_and_info(statistics: Statistics) -> tuple[Stack, dict[str, Tensor]]:
    """Return the rows, or a uniform sample if there are too many, and the values for RowInfo."""
    capacity, values, rows = statistics.capacity, {}, None
    for name, matched in (("labels", statistics.labelled), ("groups", statistics.grouped)):
        # Both draw the same sample, if they have seen the same rows.
        if matched.seen == statistics.seen:
            rows, codes = matched.batches(capacity)
            values[name] = packed(codes)
    if statistics.seen <= capacity and sum(map(len, statistics.input_hashes)) == statistics.seen:
        values["sources"] = packed(statistics.input_hashes)
    if rows is None:
        held = statistics.contents()
        stack = held if isinstance(held, Stack) else Stack.of(held.sample.rows)
    else:
        stack = Stack.of(*rows)
    return stack, values | {
        "order": _order(stack),
        "row_count": stack.usable.sum(),
        "lengths": stack.lengths,
    }


def column_blocks(stack: Stack) -> Iterator[Tensor]:
    return stack.columns(max(lines_in_a_block(stack.lengths, len(stack)), _FEWEST_COLUMNS))


def packed(codes: list[Tensor]) -> Tensor:
    """View integers as float64, so that they move to the host in one tensor with the floats."""
    return torch.cat(codes).view(torch.float64)


def unpacked(host: Mapping[str, Tensor], name: str) -> NDArray[np.int64] | None:
    return host[name].numpy().view(np.int64) if name in host else None


def _order(stack: Stack) -> Tensor:
    """Sort the rows by their cosine with the mean, so that nearby rows stay together."""
    heights = torch.zeros_like(stack.lengths)
    for unit in map(stack.unit, column_blocks(stack)):
        heights.addmv_(unit, unit.sum(0))
    return heights.masked_fill_(stack.usable.logical_not(), torch.inf).argsort(stable=True)
