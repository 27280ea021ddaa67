"""What was recorded of one training step: which operation made which tensor, inside which call.

It holds shapes and the step's inputs, and no value that the model computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import named_parts
from uniformity_monitor._torch.taps import CALL


@dataclass(eq=False, repr=False)
class Value:
    """A tensor between two writes to it, or an input that is none, such as a list of texts."""

    number: int
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    op: Op | None = None
    """What made it. Without one, it was there before the step."""
    key: str = ""
    """Where it lies in its operation's result, or else in the step's batch."""
    held: Any = None
    """What it was, if it was there before the step."""
    weight_name: str | None = None
    """Its name among the model's parameters and buffers."""
    is_input: bool = False
    in_batch: bool = False
    of_samples: bool = False
    of_weights: bool = False
    is_encoded: bool = False
    """Whether it is samples that have been through a matrix of weights."""
    is_random: bool = False
    has_gradient: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_noise(self) -> bool:
        return self.is_random and (not self.of_samples or self.dtype == torch.bool)

    @property
    def parents(self) -> list[Value]:
        return self.op.inputs if self.op else []

    def mark_as_random(self) -> None:
        """Record that this value is, or depends on, a random draw. Mark its parents first."""
        self.is_random, self.is_input = True, False
        self.of_samples = any(parent.of_samples for parent in self.parents)

    def mark_as_having_a_gradient(self) -> None:
        self.has_gradient = True


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One call of a torch function, or a stretch of work that could not be seen."""

    time: int
    name: str
    scope: Call | None
    inputs: list[Value]
    """The operands whose contents matter, and not only their shape or type."""
    function: Callable[..., Any] | None = None
    arguments: Any = ((), {})
    """The positional and the named ones, with a Value for each tensor."""
    line: tuple[str, int] = ("", 0)
    outputs: list[Value] = field(default_factory=list)
    matrix: tuple[int, ...] | None = None
    """If it puts samples through a matrix of weights, its shape."""
    owner: int = 0
    """Which weights those are."""
    is_own: bool = True
    """Whether they are the model's, and not those of a loss beside it."""
    is_trained: bool = False

    def calls(self) -> list[Call]:
        """The calls that it ran inside, the outermost first."""
        return [*self.scope.enclosing(), self.scope] if self.scope else []


@dataclass(eq=False, repr=False)
class Call:
    """One call of a module, or of one of its methods."""

    path: str
    method: str
    parent: Call | None
    start: int
    arguments: Any = ((), {})
    inputs: dict[str, Value] = field(default_factory=dict)
    """By the name of the parameter, and the Python that reads each from it."""
    optional: frozenset[str] = frozenset()
    """The parameters that have a default."""
    outputs: dict[str, Value] = field(default_factory=dict)
    end: int = 0
    is_sealed: bool = False
    """Whether the operations inside it went unseen, as those of a compiled module do."""

    @property
    def site(self) -> tuple[str, str]:
        """Its module and method, however the forward pass was entered."""
        return self.path, "forward" if self.method == CALL else self.method

    @property
    def words(self) -> frozenset[str]:
        return roles.words(self.path)

    def finish(self, time: int) -> None:
        self.end = time

    def enclosing(self) -> list[Call]:
        return [*self.parent.enclosing(), self.parent] if self.parent else []

    def output_key(self, value: Value) -> str:
        """The Python that reads the value from its result, or nothing if it is not in there."""
        return next((key for key, each in self.outputs.items() if each is value), "")

    def holds(self, time: int) -> bool:
        return self.start <= time <= self.end

    def made(self, value: Value) -> bool:
        return value.op is not None and self.holds(value.op.time)


@dataclass(frozen=True, eq=False)
class Taken:
    """A number that Python's own code took from the samples, such as their greatest length."""

    time: int
    scope: Call | None
    source: Value
    number: Any


@dataclass(frozen=True, eq=False)
class Tape:
    modules: dict[str, nn.Module]
    batch: Any = None
    """A copy of the step's batch, if the front end knows it."""
    ops: list[Op] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    """In the order in which they ended."""
    losses: list[Value] = field(default_factory=list)
    """What backward passes began from."""
    reads: list[tuple[int, Value]] = field(default_factory=list)
    """When the contents of an input steered Python's own code."""
    numbers: list[Taken] = field(default_factory=list)
    first_draw: float = math.inf
    """When Python's own code first had a random number, which no operation shows."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """The running statistics of normalisation layers, before the step moved them."""

    def calls_of(self, path: str) -> list[Call]:
        """A module that has two paths was recorded under the first."""
        own = (call for call in self.calls if self.modules[call.path] is self.modules[path])
        return sorted(own, key=lambda call: call.start)

    def trains(self, call: Call) -> bool:
        """Whether a gradient flows back to something that it returned."""
        return not self.trained.isdisjoint(call.outputs.values())

    def calls_given(self, value: Value) -> list[Call]:
        """The calls that it was an argument of, the earliest first."""
        return self._calls_by_input.get(value, [])

    def descendants(self, values: Iterable[Value]) -> list[Value]:
        """Return the values and everything that was computed from them, the earliest first."""
        return lineage(values, lambda v: (o for op in self.readers.get(v, ()) for o in op.outputs))

    @cached_property
    def _calls_by_input(self) -> dict[Value, list[Call]]:
        found: dict[Value, list[Call]] = {}
        for call in sorted(self.calls, key=lambda each: each.start):
            for value in set(call.inputs.values()):
                found.setdefault(value, []).append(call)
        return found

    @cached_property
    def dtypes(self) -> set[torch.dtype | None]:
        return {value.dtype for op in self.ops for value in op.outputs}

    @cached_property
    def trained(self) -> set[Value]:
        return set(trained_by(self.losses))

    @cached_property
    def returned_by(self) -> dict[Value, list[Call]]:
        """For each value, the calls that made and returned it, the innermost first."""
        found: dict[Value, list[Call]] = {}
        for call in self.calls:
            for value in filter(call.made, call.outputs.values()):
                found.setdefault(value, []).append(call)
        return found

    @cached_property
    def readers(self) -> dict[Value, list[Op]]:
        found: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in op.inputs:
                found.setdefault(value, []).append(op)
        return found


def lineage(
    values: Iterable[Value], parents: Callable[[Value], Iterable[Value]] = lambda v: v.parents
) -> list[Value]:
    """The values and all that they were made from, the earliest first."""
    seen = set(values)
    waiting = list(seen)
    while waiting:
        for parent in parents(waiting.pop()):
            if parent not in seen:
                seen.add(parent)
                waiting.append(parent)
    return sorted(seen, key=lambda value: value.number)


def maps_in(values: Iterable[Value]) -> Iterator[Op]:
    """The operations that made these values with a matrix of weights."""
    yield from dict.fromkeys(v.op for v in values if v.op and v.op.matrix is not None)


def depth_of(value: Value) -> int:
    """How many matrices of weights went into it."""
    return sum(1 for _ in maps_in(lineage([value])))


def inputs_of(value: Value) -> list[Value]:
    """The step's inputs that it was made from."""
    return [each for each in lineage([value]) if each.is_input]


def trained_by(losses: Iterable[Value]) -> list[Value]:
    """All that the losses' gradients flow back to."""
    return lineage(losses, lambda value: (p for p in value.parents if p.has_gradient))


def values_in(arguments: Any) -> list[Value]:
    return list(named_parts(arguments, is_value).values())


def is_value(part: Any) -> bool:
    return isinstance(part, Value)
