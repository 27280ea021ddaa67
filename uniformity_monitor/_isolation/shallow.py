"""Make shallow copies whose garbage collection does not release the original's resources."""

import copy
import functools
from collections import deque
from contextlib import suppress
from typing import Any

from uniformity_monitor._isolation.reach import attributes_of, slots_of


def shallow_copy(thing: Any) -> Any:
    """Return a copy without a finaliser, or None if Python cannot read the object's state."""
    kind: type = type(thing)
    if issubclass(type(thing), dict | list | set | deque):
        with suppress(Exception):
            result = copy.copy(thing)
            return None if result is thing else result
        return None
    try:
        result = object.__new__(_without_finaliser(kind) if hasattr(kind, "__del__") else kind)
    except TypeError:
        return None
    attributes_of(result).update(attributes_of(thing))
    if (slots := slots_of(thing)) and (own := slots_of(result)):
        for slot, value in slots.read().items():
            own.write(slot, value)
    _leave_out_unpickled(result, thing)
    return result


def _leave_out_unpickled(result: Any, thing: Any) -> None:
    """Drop what `__getstate__` drops, such as the files that each loader worker opens itself."""
    kind = type(thing)
    if getattr(kind, "__getstate__", None) in (None, getattr(object, "__getstate__", None)):
        return
    attributes, before = attributes_of(result), dict(attributes_of(result))
    try:
        # On the copy, since some change their object.
        state = result.__getstate__()
        if type(state) is dict:
            state = dict(state)
            attributes.clear()
            getattr(kind, "__setstate__", lambda _, s: attributes.update(s))(result, state)
    except Exception:
        attributes_of(result).update(before)


@functools.lru_cache(maxsize=256)
def _without_finaliser(kind: type) -> type:
    """Return a subclass without `__del__`, which would close what the original still needs."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), *object.__reduce_ex__(self, max(protocol, 2))[2:]

    members = {"__del__": lambda _: None, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _blank(kind: type) -> Any:
    return object.__new__(_without_finaliser(kind))
