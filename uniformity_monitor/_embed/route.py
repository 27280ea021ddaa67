"""Routes from a view to its layers: one that was cut from a training step, or a plain function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._core.devices import HOST, is_away, moved
from uniformity_monitor._data.views import count_rows
from uniformity_monitor._embed import sizes
from uniformity_monitor._embed.grabs import Address, grabbed
from uniformity_monitor._torch.containers import (
    cloned,
    is_graph,
    map_parts,
    map_tensors,
    named_parts,
    part_at,
)
from uniformity_monitor._torch.taps import CALL

Form = tuple[torch.dtype, int]

USERS_FORWARD = "forward="
"""As the method of a step, the function that the user gave."""


@dataclass(frozen=True)
class PlainRoute:
    """A function of a view that runs layers on its way: the user's, or one that names suggest."""

    text: str
    """How it would be written, with the view as `x`."""
    run: Callable[[Any], Any]
    is_doubtful: bool = False
    """Whether it chose an input or a pooling, or passed over a module, as training may not."""

    def then(self, text: str, function: Callable[[Any, Any], Any]) -> PlainRoute:
        """`function` takes this route's result, and the view."""
        text = text.replace("…", self.text)
        return replace(self, text=text, run=lambda view: function(self.run(view), view))


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a step's arguments."""

    number: int
    plus: float | None = None
    """If it stands for the tensor's one value as a plain number, what is added to that."""


@dataclass(frozen=True)
class Arithmetic:
    name: str
    function: Callable[..., Any]
    arguments: Any
    results: Mapping[int, str]
    """Each slot that it fills, and the Python that reads it from the result."""


@dataclass(frozen=True)
class ModuleCall:
    path: str
    method: str
    arguments: Any
    results: Mapping[int, Address]


Step = Arithmetic | ModuleCall


@dataclass(frozen=True)
class Entry:
    """Where an input lies in a view, and the form that training gave it in."""

    key: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None
    host_form: Form | None = None
    """Its type and axes in the view, if training left it on the host, like an RNN's lengths."""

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


@dataclass(frozen=True, eq=False)
class CutRoute:
    """Modules to call, and the arithmetic between them."""

    steps: tuple[Step, ...]
    targets: Mapping[str, int]
    """Each layer's slot."""
    inputs: Mapping[int, Entry] = field(default_factory=dict)
    weights: Mapping[int, str] = field(default_factory=dict)
    constants: Mapping[int, Any] = field(default_factory=dict)
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """Those that the slots had in training."""
    graphs: int = 0
    """How many training's batch had, if it was of graphs. No tensor's shape need show that."""
    is_doubtful: bool = False
    """Whether an input might be another entry of the view."""

    def run(
        self,
        modules: Mapping[str, nn.Module],
        view: Any,
        forward: Callable[[Any], Any] | None,
        *,
        device: torch.device,
        may_stop: bool,
    ) -> dict[str, Any]:
        """Each layer's tensor. With `may_stop`, a module is left once it has given its part."""
        filled = dict(self._given(modules[""], view, device))
        changed = sizes.changes_in(self._shapes(filled, filled))
        if self.graphs and is_graph(view):
            changed |= sizes.changes_in([((self.graphs,), (count_rows(view),))])
        # Once an augmentation is left out, its output is the route's own input.
        found = {name: cloned(filled[n]) for name, n in self.targets.items() if n in filled}
        for index, step in enumerate(self.steps):
            args, kwargs = _filled_in(step.arguments, filled)
            if isinstance(step, Arithmetic):
                if not filled.keys() >= set(slots_of(step)):
                    raise StepError(step, f"the view lacks an operand of `{step.name}`")
                operands = self._shapes(filled, slots_of(step, numbers=False))
                args = sizes.resized(step.name, args, operands, changed)
                made = _computed(step, args, kwargs)
            else:
                own = (
                    forward if step.method == USERS_FORWARD else partial(_run_method, modules, step)
                )
                given = ((view,), {}) if step.method == USERS_FORWARD else (args, kwargs)
                made = _called(step, own, given, modules, may_stop and own is not forward)
            filled |= made
            changed = sizes.changes_in(self._shapes(filled, made)) | changed
            for name in (name for name, number in self.targets.items() if number in made):
                result = made[self.targets[name]]
                is_at_risk = isinstance(result, Tensor) and index + 1 < len(self.steps)
                found[name] = result.clone() if is_at_risk else result
            for number in [n for n in filled if self._last_use.get(n, -1) <= index]:
                del filled[number]
        return found

    @cached_property
    def _last_use(self) -> dict[int, int]:
        return {n: index for index, step in enumerate(self.steps) for n in slots_of(step)}

    def _given(
        self, model: nn.Module, view: Any, device: torch.device
    ) -> Iterator[tuple[int, Any]]:
        for number, entry in self.inputs.items():
            try:
                part = entry.read(view)
            except KeyError:
                # An optional argument. If it is not, its step says so.
                continue
            if entry.host_form:
                part = moved(part, HOST)
            elif isinstance(part, Tensor) and is_away(part, device):
                part = moved(part, device)
            yield number, part
        for number, name in self.weights.items():
            yield number, reduce(getattr, name.split("."), model)
        for number, constant in self.constants.items():
            # The arithmetic may write to it.
            yield number, map_tensors(lambda t: t.clone() if type(t) is Tensor else t, constant)

    def _shapes(self, filled: Mapping[int, Any], numbers: Any) -> list[sizes.Shapes]:
        tensors = ((n, filled.get(n)) for n in numbers if n in self.shapes)
        dense = ((n, t) for n, t in tensors if isinstance(t, Tensor) and not t.is_nested)
        return [(self.shapes[number], tuple(tensor.shape)) for number, tensor in dense]


