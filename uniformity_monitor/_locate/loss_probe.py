"""Find which rows a loss draws together, by repeating its operations on made-up embeddings.

Only the torch operations after the networks are repeated, so no code of the user's runs.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._embed.bounds import BoundsGuard
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import feature_axis
from uniformity_monitor._locate.trace import Node, Value, ancestors, is_value
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.containers import map_parts, map_tensors, part_at

Rows = Mapping[Value, np.ndarray]
"""For some embeddings, the sample that each row belongs to, or -1 for a row of another column."""

_T = TypeVar("_T")

_ROUNDING = 1e-4
_DRAWS = 5
_LEAST_SHARE = 0.05
_MAX_OPERATIONS, _MAX_ELEMENTS = 2000, 2**26
"""A larger loss, such as one over a language model's logits, costs too much to repeat."""
_CLEAR_LEAD = 2
"""How many times a row's own partner must be drawn more strongly than another row is."""


class Relation(Enum):
    ATTRACTED = "each row is drawn to the same row of the other column"
    REPELLED = "the rows are pushed apart"
    UNRELATED = "it makes no difference which rows are side by side"
    UNKNOWN = "the loss could not be repeated, or does something else"


@dataclass(frozen=True, eq=False)
class LossProbe:
    """Runs on one rank alone, inside `runner.isolated()`."""

    runner: Runner
    losses: Sequence[Value]
    embeddings: Collection[Value]

    @cached_property
    def values(self) -> list[Value]:
        """The values from the embeddings to the losses, and all else that the losses take."""
        embeddings = set(self.embeddings)
        return ancestors(self.losses, lambda v: () if v in embeddings else _operands(v))

    def relation(
        self, first: Rows, second: Rows, samples: np.ndarray, *, may_attract: bool = True
    ) -> tuple[Relation, float]:
        """Return how the loss treats these samples of two columns, and how strongly it attracts.

        Without `may_attract`, only a repulsion is looked into.
        """
        size = sum(value.size for value in self.embeddings)
        if len(self.values) > _MAX_OPERATIONS or size > _MAX_ELEMENTS:
            return Relation.UNKNOWN, 0.0
        pull = partial(self._attraction, first, second)
        try:
            own = pull(samples)
            if own < 0:
                is_steady = pull(samples, draw=1) < 0
                return Relation.REPELLED if is_steady else Relation.UNKNOWN, own
            if not (own and may_attract):
                return Relation.UNKNOWN if own else Relation.UNRELATED, own
            # Rows of one class may be drawn together too, so one shift that is not is enough.
            shifts = {shift % len(samples) for shift in (1, len(samples) // 2 + 1)} - {0}
            others = [pull(samples, shift=shift) for shift in shifts]
            if own > _CLEAR_LEAD * max(min(others, default=0), 0):
                # Chance would change its sign, and a wrong grouping has only its first rows right.
                is_steady = all(pull(samples, draw=draw) > 0 for draw in range(1, _DRAWS))
                is_whole = is_steady and pull(samples[len(samples) // 2 :]) > own * _LEAST_SHARE
                return Relation.ATTRACTED if is_whole else Relation.UNKNOWN, own
        except Exception:
            return Relation.UNKNOWN, 0.0
        is_even = all(math.isclose(own, other, rel_tol=1e-2) for other in others)
        return Relation.UNRELATED if is_even else Relation.UNKNOWN, own

    def _attraction(
        self, first: Rows, second: Rows, samples: np.ndarray, *, shift: int = 0, draw: int = 0
    ) -> float:
        """Return how much lower the loss is if the columns' rows are equal, or 0 within rounding.

        Each column takes each of two sets of rows, so any term that reads only one column cancels.
        """
        partners, a, b = np.roll(samples, shift), 2 * draw, 2 * draw + 1
        losses = [
            self._loss([(first, samples, ours), (second, partners, theirs)])
            for ours, theirs in ((a, b), (b, a), (a, a), (b, b))
        ]
        if not all(map(math.isfinite, losses)):
            raise FloatingPointError
        attraction = losses[0] + losses[1] - losses[2] - losses[3]
        return attraction if abs(attraction) > _ROUNDING * max(map(abs, losses)) else 0.0

    def _loss(self, columns: Sequence[tuple[Rows, np.ndarray, int]]) -> float:
        """Return the loss if each column's samples take, in order, the rows of a numbered draw."""
        made: dict[Value, Any] = {}
        for index, value in enumerate(self.embeddings):
            axis = feature_axis(value) or (1 if value.ndim > 3 else -1)
            width = value.shape[axis]
            rows = self._drawn(value.shape[0], width, 2 * _DRAWS + index)
            for own, samples, draw in (each for each in columns if value in each[0]):
                # The last place stands for the rows of other columns.
                place = np.full(max(own[value].max(), samples.max()) + 2, -1)
                place[samples] = np.arange(len(samples))
                chosen = torch.from_numpy(place[own[value]]).to(rows.device)
                given = self._drawn(len(samples), width, draw)[chosen]
                rows = torch.where(chosen[:, None] >= 0, given, rows)
            shape = [len(rows), *[1] * (value.ndim - 1)]
            shape[axis] = width
            made[value] = rows.view(shape).expand(value.shape).contiguous()
        self.runner.seed(0)
        results: dict[Node, Any] = {}
        with BoundsGuard(), torch.autocast(self.runner.device.type, enabled=False):
            for value in (each for each in self.values if each not in made):
                made[value] = _in_float32(self._computed(value, made, results))
        return sum(float(made[loss].sum()) for loss in self.losses)

    def _drawn(self, rows: int, width: int, number: int) -> Tensor:
        self.runner.seed(number)
        return torch.randn(rows, width, dtype=torch.float32, device=self.runner.device)

    def _computed(self, value: Value, made: Mapping[Value, Any], results: dict[Node, Any]) -> Any:
        node = value.node
        if node is None:
            is_whole = not (value.from_weights and self.runner.runtime.is_sharded)
            if is_whole and is_ordinary(value.contents):
                return value.contents.detach().clone()
            return torch.ones(value.shape, dtype=value.dtype, device=self.runner.device)
        if node.name == operations.SAME:
            return made[_behind_an_alias(value)]
        if node.function is None or exchanges_data(node.function):
            raise NotImplementedError

        def operand(each: Value) -> Any:
            if each in made:
                return made[each]
            # This operand only supplies a shape and a dtype, as in `x.new_zeros(size)`.
            like = torch.zeros((), dtype=each.dtype, device=self.runner.device)
            return _in_float32(like).expand(each.shape)

        if node not in results:
            args, kwargs = map_parts(operand, without_generators(node.arguments), is_value)
            result = node.function(*args, **kwargs)
            # Such a tensor was to be filled by the other ranks.
            result = result.zero_() if "empty" in node.name else result
            results[node] = args[0] if node.name == "setitem" else result
        return part_at(results[node], value.key)


def or_none(study: Callable[[], _T]) -> _T | None:
    """Return the result of work on this rank alone, whose failure only means no pairs."""
    with suppress(Exception):
        return study()
    return None


def exchanges_data(function: Callable[..., Any]) -> bool:
    """Return whether this is a collective, which one rank must not repeat alone."""
    name = f"{getattr(function, '__module__', '')} {function}"
    return "c10d" in name or "distributed" in name


def without_generators(arguments: Any) -> Any:
    """Leave out the user's own generators, whose state belongs to training."""

    def is_a_leaf(part: Any) -> bool:
        return isinstance(part, Value | torch.Generator)

    return map_parts(lambda part: part if is_value(part) else None, arguments, is_a_leaf)


def _operands(value: Value) -> list[Value]:
    is_an_alias = value.node is not None and value.node.name == operations.SAME
    return [_behind_an_alias(value)] if is_an_alias else value.parents


def _behind_an_alias(value: Value) -> Value:
    """Return the tensor itself, or else this rank's rows for those gathered from another."""
    own, *others = value.parents
    gathered = (each for each in others if each.is_encoded and each.shape == own.shape)
    return own if own.is_encoded else next(gathered, own)


def _in_float32(data: Any) -> Any:
    return map_tensors(lambda t: t.float() if t.is_floating_point() else t, data)
