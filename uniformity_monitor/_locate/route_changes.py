"""Compare the routes of two traced steps, to tell a size of the batch from a scheduled number.

A step's `h.size(1)` reaches the trace as a plain number. A second step of another shape shows
which size it is, and the route then reads that size from each held-out batch.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from uniformity_monitor._embed import sizes
from uniformity_monitor._embed.route_steps import ModuleCall, SizeSlot, Slot, Step, TorchCall
from uniformity_monitor._embed.traced_route import TracedRoute
from uniformity_monitor._torch.containers import map_parts, named_parts

_INTEGER_FORMS: list[dict[str, Any]] = [
    *({"plus": offset} for offset in (0, -1, 1, -2, 2)),
    *({"times": factor} for whole in (2, 3, 4) for factor in (whole, 1 / whole)),
    {"times": -1},
    {"power": 0.5},
]
_FLOAT_FORMS: list[dict[str, Any]] = [{"power": power} for power in (1, -1, 0.5, -0.5)]

_Shapes = list[tuple[int, tuple[int, ...], tuple[int, ...]]]
"""Slots of the later route, each with its shape in the earlier step and in the later one."""


@dataclass(frozen=True)
class RouteChange:
    route: TracedRoute
    """The later route, which reads the sizes that the two steps have shown."""
    reads_new_sizes: bool = False
    has_other_steps: bool = False
    prepares_otherwise: bool = False
    """Whether the operations before the first call of a module differ."""
    has_other_values: bool = False
    """Whether a float, a flag, a text or a constant tensor differs, or may differ."""
    has_other_shapes: bool = False
    has_other_lengths: bool = False
    """Whether the steps' inputs differ in more than their number of samples."""

    @property
    def may_follow_the_batch(self) -> bool:
        """Whether the batches' shapes could explain a difference in what the routes give."""
        if self.has_other_steps:
            # A Python loop over a sequence is traced as one step for each position.
            return self.has_other_lengths
        return self.has_other_shapes and not self.has_other_values


def compare_routes(earlier: TracedRoute, later: TracedRoute) -> RouteChange:
    old_inputs = {entry.key: number for number, entry in earlier.inputs.items()}
    slots = {
        n: old_inputs[entry.key] for n, entry in later.inputs.items() if entry.key in old_inputs
    }
    known = _shapes(slots, earlier, later)
    change = RouteChange(
        later,
        prepares_otherwise=_preparation(earlier) != _preparation(later),
        has_other_shapes=any(old != new for _, old, new in known),
        has_other_lengths=any(old[1:] != new[1:] for _, old, new in known),
    )
    if list(map(_form, earlier.steps)) != list(map(_form, later.steps)):
        return replace(change, has_other_steps=True)
    steps, unexplained, reads_new_sizes = [], [], False
    for old, new in zip(earlier.steps, later.steps, strict=True):
        arguments = []
        for (place, before), (_, now) in zip(_arguments(old), _arguments(new), strict=True):
            size = None if _is_adapted(new, place) else _size_behind(before, now, known)
            arguments.append(size or now)
            reads_new_sizes |= size is not None and not isinstance(before, SizeSlot)
            if size is None and not isinstance(now, Slot) and before != now:
                unexplained.append(now)
        steps.append(replace(new, arguments=_with_arguments(new.arguments, iter(arguments))))
        known += _shapes(dict(zip(new.results, old.results, strict=False)), earlier, later)
    return replace(
        change,
        route=replace(later, steps=tuple(steps)),
        reads_new_sizes=reads_new_sizes,
        has_other_values=bool(later.constants) or any(type(e) is not int for e in unexplained),
    )


def _shapes(slots: Mapping[int, int], earlier: TracedRoute, later: TracedRoute) -> _Shapes:
    """`slots` maps slots of the later route to those of the earlier."""
    return [
        (new, earlier.shapes[old], later.shapes[new])
        for new, old in slots.items()
        if old in earlier.shapes and new in later.shapes
    ]


def _preparation(route: TracedRoute) -> str:
    steps = takewhile(lambda step: isinstance(step, TorchCall), route.steps)
    return repr(
        [(_form(s), [a for _, a in _arguments(s) if not isinstance(a, Slot)]) for s in steps]
    )


def _form(step: Step) -> object:
    name = (step.path, step.method) if isinstance(step, ModuleCall) else step.name
    return name, [place for place, _ in _arguments(step)]


def _is_plain(part: Any) -> bool:
    return isinstance(part, Slot | slice | int | float | str)


def _arguments(step: Step) -> Iterator[tuple[str, Any]]:
    """Yield each plain argument, and each end of a slice, with its accessor."""
    for place, part in named_parts(step.arguments, _is_plain).items():
        for each in (part.start, part.stop) if isinstance(part, slice) else (part,):
            yield place, each


def _with_arguments(arguments: Any, given: Iterator[Any]) -> Any:
    def take(part: Any) -> Any:
        return (
            slice(next(given), next(given), part.step) if isinstance(part, slice) else next(given)
        )

    return map_parts(take, arguments, _is_plain)


def _is_adapted(step: Step, place: str) -> bool:
    """Return whether `sizes.resized` already adapts this argument to each batch."""
    if not isinstance(step, TorchCall) or not place.startswith("[0]"):
        return False
    if step.name == "getitem":
        return place in ("[0][1]", "[0][1][0]")
    return sizes.takes_sizes(step.name)


def _size_behind(before: Any, now: Any, known: _Shapes) -> SizeSlot | None:
    """Return a size that gives the number of both steps, if the number differs between them."""
    if type(now) not in (int, float) or before == now:
        return None
    is_integer = type(now) is int
    forms = _INTEGER_FORMS if is_integer else _FLOAT_FORMS
    for form, (number, old, new) in product(forms, known):
        for axis in range(min(len(old), len(new))):
            size = SizeSlot(number, axis=axis, traced=now, **{"plus": 0, **form})
            if isinstance(before, SizeSlot):
                fits = replace(before, number=number, traced=now) == size
            else:
                fits = type(before) is type(now) and _gives(size, old[axis], before)
            if fits and _gives(size, new[axis], now):
                return size
    return None


def _gives(size: SizeSlot, length: int, number: float) -> bool:
    return length > 0 and math.isclose(size.of(length), number)
