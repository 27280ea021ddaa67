"""Sizes that a step wrote as plain numbers, such as `view(B, -1)`, for a batch of other sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Shapes = tuple[tuple[int, ...], tuple[int, ...]]
"""A tensor's shape when it was recorded, and now."""

_MAKERS = frozenset(
    {"arange", "zeros", "ones", "empty", "full", "eye", "rand", "randn", "randperm"}
)
_SHAPERS = frozenset({"view", "reshape", "expand", "broadcast_to", "repeat", "unflatten"})


def changes_in(shapes: Sequence[Shapes]) -> dict[int, int]:
    """Each recorded size that is another now."""
    pairs = (pair for then, now in shapes for pair in zip(then, now, strict=False))
    return {then: now for then, now in reversed(list(pairs)) if then != now}


def resized(
    name: str, args: Sequence[Any], operands: Sequence[Shapes], changed: Mapping[int, int]
) -> list[Any]:
    """The positional arguments of the function `name`. `changed` is of all tensors so far."""
    changed = {**changed, **changes_in(operands)}
    if not changed:
        return list(args)
    if name == "getitem" and operands:
        return [args[0], _index(args[1], *operands[0])]
    if name in _MAKERS:
        return _sizes(args, (), changed)
    if name not in _SHAPERS and not name.startswith("new_"):
        return list(args)
    # `unflatten` has an axis before its sizes.
    first = 2 if name == "unflatten" else 1
    # A weight, such as a class token that is expanded to the batch, is not among the operands.
    sizes = _sizes(args[first:], operands[0] if operands else (), changed)
    if name in ("view", "reshape") and operands:
        sizes = [_with_a_free_size(sizes, math.prod(operands[0][1]), changed)]
    return [*args[:first], *sizes]


def _sizes(
    args: Sequence[Any], operand: Shapes | tuple[()], changed: Mapping[int, int]
) -> list[Any]:
    """Each changed size is replaced once, since a second like it is more likely a width."""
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
    """A product such as B·T is whatever is left over."""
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
    """`range(B)` and `[:B]` on the axis of the samples."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not then or then[0] == now[0]:
        return index
    if isinstance(first, range | list) and list(first) == list(range(then[0])):
        first = range(now[0])
    elif isinstance(first, slice) and first.step is None:
        ends = first.start, first.stop
        first = slice(*(end * now[0] // then[0] if type(end) is int else end for end in ends))
    return (first, *rest) if isinstance(index, tuple) and index else first
