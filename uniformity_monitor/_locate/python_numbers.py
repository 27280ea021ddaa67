"""Follow the Python numbers that a step takes from its batch, which a route must take again.

Some are read from tensors, as `int(lengths.max())` is, and others are entries of the batch.
Python's arithmetic is not traced, so they are matched by value.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from uniformity_monitor._embed.route_steps import Slot
from uniformity_monitor._locate.trace import Call, Node, PythonNumber, Trace, Value
from uniformity_monitor._torch.containers import (
    is_input,
    is_number,
    last_key,
    map_parts,
    named_numbers,
    named_parts,
)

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


def given_numbers_in(step: Node | Call, given: Iterable[Value]) -> dict[str, Value]:
    """Return the batch's numbers that the step passes on, by their accessors in its arguments.

    A name settles which of several equal numbers is meant. Without one, each number is matched
    once, and only if the batch is known.
    """
    start = step.start if isinstance(step, Call) else step.time
    earlier = [each for each in given if each.number < start][::-1]
    arguments = _numbers_by_accessor(step.arguments) if earlier else {}
    parameters = step.parameters if isinstance(step, Call) else ()
    names = {f"[0][{place}]": name for place, name in enumerate(parameters)}
    found: dict[str, Value] = {}
    for key, number in arguments.items():
        name = names.get(key, last_key(key))
        named = (each for each in earlier if last_key(each.key) == name and name.isidentifier())
        if source := next((each for each in named if _is_same(each.contents, number)), None):
            found[key] = source
    for key, number in arguments.items():
        left = (each for each in earlier[::-1] if each.in_batch and each not in found.values())
        source = next((each for each in left if _is_same(each.contents, number)), None)
        if source and key not in found and abs(number) > _LAST_AXIS:
            found[key] = source
    return found


def with_given_numbers(arguments: Any, sources: dict[str, Value]) -> Any:
    """Put a slot in the place of each number that `given_numbers_in` has found."""
    if not sources:
        return arguments
    keys = iter(_numbers_by_accessor(arguments))

    def replaced(number: Any) -> Any:
        source = sources.get(next(keys))
        return Slot(source.number) if source else number

    return _map_numbers(replaced, arguments)


def number_keys(values: Iterable[Value], held_out: Any, step: Any = None) -> dict[Value, str]:
    """Return where `held_out` has each of the batch's numbers. `step` is training's counterpart."""
    numbers, own = named_numbers(held_out), named_numbers(step)
    keys = {}
    for value in (each for each in values if is_number(each.contents)):
        equal = [key for key in numbers if key in own and _is_same(own[key], value.contents)]
        name = last_key(value.key)
        named = [key for key in equal or numbers if last_key(key) == name and name.isidentifier()]
        if options := named or equal:
            keys[value] = value.key if value.key in options else options[0]
    return keys


def counterpart(key: str, second_view: str, batch: Any) -> str:
    """Return the number that goes with the entry `second_view`, as `b_length` does with `b_ids`."""

    def likeness(other: str) -> tuple[int, int]:
        own = _name_parts(other)
        return len(own & _name_parts(second_view)), len(own & _name_parts(key))

    return max([key, *named_numbers(batch)], key=likeness)


def with_numbers_at(view: Any, keys: dict[Value, str]) -> Any:
    """Return the view with training's numbers in place of its own."""
    numbers = {key: value.contents for value, key in keys.items()}
    places = iter(named_parts(view, _is_a_number_or_input))

    def replaced(part: Any) -> Any:
        return numbers.get(next(places), part)

    return map_parts(replaced, view, _is_a_number_or_input) if numbers else view


def _name_parts(key: str) -> set[str]:
    return set(re.findall(r"[A-Za-z]+|\d+", key))


def _is_a_number_or_input(part: Any) -> bool:
    return is_number(part) or is_input(part)


def _is_same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and bool(first == second)


def _numbers_by_accessor(arguments: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, part in named_parts(arguments, is_an_argument).items():
        is_slice = isinstance(part, slice)
        ends = {f"{key}.start": part.start, f"{key}.stop": part.stop} if is_slice else {key: part}
        found |= {name: end for name, end in ends.items() if is_number(end)}
    return found


def _map_numbers(function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply the function to each number, in the order of `_numbers_by_accessor`."""

    def mapped(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(mapped(part.start), mapped(part.stop), part.step)
        return function(part) if is_number(part) else part

    return map_parts(mapped, arguments, is_an_argument)


def is_an_argument(part: Any) -> bool:
    """Return whether to stop descending here. A Value or a Slot holds numbers of its own."""
    return is_number(part) or isinstance(part, slice | Value | Slot)


def numeric_arguments(step: Node | Call) -> list[Any]:
    parts = named_parts(step.arguments, is_an_argument)
    ends = ([p.start, p.stop] if isinstance(p, slice) else [p] for p in parts.values())
    return [
        number
        for each in ends
        for number in each
        if isinstance(number, float) or (isinstance(number, int) and abs(number) > _LAST_AXIS)
    ]