Route = CutRoute | PlainRoute


def slots_of(step: Step, *, numbers: bool = True) -> list[int]:
    parts = named_parts(step.arguments, _may_be_a_slot).values()
    ends = (end for p in parts for end in ((p.start, p.stop) if isinstance(p, slice) else (p,)))
    return [s.number for s in ends if isinstance(s, Slot) and (numbers or s.plus is None)]


def _filled_in(arguments: Any, filled: Mapping[int, Any]) -> Any:
    def fill(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(fill(part.start), fill(part.stop), part.step)
        if not isinstance(part, Slot):
            return part
        tensor = filled.get(part.number)
        return tensor if part.plus is None or tensor is None else tensor.item() + part.plus

    return map_parts(fill, arguments, _may_be_a_slot)


def _may_be_a_slot(part: Any) -> bool:
    return isinstance(part, Slot | slice)


def _run_method(
    modules: Mapping[str, nn.Module], step: ModuleCall, /, *args: Any, **kwargs: Any
) -> Any:
    """It is looked up only now, when it has been tapped."""
    module = modules[step.path]
    return (module if step.method == CALL else getattr(module, step.method))(*args, **kwargs)


def _computed(step: Arithmetic, args: list[Any], kwargs: Any) -> dict[int, Any]:
    try:
        result = step.function(*args, **kwargs)
        written = args[0] if step.name == "setitem" else result
        return {number: part_at(written, key) for number, key in step.results.items()}
    except Exception as error:
        raise StepError(step, f"{type(error).__name__}: {error}") from error


def _called(
    step: ModuleCall, method: Any, given: Any, modules: Mapping[str, nn.Module], may_stop: bool
) -> dict[int, Any]:
    args, kwargs = given
    try:
        found, _ = grabbed(
            lambda: method(*args, **kwargs), step.results, modules, may_stop=may_stop
        )
    except Exception as error:
        raise StepError(step, f"{type(error).__name__}: {error}") from error
    for number, address in step.results.items():
        if number not in found:
            raise StepError(
                step, f"it does not run `{address.path or 'the model'}` as training did"
            )
    return found
