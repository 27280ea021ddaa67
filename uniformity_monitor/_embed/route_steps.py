"""The steps of a traced route, whose arguments hold slots in place of tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from uniformity_monitor._embed.capture import Address
from uniformity_monitor._torch.containers import map_parts, named_parts, part_at
from uniformity_monitor._torch.hooks import CALL

USERS_FORWARD = "forward="
"""The `method` of a step that calls the user's `forward=`."""


@dataclass(frozen=True)
class Slot:
    """A placeholder for a tensor in a step's arguments."""

    number: int
    plus: float | None = None
    """If the slot stands for `tensor.item()`, the number that is added to that value."""


@dataclass(frozen=True, kw_only=True)
class SizeSlot(Slot):
    """A placeholder for `times * tensor.size(axis) ** power + plus`."""

    axis: int
    traced: float
    """The number that the traced step had. If it is an integer, the result is rounded down."""
    times: float = 1
    power: float = 1

    def of(self, size: int) -> float:
        number: float = self.times * size**self.power + (self.plus or 0)
        return math.floor(number + 1e-9) if isinstance(self.traced, int) else float(number)


@dataclass(frozen=True)
class TorchCall:
    name: str
    function: Callable[..., Any]
    arguments: Any
    results: Mapping[int, str]
    """For each slot that the step fills, the accessor that reads it from the result."""


@dataclass(frozen=True)
class ModuleCall:
    path: str
    method: str
    arguments: Any
    results: Mapping[int, Address]

    @cached_property
    def returns_its_results(self) -> bool:
        """Whether every result is a part of what the called method returns."""
        own = Address(self.path, "forward" if self.method == CALL else self.method)
        return all(replace(address, key="") == own for address in self.results.values())


Step = TorchCall | ModuleCall


@dataclass(frozen=True)
class Entry:
    """The position of an input in a view, and the dtype and shape that training gave it."""

    key: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None
    host_form: tuple[torch.dtype, int] | None = None
    """The input's dtype and `ndim` in the view, if training left it on the CPU, as RNN lengths."""

    def read(self, view: Any) -> Any:
        part = part_at(view, self.key)
        if self.dtype is not None:
            part = part.to(self.dtype)
        if self.shape is None or part.shape[1:] == self.shape:
            return part
        for turned in (part.movedim(-1, 1), part.movedim(1, -1)) if part.ndim > 2 else ():
            if turned.shape[1:] == self.shape:
                return turned
        return part.reshape(-1, *self.shape)


class StepError(RuntimeError):
    """A step of a route failed. The cause is the step's own error, if it raised one."""

    def __init__(self, step: Step, reason: str) -> None:
        super().__init__(reason)
        self.step = step


def slots_of(step: Step, *, numbers: bool = True) -> list[int]:
    parts = named_parts(step.arguments, _may_be_a_slot).values()
    ends = (end for p in parts for end in ((p.start, p.stop) if isinstance(p, slice) else (p,)))
    return [s.number for s in ends if isinstance(s, Slot) and (numbers or s.plus is None)]


def fill_slots(arguments: Any, filled: Mapping[int, Any]) -> Any:
    def fill(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(fill(part.start), fill(part.stop), part.step)
        if not isinstance(part, Slot):
            return part
        tensor = filled.get(part.number)
        if isinstance(part, SizeSlot) and tensor is not None:
            return part.of(tensor.size(part.axis))
        return tensor if part.plus is None or tensor is None else tensor.item() + part.plus

    return map_parts(fill, arguments, _may_be_a_slot)


def _may_be_a_slot(part: Any) -> bool:
    return isinstance(part, Slot | slice)
