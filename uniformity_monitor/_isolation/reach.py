"""The objects that a model, a dataset or a loader holds, as far as it is cheap to follow them."""

import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from uniformity_monitor._isolation.namespaces import (
    Namespace,
    attributes_of,
    class_attributes,
    closure_of,
    globals_of,
    is_a_service,
    is_users_function,
    own_classes,
    slots_of,
    users_methods,
)

CONTAINERS = (dict, list, set, deque, tuple, frozenset)
ATOMS = (str, bytes, int, float, complex, type(None), type, types.ModuleType)
BOUND_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)

MOST_OBJECTS = 20_000
_LARGE = 1024
"""A container with more entries holds data. Only its first few are followed."""
_FEW = 4
_ARRAYS = (Tensor, np.ndarray)


def reachable(
    roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True, *, code: bool = False
) -> Iterator[Any]:
    """Each object once, the nearest first. `enters` says whose own parts are followed.

    With `code`, the search also takes in the class attributes, globals and closures that the
    objects' methods can use, and yields a Namespace for each of those.
    """
    queue = deque(roots)
    seen: dict[int, Any] = {}
    kinds: set[type] = set()
    while queue and len(seen) < MOST_OBJECTS:
        thing = queue.popleft()
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, ATOMS):
            continue
        seen[id(thing)] = thing
        yield thing
        if kind is Namespace:
            queue.extend(thing.read().values())
        elif not issubclass(kind, _ARRAYS) and enters(thing):
            queue.extend(_parts(thing))
            if code:
                queue.extend(_namespaces_of_code(thing))
            for base in own_classes(kind) if code and kind not in kinds else ():
                queue.extend([class_attributes(base), *users_methods(base)])
            kinds.add(kind)


def is_large(thing: Any) -> bool:
    return issubclass(type(thing), CONTAINERS) and len(thing) > _LARGE


def is_builtin_iterator(thing: Any) -> bool:
    """A generator, or an iterator of `builtins` or `itertools`."""
    kind: type = type(thing)
    return _is_a_builtin_iterator(kind)


@lru_cache(maxsize=1024)
def _is_a_builtin_iterator(kind: type) -> bool:
    is_builtin = kind.__module__ in ("builtins", "itertools", "collections", "_collections")
    return is_builtin and hasattr(kind, "__next__")


def is_a_service_object(thing: Any) -> bool:
    """Whether it is a logger, a lock, a thread or the like, whose parts are not the user's."""
    kind: type = type(thing)
    return _is_a_kind_of_service(kind)


@lru_cache(maxsize=1024)
def _is_a_kind_of_service(kind: type) -> bool:
    holders = (*CONTAINERS, *BOUND_METHODS, types.FunctionType, functools.partial)
    if _is_a_builtin_iterator(kind) or issubclass(kind, holders):
        return False
    return any(map(is_a_service, kind.__mro__[:-1]))


def _parts(thing: Any) -> list[Any]:
    kind = type(thing)
    if issubclass(kind, CONTAINERS):
        values = dict.values(thing) if issubclass(kind, dict) else thing
        inside = islice(values, _FEW if is_large(thing) else _LARGE)
        return [*inside, *attributes_of(thing).values()]
    if kind in BOUND_METHODS:
        return [thing.__self__]
    if kind is functools.partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if kind is types.FunctionType:
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        return [
            *closure_of(thing).read().values(),
            *(thing.__defaults__ or ()),
            *(part for part in named if not callable(part)),
        ]
    if kind is types.GeneratorType:
        return list(thing.gi_frame.f_locals.values()) if thing.gi_frame else []
    if is_builtin_iterator(thing):
        return gc.get_referents(thing)
    slots = slots_of(thing)
    return [*attributes_of(thing).values(), *(slots.read().values() if slots else ())]


def _namespaces_of_code(thing: Any) -> list[Namespace]:
    if is_users_function(thing):
        return [closure_of(thing), globals_of([thing.__code__], thing.__globals__)]
    if type(thing) is types.GeneratorType and (frame := thing.gi_frame):
        return [globals_of([frame.f_code], frame.f_globals)]
    return []
