"""The other passes that a step makes through a layer: a second view, or the first again."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from uniformity_monitor._data.views import are_equal, count_rows, packed_starts
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.tape import Call, Tape, Value, is_value, lineage
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._torch.containers import map_parts

_REPEATS = frozenset({"repeat", "repeat_interleave", "tile", "stack"}) | operations.JOINS


def other_calls(target: Target, tape: Tape) -> list[Call]:
    """Those of the target's method that are not inside its own call, or around it."""
    own = target.call
    calls = (call for call in tape.calls if call.site == own.site and call.outputs)
    return [call for call in calls if not (call.holds(own.start) or own.holds(call.start))]


def inputs_behind(call: Call) -> list[Value]:
    return [value for value in lineage(call.outputs.values()) if value.is_input]


def second_pass(target: Target, tape: Tape) -> list[Value]:
    """The step's inputs to the first other call that has other ones."""
    own = inputs_behind(target.call)
    others = (inputs_behind(call) for call in other_calls(target, tape))
    return next((inputs for inputs in others if inputs != own), [])


def rows_at_once(tape: Tape, views: Sequence[Any]) -> int:
    """The most samples that the step ran together. A loss that caches gradients runs few."""
    entering = [op for op in tape.ops if op.matrix and not any(v.is_encoded for v in op.inputs)]
    given = [v.shape[0] for op in entering for v in op.inputs if v.of_samples and v.ndim]
    rows = max(given, default=0)
    if not views:
        return rows
    samples = count_rows(views[0])
    if rows < 2 or packed_starts(views[0]) is not None:
        # Packed texts are one row however many they are, so count the passes instead.
        passes = Counter(op.owner for op in entering if op.outputs[0].has_gradient)
        rows = samples * len(views) // min(passes.values(), default=1)
    return min(rows, samples)


def runs_twice(target: Target, tape: Tape) -> bool:
    """Whether training gives the layer each sample twice, with nothing drawn for either."""
    own = _preparation(target.call)
    if tape.first_draw < math.inf or any(value.is_random for value in own):
        return False
    if any(map(_doubles_the_rows, own)):
        return True
    other = next(filter(tape.trains, other_calls(target, tape)), None)
    return other is not None and _are_alike(own, _preparation(other))


def _preparation(call: Call) -> list[Value]:
    """All that is made of the samples on the way to the call, before any weights."""
    values = lineage(call.outputs.values())
    return [value for value in values if value.of_samples and not value.is_encoded]


def _doubles_the_rows(value: Value) -> bool:
    op = value.op
    if op is None or op.name not in _REPEATS or len(set(op.inputs)) != 1:
        return False
    operand = op.inputs[0]
    keeps_a_sample = operand.ndim > 1 and value.shape[1 - operand.ndim :] == operand.shape[1:]
    return keeps_a_sample and value.size == 2 * operand.size


def _are_alike(first: list[Value], second: list[Value]) -> bool:
    if len(first) != len(second):
        return False
    return all(
        are_equal(a.held, b.held) if a.is_input and b.is_input else _recipe(a) == _recipe(b)
        for a, b in zip(first, second, strict=True)
    )


def _recipe(value: Value) -> Any:
    op = value.op
    return op and (op.name, value.key, repr(map_parts(lambda _: None, op.arguments, is_value)))
