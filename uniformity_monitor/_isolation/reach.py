"""Find the objects that a model, a dataset or a loader refers to, within a size limit.

Besides `__dict__`, the search covers slots, class attributes, globals and closures.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

CONTAINERS = (dict, list, set, deque, tuple, frozenset)
ATOMS = (str, bytes, int, float, complex, type(None), type, types.ModuleType)
BOUND_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)

MOST_OBJECTS = 20_000
_LARGE_LENGTH = 1024
"""A container with more entries holds data. Only its first few are followed."""
_FIRST_ENTRIES = 4
_ARRAYS = (Tensor, np.ndarray)

_BASES_FOR_USERS = {"abc", "argparse", "collections", "contextlib", "types", "typing"}
_INFRASTRUCTURE = {
    *sys.stdlib_module_names - _BASES_FOR_USERS,
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX"),
    "uniformity_monitor",
}
_FRAMEWORKS = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed"),
}
_INSTALLED = ("site-packages", "dist-packages")


def reachable(
    roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True, *, code: bool = False
) -> Iterator[Any]:
    """Yield each object once, breadth first. `enters` says which objects to search inside.

    With `code`, the search also covers the class attributes, globals and closures that the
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
    return issubclass(type(thing), CONTAINERS) and len(thing) > _LARGE_LENGTH


def is_builtin_iterator(thing: Any) -> bool:
    """Return whether it is a generator, or an iterator of `builtins` or `itertools`."""
    kind: type = type(thing)
    return _is_a_builtin_iterator(kind)


@lru_cache(maxsize=1024)
def _is_a_builtin_iterator(kind: type) -> bool:
    is_builtin = kind.__module__ in ("builtins", "itertools", "collections", "_collections")
    return is_builtin and hasattr(kind, "__next__")


def is_infrastructure(thing: Any) -> bool:
    """Return whether it is a logger, a lock, a thread or the like, and so not the user's state."""
    kind: type = type(thing)
    return _is_infrastructure_type(kind)


@lru_cache(maxsize=1024)
def _is_infrastructure_type(kind: type) -> bool:
    holders = (*CONTAINERS, *BOUND_METHODS, types.FunctionType, functools.partial)
    if _is_a_builtin_iterator(kind) or issubclass(kind, holders):
        return False
    return any(map(is_infrastructure_class, kind.__mro__[:-1]))


def _parts(thing: Any) -> list[Any]:
    kind = type(thing)
    if issubclass(kind, CONTAINERS):
        values = dict.values(thing) if issubclass(kind, dict) else thing
        inside = islice(values, _FIRST_ENTRIES if is_large(thing) else _LARGE_LENGTH)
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


@dataclass(frozen=True, eq=False)
class Namespace:
    """Names and their values, read and written without running any of the user's code."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]
    delete: Callable[[Any], None]
    assigned: frozenset[str] | None = None
    """For globals, the names that the code in question may rebind."""


def is_infrastructure_class(kind: type) -> bool:
    """Return whether the class is from the standard library, a logging library or this package."""
    return _package_of(kind) in _INFRASTRUCTURE


def is_from_a_framework(kind: type) -> bool:
    return _package_of(kind) in _FRAMEWORKS


def _package_of(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def attributes_of(thing: Any) -> dict[str, Any]:
    """Return its `__dict__` without calling `__getattr__`, which in a wrapper may do anything."""
    with suppress(AttributeError):
        own = object.__getattribute__(thing, "__dict__")
        return own if type(own) is dict else {}
    return {}


def slots_of(thing: Any) -> Namespace | None:
    """Return its filled slots, keyed by their descriptors, or None if its class has no slots."""
    kind: type = type(thing)
    slots = _slot_descriptors(kind)
    if not slots:
        return None

    def read() -> dict[Any, Any]:
        values = {}
        for slot in slots:
            with suppress(AttributeError):
                values[slot] = slot.__get__(thing)
        return values

    return Namespace(
        read, lambda slot, value: slot.__set__(thing, value), lambda slot: slot.__delete__(thing)
    )


@lru_cache(maxsize=1024)
def _slot_descriptors(kind: type) -> list[Any]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [v for table in tables for v in table.values() if type(v) is types.MemberDescriptorType]


def class_attributes(kind: type) -> Namespace:
    """Return the attributes that the class itself defines, other than the dunder ones."""

    def read() -> dict[str, Any]:
        return {name: value for name, value in vars(kind).items() if not name.endswith("__")}

    return Namespace(read, partial(type.__setattr__, kind), partial(type.__delattr__, kind))


def closure_of(function: types.FunctionType) -> Namespace:
    cells = function.__closure__ or ()

    def read() -> dict[int, Any]:
        values = {}
        for index, cell in enumerate(cells):
            with suppress(ValueError):
                values[index] = cell.cell_contents
        return values

    return Namespace(
        read,
        lambda index, value: setattr(cells[index], "cell_contents", value),
        lambda index: delattr(cells[index], "cell_contents"),
    )


def globals_of(codes: Iterable[types.CodeType], table: dict[str, Any]) -> Namespace:
    """Return the globals in `table` that this code names."""
    uses = [use for code in codes for use in _global_uses(code)]
    names = list(dict.fromkeys(name for name, _ in uses))
    return Namespace(
        lambda: {name: table[name] for name in names if name in table},
        table.__setitem__,
        table.__delitem__,
        frozenset(name for name, assigns in uses if assigns),
    )


@lru_cache(maxsize=4096)
def _global_uses(code: types.CodeType) -> list[tuple[str, bool]]:
    """Return each global that the code or a nested function names, and whether it assigns it."""
    own = [
        (each.argval, each.opname != "LOAD_GLOBAL")
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
    ]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return own + [use for each in inner for use in _global_uses(each)]


def own_classes(kind: type) -> list[type]:
    """Return the class and its bases, except those of Python, torch and the training frameworks."""
    bases = (base for base in kind.__mro__ if _package_of(base) not in sys.stdlib_module_names)
    return [
        base for base in bases if not (is_infrastructure_class(base) or is_from_a_framework(base))
    ]


def is_users_function(thing: Any) -> bool:
    """Return whether it is a function that is not part of an installed package."""
    if type(thing) is not types.FunctionType:
        return False
    package = str(thing.__globals__.get("__name__")).partition(".")[0]
    is_installed = any(folder in thing.__code__.co_filename for folder in _INSTALLED)
    is_library = any(package in each for each in (_INFRASTRUCTURE, _BASES_FOR_USERS, _FRAMEWORKS))
    return not (is_installed or is_library)


def users_methods(kind: type) -> Iterator[types.FunctionType]:
    """Yield the user's methods that the class defines, undecorated, except `__init__`."""
    for name, value in list(vars(kind).items()):
        if name != "__init__":
            yield from filter(is_users_function, unwrapped_functions(value))


def unwrapped_functions(value: Any) -> list[Any]:
    """Return the value and each function that it wraps."""
    kind = type(value)
    if kind in (staticmethod, classmethod, types.MethodType):
        return unwrapped_functions(value.__func__)
    if kind is property:
        return unwrapped_functions(value.fget)
    found = [value]
    while type(value) is types.FunctionType and (value := vars(value).get("__wrapped__")):
        if any(value is each for each in found):
            break
        found.append(value)
    return found
