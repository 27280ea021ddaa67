"""Follow each sample's row from a step's inputs to the embeddings that the loss is given."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import feature_path
from uniformity_monitor._locate.loss_uses import UseKind, uses_in
from uniformity_monitor._locate.trace import Node, Trace, Value, ancestors, is_value, values_in
from uniformity_monitor._torch.containers import is_texts, map_parts, part_at

SOURCE, MEMBER, INDEX, PASS, PLACE = range(5)
"""The fields of a row's origin.

They are the number of the input, the row's index on that input's second axis if the input is a
stack and else -1, its index on the first axis, the number of the first value that weights made of
it, and its index in that value.
"""

_MAX_STACKED = 64
_MOVES = operations.JOINS | operations.ROW_SELECTIONS | {"stack", "unbind", "select"}


@dataclass(frozen=True, eq=False)
class RowOrigins:
    trace: Trace

    @cached_property
    def values(self) -> dict[int, Value]:
        """The values that the losses are computed from, by number."""
        return {value.number: value for value in ancestors(self.trace.losses)}

    @cached_property
    def grids(self) -> dict[Value, np.ndarray]:
        """The origin at each position of a value's first two axes, or of the first axis alone.

        Inside a network, which reshapes its rows and restores them, a grid may not fit its value.
        """
        grids: dict[Value, np.ndarray] = {}
        for value in self.values.values():
            grid = _of_an_input(value) if value.is_input else self._after(value, grids)
            if grid is not None:
                grids[value] = grid
        return grids

    @cached_property
    def compared(self) -> set[Value]:
        """The results of the loss's comparisons of rows, and all that is computed from them."""
        nodes = (use.node for use in uses_in(self.trace) if use.kind is UseKind.SIMILARITY)
        return set(self.trace.descendants(value for node in nodes for value in node.outputs))

    @cached_property
    def embeddings(self) -> dict[Value, np.ndarray | None]:
        """The networks' last outputs before the losses, each with its rows' origins if known."""
        trace, compared = self.trace, self.compared

        def rows_of(value: Value) -> np.ndarray | None:
            grid = self.grids.get(value)
            fits = grid is not None and value.ndim > 1 and len(grid) == value.shape[0]
            return grid[:, 0] if grid is not None and fits else None

        def is_last(value: Value) -> bool:
            if value.node is None or not value.is_encoded:
                return False
            if value.node.weight_shape is not None and value.node.is_in_model:
                return True
            calls = trace.returned_by.get(value, ())
            is_output = value.is_float and any(c.made(feature_path(value)[0]) for c in calls)
            return is_output and value not in compared and rows_of(value) is not None

        reached = ancestors(trace.losses, lambda v: () if is_last(v) else v.parents)
        return {value: rows_of(value) for value in reached if is_last(value)}

    def of_a_pass(self, embedding: Value, number: int) -> list[Value]:
        """Return what the embedding is computed from, without the passes that are joined to one."""

        def is_own(value: Value) -> bool:
            grid = self.grids.get(value)
            return grid is None or not value.is_encoded or number in grid[..., PASS]

        def parents(value: Value) -> list[Value]:
            joins = value.node is not None and value.node.name in operations.JOINS | {"stack"}
            is_joined = joins and is_own(value) and value.shape[:1] != value.parents[0].shape[:1]
            return list(filter(is_own, value.parents)) if is_joined else value.parents

        return ancestors([embedding], parents)

    def _after(self, value: Value, grids: Mapping[Value, np.ndarray]) -> np.ndarray | None:
        node = value.node
        known = [each for each in value.parents if each in grids and not each.is_noise]
        if node is None or not known or not value.ndim:
            return None
        operand = max(known, key=lambda each: (each.is_encoded, each.is_float))
        grid = grids[operand]
        if value.is_encoded and not operand.is_encoded:
            # Of an embedding whose rows were shuffled, a mask says nothing.
            is_first = not any(each.is_encoded and each.from_samples for each in value.parents)
            return self._at_the_first_weights(value, operand, grid) if is_first else None
        if _shuffles(value, node):
            return None
        if node.name.startswith(operations.SCATTERS) and value.is_encoded:
            # Nodes are pooled into graphs, whose rows are numbered from the start.
            return grid[: value.shape[0]]
        if operand.ndim and len(grid) == operand.shape[0]:
            if node.name in _MOVES or (node.name in operations.TRANSPOSES and not value.is_encoded):
                with suppress(Exception):
                    return _moved(value, node, grids)
            elif node.name in operations.RESHAPES and not value.is_encoded:
                grid = _reshaped(grid, operand, value)
        return grid if value.shape[1:2] == grid.shape[1:2] else grid[:, :1]

    def _at_the_first_weights(self, value: Value, operand: Value, grid: np.ndarray) -> np.ndarray:
        rows = grid[:, :1].copy()
        for number in np.unique(rows[..., SOURCE]):
            shape = self.values[number].shape
            takes_one = len(shape) > 2 and math.prod(operand.shape[1:]) == math.prod(shape[2:])
            if not (takes_one and 1 < shape[1] <= _MAX_STACKED):
                rows[rows[..., SOURCE] == number, MEMBER] = -1
        rows[..., PASS], rows[:, 0, PLACE] = value.number, np.arange(len(rows))
        return rows


