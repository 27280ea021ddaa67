"""Where Python keeps names other than in `__dict__`: slots, classes, globals and closures."""

import dis
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

_BASES_FOR_USERS = {"abc", "argparse", "collections", "contextlib", "types", "typing"}
_SERVICES = {
    *sys.stdlib_module_names - _BASES_FOR_USERS,
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX"),
    "uniformity_monitor",
}
_FRAMEWORKS = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed"),
}
_INSTALLED = ("site-packages", "dist-packages")


@dataclass(frozen=True, eq=False)
class Namespace:
    """Names and their values, read and written without running any of the user's code."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]
    delete: Callable[[Any], None]
    assigned: frozenset[str] | None = None
    """For globals, the names that the code in question may rebind."""


def is_a_service(kind: type) -> bool:
    """Whether it is from the standard library or a logger, or from this package."""
    return _package_of(kind) in _SERVICES


def is_from_a_framework(kind: type) -> bool:
    return _package_of(kind) in _FRAMEWORKS


def _package_of(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def attributes_of(thing: Any) -> dict[str, Any]:
    """Without a call of `__getattr__`, which in a wrapper may do anything."""
    with suppress(AttributeError):
        own = object.__getattribute__(thing, "__dict__")
        return own if type(own) is dict else {}
    return {}


def slots_of(thing: Any) -> Namespace | None:
    """Its keys are the slots' descriptors. An empty slot is left out."""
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
    """Those that the class itself defines, other than the special ones."""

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
    """The globals in `table` that this code names."""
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
    """Each global that it or a function inside it names, and whether it is assigned there."""
    own = [
        (each.argval, each.opname != "LOAD_GLOBAL")
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
    ]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return own + [use for each in inner for use in _global_uses(each)]


def own_classes(kind: type) -> list[type]:
    """The class and its bases, without those of Python, torch and the training frameworks."""
    bases = (base for base in kind.__mro__ if _package_of(base) not in sys.stdlib_module_names)
    return [base for base in bases if not (is_a_service(base) or is_from_a_framework(base))]


def is_users_function(thing: Any) -> bool:
    """Whether it is a function that is not part of an installed package."""
    if type(thing) is not types.FunctionType:
        return False
    package = str(thing.__globals__.get("__name__")).partition(".")[0]
    is_installed = any(folder in thing.__code__.co_filename for folder in _INSTALLED)
    is_library = any(package in each for each in (_SERVICES, _BASES_FOR_USERS, _FRAMEWORKS))
    return not (is_installed or is_library)


def users_methods(kind: type) -> Iterator[types.FunctionType]:
    """Those that the class defines, from under their decorators, but not its constructor."""
    for name, value in list(vars(kind).items()):
        if name != "__init__":
            yield from filter(is_users_function, unwrapped_functions(value))


def unwrapped_functions(value: Any) -> list[Any]:
    """The value, and each function that it wraps."""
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
