"""Find a step's other passes through a layer, with a second view or with the first again."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from uniformity_monitor._data.views import are_equal, count_rows, packed_starts
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Call, Trace, Value, ancestors, is_value
from uniformity_monitor._torch.containers import map_parts

_REPEATS = frozenset({"repeat", "repeat_interleave", "tile", "stack"}) | operations.JOINS


def other_calls(target: Target, trace: Trace) -> list[Call]:
    """Return the calls of the target's method that are neither inside nor around its own call."""
    own = target.call
    calls = (call for call in trace.calls if call.site == own.site and call.outputs)
    return [call for call in calls if not (call.spans(own.start) or own.spans(call.start))]


def step_inputs_of(call: Call) -> list[Value]:
    return [value for value in ancestors(call.outputs.values()) if value.is_input]


def second_pass(target: Target, trace: Trace) -> list[Value]:
    """Return the step's inputs to the first other call whose inputs differ from the target's."""
    own = step_inputs_of(target.call)
    others = (step_inputs_of(call) for call in other_calls(target, trace))
    return next((inputs for inputs in others if inputs != own), [])


def rows_at_once(trace: Trace, views: Sequence[Any]) -> int:
    """Return the most samples that the step ran together. A loss that caches gradients runs few."""
    entering = [
        node
        for node in trace.nodes
        if node.weight_shape and not any(v.is_encoded for v in node.inputs)
    ]
    given = [v.shape[0] for node in entering for v in node.inputs if v.from_samples and v.ndim]
    rows = max(given, default=0)
    if not views:
        return rows
    samples = count_rows(views[0])
    if rows < 2 or packed_starts(views[0]) is not None:
        # Packed texts are one row however many they are, so count the passes instead.
        passes = Counter(node.weight_id for node in entering if node.outputs[0].has_gradient)
        rows = samples * len(views) // min(passes.values(), default=1)
    return min(rows, samples)


def runs_twice(target: Target, trace: Trace) -> bool:
    """Return whether training gives the layer each sample twice, without any augmentation."""
    own = _preparation(target.call)
    if trace.first_python_draw < math.inf or any(value.is_random for value in own):
        return False
    if any(map(_doubles_the_rows, own)):
        return True
    other = next(filter(trace.trains, other_calls(target, trace)), None)
    return other is not None and _are_alike(own, _preparation(other))


def _preparation(call: Call) -> list[Value]:
    """Return the values that are computed from the samples for the call, before any weights."""
    values = ancestors(call.outputs.values())
    return [value for value in values if value.from_samples and not value.is_encoded]


def _doubles_the_rows(value: Value) -> bool:
    node = value.node
    if node is None or node.name not in _REPEATS or len(set(node.inputs)) != 1:
        return False
    operand = node.inputs[0]
    keeps_a_sample = operand.ndim > 1 and value.shape[1 - operand.ndim :] == operand.shape[1:]
    return keeps_a_sample and value.size == 2 * operand.size


def _are_alike(first: list[Value], second: list[Value]) -> bool:
    if len(first) != len(second):
        return False
    return all(
        are_equal(a.contents, b.contents)
        if a.is_input and b.is_input
        else _operation_key(a) == _operation_key(b)
        for a, b in zip(first, second, strict=True)
    )


def _operation_key(value: Value) -> Any:
    node = value.node
    return node and (
        node.name,
        value.key,
        repr(map_parts(lambda _: None, node.arguments, is_value)),
    )
