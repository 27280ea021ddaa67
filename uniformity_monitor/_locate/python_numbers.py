"""Follow the numbers that a step reads from its batch, such as `int(lengths.max())`.

A route must read each again. Python's arithmetic is not traced, so they are matched by value.
"""

from collections.abc import Collection
from typing import Any

from uniformity_monitor._embed.route_steps import Slot
from uniformity_monitor._locate.trace import Call, Node, PythonNumber, Trace, Value
from uniformity_monitor._torch.containers import named_parts

_LAST_AXIS = 2
"""Integers up to this one are usually axes."""


def numbers_read_before(
    step: Node | Call, trace: Trace, inlined: Collection[Call]
) -> list[PythonNumber]:
    """Return the numbers read before the step, outside calls that stay whole, the latest first."""
    start = step.start if isinstance(step, Call) else step.time
    own = (each for each in trace.numbers if each.scope is None or each.scope in inlined)
    return [each for each in own if each.time < start][::-1]


def match_numbers(step: Node | Call, taken: list[PythonNumber]) -> dict[Any, PythonNumber]:
    """Match the step's numeric arguments to numbers read, or to one more, as a count of ids is."""
    found = {}
    for number in numeric_arguments(step) if taken else ():
        alike = (each for each in taken if type(each.number) is type(number))
        offsets = (0, 1) if isinstance(number, int) else (0,)
        if source := next((each for each in alike if number - each.number in offsets), None):
            found[number] = source
    return found


def is_an_argument(part: Any) -> bool:
    """Return whether to stop descending here. A Value or a Slot holds numbers of its own."""
    return isinstance(part, int | float | slice | Value | Slot)


def numeric_arguments(step: Node | Call) -> list[Any]:
    parts = named_parts(step.arguments, is_an_argument)
    ends = ([p.start, p.stop] if isinstance(p, slice) else [p] for p in parts.values())
    return [
        number
        for each in ends
        for number in each
        if isinstance(number, float) or (isinstance(number, int) and abs(number) > _LAST_AXIS)
    ]