def _of_an_input(value: Value) -> np.ndarray | None:
    rows = len(value.contents) if is_texts(value.contents) else value.ndim and value.shape[0]
    members = value.shape[1] if value.ndim > 2 and 1 < value.shape[1] <= _MAX_STACKED else 1
    grid = np.zeros((rows, members, 5), np.int64)
    grid[..., SOURCE], grid[..., MEMBER] = value.number, np.arange(members)
    grid[..., INDEX] = np.arange(rows)[:, None]
    return grid if rows else None


def _shuffles(value: Value, node: Node) -> bool:
    """Return whether the node takes rows in a drawn order, which the trace does not hold."""
    if node.name not in operations.ROW_SELECTIONS or value.shape[1:] != node.inputs[0].shape[1:]:
        return False
    return any(each.is_random and not each.from_samples for each in node.inputs[1:])


def _moved(value: Value, node: Node, grids: Mapping[Value, np.ndarray]) -> np.ndarray:
    """Run the node on small tensors that hold positions, to see where it puts them."""
    operands = list(dict.fromkeys(values_in(node.arguments)))
    table, tensors = list[np.ndarray](), dict[Value, Tensor]()
    for each in operands:
        if len(grids[each]) != each.shape[0] or node.function is None:
            raise ValueError
        start, shape = sum(len(part) for part in table), grids[each].shape[:2]
        positions = torch.arange(start, start + math.prod(shape), device="cpu").view(shape)
        # A network's own axes are not followed, which keeps these tensors small.
        is_a_stack = not each.is_encoded and each.shape[1] <= _MAX_STACKED
        width = each.shape[1] if is_a_stack else shape[1]
        tensors[each] = positions.expand(-1, width)[(..., *[None] * (each.ndim - 2))]
        table.append(grids[each].reshape(-1, 5))
    args, kwargs = map_parts(tensors.__getitem__, node.arguments, is_value)
    assert node.function is not None
    result = part_at(node.function(*args, **kwargs), value.key)
    if len(result) != value.shape[0]:
        raise ValueError
    result = result.reshape(*(*result.shape, 1)[:2], -1)[:, :, 0]
    grid: np.ndarray = np.concatenate(table)[result.numpy()]
    return grid if value.shape[1:2] == grid.shape[1:2] else grid[:, :1]


def _reshaped(grid: np.ndarray, operand: Value, value: Value) -> np.ndarray:
    """Merge the first two axes or split the first, if the reshape does."""
    if operand.shape[0] == value.shape[0]:
        return grid
    if operand.ndim > 1 and value.shape[0] == math.prod(operand.shape[:2]):
        return np.broadcast_to(grid, (*operand.shape[:2], 5)).reshape(-1, 1, 5)
    is_split = value.ndim > 1 and operand.shape[0] == math.prod(value.shape[:2])
    return grid[:, 0].reshape(*value.shape[:2], 5) if is_split else grid
