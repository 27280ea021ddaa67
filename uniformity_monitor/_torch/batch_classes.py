"""Find the classes of the user's own that batches are made of, and read their attributes.

Only a class that was seen in a batch is opened. Other objects that hold tensors, such as a noise
scheduler among a call's arguments, look no different, and must be passed on as they are.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from uniformity_monitor._torch.roles import words

_NOT_SAMPLES = frozenset({"cache", "config", "dataset", "loader", "tokenizer"})
_REGISTERED: WeakSet[type] = WeakSet()


def register(kind: type) -> None:
    _REGISTERED.add(kind)


def is_registered(data: Any) -> bool:
    return type(data) in _REGISTERED


def may_hold_samples(data: Any, name: str, beside: Iterable[Tensor]) -> bool:
    """Return whether an object in a batch may be a part of it, and is not only referred to.

    `name` is its key, and `beside` are the tensors that are held next to it.
    """
    kind: type = type(data)
    if not _is_plain(kind) or words(name) & _NOT_SAMPLES:
        return False
    # A dataset need not inherit from torch's, but it has more rows than its batch.
    own, others = _rows(_tensors_in(attributes_of(data))), _rows(beside)
    return not (hasattr(kind, "__getitem__") and own and others and min(own) > max(others))


def attributes_of(data: Any) -> dict[str, Any]:
    """Return the instance's own attributes, without running any code of its class."""
    kind: type = type(data)
    found: dict[str, Any] = {}
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(data)
    return found | _dict_of(data)


def with_attributes(kind: type, attributes: Mapping[str, Any]) -> Any:
    """Return a new instance. `copy.copy` would run the class's code, which may share or recurse."""
    made, slots = _allocator(kind).__new__(kind), _slots(kind)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(made, value)
        else:
            _dict_of(made)[name] = value
    return made


def _dict_of(data: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        own: dict[str, Any] = object.__getattribute__(data, "__dict__")
        return own
    return {}


def _tensors_in(attributes: Mapping[str, Any]) -> list[Tensor]:
    tables = [attributes, *(each for each in attributes.values() if isinstance(each, dict))]
    return [part for table in tables for part in table.values() if isinstance(part, Tensor)]


def _rows(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.size(0) for tensor in tensors if tensor.ndim]


@lru_cache(maxsize=256)
def _is_plain(kind: type) -> bool:
    """Return whether an instance is no more than its attributes, so that it can be copied."""
    if _allocator(kind) not in (object, SimpleNamespace) or issubclass(kind, nn.Module):
        return False
    names = {name for base in kind.__mro__ for name in vars(base)}
    is_torchs = any(base.__module__.partition(".")[0] == "torch" for base in kind.__mro__)
    # The last word says what a class is: a `DatasetBatch` is a batch.
    is_named_otherwise = any(
        base.__name__.lower().endswith(tuple(_NOT_SAMPLES)) for base in kind.__mro__
    )
    return not (is_torchs or is_named_otherwise or names & {"__call__", "__next__", "__del__"})


@lru_cache(maxsize=256)
def _allocator(kind: type) -> Any:
    return next(b for b in kind.__mro__ if isinstance(vars(b).get("__new__"), BuiltinFunctionType))


@lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(kind.__mro__)
        for name, slot in vars(base).items()
        if "__slots__" in vars(base) and isinstance(slot, MemberDescriptorType)
    }
