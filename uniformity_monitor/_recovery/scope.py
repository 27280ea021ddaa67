"""Find the teachers, averages and gradient scalers that a plain loop keeps beside its model."""

import inspect
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from uniformity_monitor._isolation.attributes import is_state
from uniformity_monitor._isolation.reach import attributes_of
from uniformity_monitor._torch.sharding import is_a


def objects_in_scope(trained_elsewhere: Container[int]) -> list[Any]:
    """Return the stateful objects in the variables of the functions that are now running.

    A module is left out if one of its weights has an `id` in `trained_elsewhere`.
    """
    found = {id(each): each for each in _variables() if _is_stateful(each)}
    return [
        each
        for each in found.values()
        if not isinstance(each, nn.Module)
        or not any(id(weight) in trained_elsewhere for weight in each.parameters())
    ]


def _variables() -> Iterator[Any]:
    frame, modules = inspect.currentframe(), set()
    while frame := frame and frame.f_back:
        own = dict(frame.f_locals)
        yield from own.values()
        if "self" in own and is_state(own["self"]):
            yield from list(attributes_of(own["self"]).values())
        if id(frame.f_globals) not in modules:
            modules.add(id(frame.f_globals))
            yield from list(frame.f_globals.values())


def _is_stateful(thing: Any) -> bool:
    if is_a(thing, "GradScaler"):
        return True
    return hasattr(type(thing), "state_dict") and is_state(thing) and not is_a(thing, "Metric")
