"""A route that replays part of a traced training step."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._core.devices import HOST, is_on_host_only, moved
from uniformity_monitor._data.views import count_rows
from uniformity_monitor._embed import sizes
from uniformity_monitor._embed.capture import capturing, snapshot
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.route import FunctionRoute, Route, RouteContext
from uniformity_monitor._embed.route_steps import (
    USERS_FORWARD,
    Entry,
    ModuleCall,
    Step,
    StepError,
    TorchCall,
    fill_slots,
    slots_of,
)
from uniformity_monitor._embed.route_text import slot_texts
from uniformity_monitor._torch.containers import cloned, is_graph, map_tensors, part_at
from uniformity_monitor._torch.hooks import CALL


@dataclass(frozen=True, eq=False)
class TracedRoute(Route):
    """A sequence of module calls and the torch operations between them."""

    is_traced = True

    steps: tuple[Step, ...]
    targets: Mapping[str, int]
    """The slot of each layer's output."""
    inputs: Mapping[int, Entry] = field(default_factory=dict)
    weights: Mapping[int, str] = field(default_factory=dict)
    constants: Mapping[int, Any] = field(default_factory=dict)
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The shape that each slot had in training."""
    graphs: int = 0
    """The number of graphs in training's batch, which need not appear in any tensor's shape."""
    is_doubtful: bool = False
    """Whether an input might be another entry of the view."""

    def run(self, context: RouteContext, layers: Sequence[Layer], view: Any) -> dict[str, Any]:
        filled = dict(self._given(context.modules[""], view, context.device))
        changed = self._changed_sizes(filled, filled)
        if self.graphs and is_graph(view):
            changed |= sizes.changed_sizes([((self.graphs,), (count_rows(view),))])
        # Once an augmentation is left out, its output is the route's own input.
        found = {name: cloned(filled[n]) for name, n in self.targets.items() if n in filled}
        for index, step in enumerate(self.steps):
            args, kwargs = fill_slots(step.arguments, filled)
            if isinstance(step, TorchCall):
                if not filled.keys() >= set(slots_of(step)):
                    raise StepError(step, f"the view lacks an operand of `{step.name}`")
                operands = self._shapes(filled, slots_of(step, numbers=False))
                args = sizes.resized(step.name, args, operands, changed)
                made = _call_function(step, args, kwargs)
            else:
                made = _call_module(step, context, view, args, kwargs)
            filled |= made
            changed = self._changed_sizes(filled, made) | changed
            for name in (name for name, number in self.targets.items() if number in made):
                result = made[self.targets[name]]
                may_be_overwritten = isinstance(result, Tensor) and index + 1 < len(self.steps)
                found[name] = result.clone() if may_be_overwritten else result
            for number in [n for n in filled if self._last_use.get(n, -1) <= index]:
                del filled[number]
        return found

    def describe(self, name: str, users_route: FunctionRoute | None) -> str:
        given = {number: f"x{entry.key}" for number, entry in self.inputs.items()}
        users_text = users_route.text if users_route else ""
        return slot_texts(self.steps, {**given, **self.weights}, users_text)[self.targets[name]]

    def restricted_to(self, names: Collection[str]) -> "TracedRoute":
        targets = {name: number for name, number in self.targets.items() if name in names}
        needed, steps = set(targets.values()), list[Step]()
        for step in reversed(self.steps):
            results: Any = {n: place for n, place in step.results.items() if n in needed}
            if results:
                steps.append(replace(step, results=results))
                needed.update(slots_of(step))
        return replace(self, steps=tuple(reversed(steps)), targets=targets)

    @property
    def called_paths(self) -> tuple[str, ...]:
        return tuple(step.path for step in self.steps if isinstance(step, ModuleCall))

    @cached_property
    def _has_torch_calls(self) -> bool:
        return any(isinstance(step, TorchCall) for step in self.steps)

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
                # The argument may be optional. If it is required, its step raises.
                continue
            if entry.host_form:
                part = moved(part, HOST)
            elif isinstance(part, Tensor) and is_on_host_only(part, device):
                part = moved(part, device)
            yield number, part
        for number, name in self.weights.items():
            yield number, reduce(getattr, name.split("."), model)
        for number, constant in self.constants.items():
            # An operation may write to the constant.
            yield number, map_tensors(lambda t: t.clone() if type(t) is Tensor else t, constant)

    def _changed_sizes(self, filled: Mapping[int, Any], numbers: Any) -> dict[int, int]:
        """Return the traced sizes that differ now, which only torch operations need."""
        return sizes.changed_sizes(self._shapes(filled, numbers)) if self._has_torch_calls else {}

    def _shapes(self, filled: Mapping[int, Any], numbers: Any) -> list[sizes.Shapes]:
        tensors = ((n, filled.get(n)) for n in numbers if n in self.shapes)
        dense = ((n, t) for n, t in tensors if isinstance(t, Tensor) and not t.is_nested)
        return [(self.shapes[number], tuple(tensor.shape)) for number, tensor in dense]


def _call_function(step: TorchCall, args: list[Any], kwargs: Any) -> dict[int, Any]:
    try:
        result = step.function(*args, **kwargs)
        written = args[0] if step.name == "setitem" else result
        return {number: part_at(written, key) for number, key in step.results.items()}
    except Exception as error:
        raise StepError(step, f"{type(error).__name__}: {error}") from error


def _call_module(
    step: ModuleCall, context: RouteContext, view: Any, args: Any, kwargs: Any
) -> dict[int, Any]:
    """Run one step that calls a module or the user's function, and return the slots it fills."""
    users_route = context.users_route if step.method == USERS_FORWARD else None
    # What the called method itself returns needs no hook.
    returned, inner = (step.results, {}) if step.returns_its_results else ({}, step.results)
    may_stop = context.may_stop and users_route is None
    try:
        with capturing(inner, context.modules, may_stop=may_stop) as found:
            if users_route:
                output = users_route.function(view)
            else:
                # The method is looked up only now, when it has its hooks.
                module = context.modules[step.path]
                method = module if step.method == CALL else getattr(module, step.method)
                output = method(*args, **kwargs)
            for number, address in returned.items():
                with suppress(KeyError):
                    part = part_at(output, address.key)
                    found[number] = part if may_stop and len(returned) == 1 else snapshot(part)
    except Exception as error:
        raise StepError(step, f"{type(error).__name__}: {error}") from error
    for number, address in step.results.items():
        if number not in found:
            raise StepError(
                step, f"it does not run `{address.path or 'the model'}` as training did"
            )
    return found
