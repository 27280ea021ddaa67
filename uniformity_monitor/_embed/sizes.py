"""Adapt sizes that a step wrote as plain numbers, as in `view(B, -1)`, to another batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

Shapes = tuple[tuple[int, ...], tuple[int, ...]]
"""A tensor's traced shape and its current shape."""

_FACTORIES = frozenset(
    {"arange", "zeros", "ones", "empty", "full", "eye", "rand", "randn", "randperm"}
)
_RESHAPERS = frozenset({"view", "reshape", "unflatten"})
_SHAPERS = _RESHAPERS | {"expand", "broadcast_to", "repeat"}


def changed_sizes(shapes: Sequence[Shapes]) -> dict[int, int]:
    """Map each traced size that has changed to its current value."""
    pairs = (pair for then, now in shapes for pair in zip(then, now, strict=False))
    return {then: now for then, now in reversed(list(pairs)) if then != now}


def takes_sizes(name: str) -> bool:
    """Return whether the positional arguments of the function `name` are sizes."""
    return name in _FACTORIES or name in _SHAPERS or name.startswith("new_")


def resized(
    name: str, args: Sequence[Any], operands: Sequence[Shapes], changed: Mapping[int, int]
) -> list[Any]:
    """Adapt the positional arguments of the function `name`, given all `changed` sizes so far."""
    changed = {**changed, **changed_sizes(operands)}
    if not changed:
        return list(args)
    if name == "getitem" and operands:
        return [args[0], _index(args[1], *operands[0])]
    if name in _FACTORIES:
        return _sizes(args, (), changed)
    if not takes_sizes(name):
        return list(args)
    # `unflatten` has an axis before its sizes.
    first = 2 if name == "unflatten" else 1
    if name in _RESHAPERS and operands and (sizes := _integer_sizes(args[first:])):
        then, now = operands[0]
        if name == "unflatten":
            then, now = (then[args[1]],), (now[args[1]],)
        if reshaped := _reshaped(sizes, then, now, changed):
            return [*args[:first], reshaped]
    # A weight, such as a class token that is expanded to the batch, is not among the operands.
    sizes = _sizes(args[first:], operands[0] if operands else (), changed)
    if name in ("view", "reshape") and operands:
        sizes = [_with_a_free_size(sizes, math.prod(operands[0][1]), changed)]
    return [*args[:first], *sizes]


def _integer_sizes(args: Sequence[Any]) -> list[Any]:
    """Return the sizes, however they were passed, or [] if one is not a plain integer."""
    sizes = list(args[0] if args and isinstance(args[0], list | tuple) else args)
    return sizes if all(type(size) is int for size in sizes) else []


def _reshaped(
    sizes: list[int], then: tuple[int, ...], now: tuple[int, ...], changed: Mapping[int, int]
) -> list[int]:
    """Return a reshape's new sizes, or [] if its axes cannot be matched with the operand's.

    Matching by position keeps a width as it is, even where it equals the batch size.
    """
    has_a_lone_row = any(old == 1 != new for old, new in zip(then, now, strict=False))
    if len(then) != len(now) or has_a_lone_row or 0 in then:
        return []
    free = math.prod(then) // abs(math.prod(sizes))
    recorded = [free if size == -1 else size for size in sizes]
    result = list(recorded)
    for old_axes, new_axes in _axis_groups(then, recorded):
        if then[old_axes] != now[old_axes]:
            own = _resized_group(recorded[new_axes], then[old_axes], now[old_axes], changed)
            if not own:
                return []
            result[new_axes] = own
    return result


def _axis_groups(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of axes that hold the same elements before and after a reshape."""
    ends, own_ends = (
        {product: end for end, product in enumerate(accumulate(shape, mul), 1)}
        for shape in (before, after)
    )
    start = own_start = 0
    for product in sorted(ends.keys() & own_ends.keys()):
        yield slice(start, ends[product]), slice(own_start, own_ends[product])
        start, own_start = ends[product], own_ends[product]


def _resized_group(
    sizes: list[int], then: tuple[int, ...], now: tuple[int, ...], changed: Mapping[int, int]
) -> list[int]:
    """Return the likeliest sizes that hold all the elements, or [] if none do."""

    def scaled(place: int) -> list[int]:
        size = sizes[place] * math.prod(now) // math.prod(then)
        return [*sizes[:place], size, *sizes[place + 1 :]]

    places = [place for place, size in enumerate(sizes) if size > 1]
    merges_rows = bool(places) and sizes[places[0]] % then[0] == 0 and then[0] != now[0]
    products = [p for p in places if any(sizes[p] % old == 0 for old in changed if old > 1)]
    options = [
        *(map(scaled, places[:1]) if merges_rows and then[1:] == now[1:] else ()),
        _sizes(sizes, (), changed),
        *map(scaled, products if len(places) > 1 else places),
    ]
    return next((each for each in options if math.prod(each) == math.prod(now)), [])


def _sizes(
    args: Sequence[Any], operand: Shapes | tuple[()], changed: Mapping[int, int]
) -> list[Any]:
    """Replace each changed size once, since a second occurrence is more likely a width."""
    if args and isinstance(args[0], list | tuple):
        return [tuple(_sizes(args[0], operand, changed)), *args[1:]]
    sizes, left = list(args), dict(changed)
    then, now = operand or ((), ())
    in_place = [i for i in range(len(sizes)) if len(then) == len(sizes) and sizes[i] == then[i]]
    for place in in_place:
        sizes[place] = now[place]
        if then[place] != now[place]:
            left.pop(then[place], None)
    for place, size in enumerate(args):
        if place not in in_place and type(size) is int and size != 1 and size in left:
            sizes[place] = left.pop(size)
    return sizes


def _with_a_free_size(sizes: list[Any], total: int, changed: Mapping[int, int]) -> Any:
    """Replace a product such as B·T by -1, if the sizes do not hold `total` elements."""
    flat = list(sizes[0]) if isinstance(sizes[0], tuple) else sizes
    if not all(type(size) is int for size in flat):
        return flat[0]
    if -1 in flat or math.prod(flat) == total:
        return flat
    products = [
        i for i, size in enumerate(flat) if any(size % old == 0 for old in changed if old > 1)
    ]
    return [-1 if [place] == products[:1] else size for place, size in enumerate(flat)]


def _index(index: Any, then: tuple[int, ...], now: tuple[int, ...]) -> Any:
    """Adapt `range(B)` and `[:B]` on the sample axis to the current batch size."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not then or then[0] == now[0]:
        return index
    if isinstance(first, range | list) and list(first) == list(range(then[0])):
        first = range(now[0])
    elif isinstance(first, slice) and first.step is None:
        ends = first.start, first.stop
        first = slice(*(end * now[0] // then[0] if type(end) is int else end for end in ends))
    return (first, *rest) if isinstance(index, tuple) and index else first
