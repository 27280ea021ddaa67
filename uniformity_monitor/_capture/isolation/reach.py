"""The objects that a model, a dataset or a loader holds, as far as it is cheap to follow them."""

import copy
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

CONTAINERS = (dict, list, set, deque, tuple, frozenset)

_MOST_OBJECTS = 20_000
_LARGE = 1024
"""A container with more entries holds data. Only its first few are followed."""
_FEW = 4
_ATOMS = (str, bytes, int, float, complex, type(None), type, types.ModuleType)
_ARRAYS = (Tensor, np.ndarray)


def reachable(
    roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True
) -> Iterator[Any]:
    """Each object once, the nearest first. `enters` says whose own parts are followed."""
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        thing = queue.popleft()
        if id(thing) in seen or issubclass(type(thing), _ATOMS):
            continue
        seen[id(thing)] = thing
        yield thing
        if not issubclass(type(thing), _ARRAYS) and enters(thing):
            queue.extend(_parts(thing))


def is_large(thing: Any) -> bool:
    return issubclass(type(thing), CONTAINERS) and len(thing) > _LARGE


def attributes_of(thing: Any) -> dict[str, Any]:
    """Without a call of `__getattr__`, which in a wrapper may do anything."""
    with suppress(AttributeError):
        own = object.__getattribute__(thing, "__dict__")
        return own if type(own) is dict else {}
    return {}


def private_copy(thing: Any, shared: Callable[[Any], bool]) -> Any:
    """A copy with its own position, which shares the data itself and whatever `shared` names."""

    def is_shared(part: Any) -> bool:
        # A copy's finaliser would close or delete what the original still needs.
        finalises = part is not thing and hasattr(type(part), "__del__")
        return issubclass(type(part), (*_ARRAYS, nn.Module)) or finalises or shared(part)

    parts = list(reachable([thing], lambda part: not (is_shared(part) or is_large(part))))
    memo = {id(part): part for part in parts if is_shared(part)}
    memo |= {id(part): copy.copy(part) for part in parts if is_large(part)}
    if not hasattr(type(thing), "__del__"):
        return _copied(thing, memo)
    kind = type(type(thing).__name__, (type(thing),), {"__del__": lambda _: None})
    twin: Any = object.__new__(kind)
    vars(twin).update(_copied(attributes_of(thing), memo | {id(thing): twin}))
    return twin


def _copied(thing: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(thing, memo)
    except Exception:
        # It holds something open, such as a file. Its own attributes can still be kept apart.
        return copy.copy(thing)


def _parts(thing: Any) -> list[Any]:
    kind = type(thing)
    if issubclass(kind, CONTAINERS):
        values = dict.values(thing) if issubclass(kind, dict) else thing
        inside = [
            part
            for part, _ in zip(values, range(_FEW if is_large(thing) else _LARGE), strict=False)
        ]
        return [*inside, *attributes_of(thing).values()]
    if kind is types.MethodType or kind is types.BuiltinMethodType:
        return [thing.__self__]
    if kind is functools.partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if kind is types.FunctionType:
        cells = []
        for cell in thing.__closure__ or ():
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        return [
            *cells,
            *(thing.__defaults__ or ()),
            *(part for part in named if not callable(part)),
        ]
    return list(attributes_of(thing).values())
