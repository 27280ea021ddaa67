"""Numbers that a step takes from its batch, such as `int(lengths.max())`, and where they go.

A route must take each afresh. Python's own arithmetic is not recorded, so they are told by value.
"""

from collections.abc import Collection
from typing import Any

from uniformity_monitor._embed.route_steps import Slot
from uniformity_monitor._locate.tape import Call, Op, Taken, Tape, Value
from uniformity_monitor._torch.containers import named_parts

_LAST_AXIS = 2
"""Smaller whole numbers are mostly axes."""


def taken_before(step: Op | Call, tape: Tape, opened: Collection[Call]) -> list[Taken]:
    """Those that no whole call takes for itself, the latest first."""
    start = step.start if isinstance(step, Call) else step.time
    own = (each for each in tape.numbers if each.scope is None or each.scope in opened)
    return [each for each in own if each.time < start][::-1]


def numbers_of(step: Op | Call, taken: list[Taken]) -> dict[Any, Taken]:
    """Each of its plain arguments that is one of these, or one more, as a count of ids is."""
    found = {}
    for number in plain_numbers(step) if taken else ():
        alike = (each for each in taken if type(each.number) is type(number))
        offsets = (0, 1) if isinstance(number, int) else (0,)
        if source := next((each for each in alike if number - each.number in offsets), None):
            found[number] = source
    return found


def is_an_argument(part: Any) -> bool:
    """A walk must end at a tensor's stand-in too, which holds numbers of its own."""
    return isinstance(part, int | float | slice | Value | Slot)


def plain_numbers(step: Op | Call) -> list[Any]:
    parts = named_parts(step.arguments, is_an_argument)
    ends = ([p.start, p.stop] if isinstance(p, slice) else [p] for p in parts.values())
    return [
        number
        for each in ends
        for number in each
        if isinstance(number, float) or (isinstance(number, int) and abs(number) > _LAST_AXIS)
    ]
