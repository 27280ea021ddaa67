"""Read the parameter groups of any optimiser, or of an object that wraps one."""

from collections.abc import Iterable, Mapping
from typing import Any


def groups_of(optimisers: Iterable[Any]) -> list[dict[str, Any]]:
    return [group for each in optimisers for group in getattr(each, "param_groups", ())]


def groups_with(key: str, optimisers: Iterable[Any]) -> list[dict[str, Any]]:
    return [group for group in groups_of(optimisers) if group.get(key) is not None]


def groups_with_lr(optimisers: Iterable[Any]) -> list[dict[str, Any]]:
    """Leave out the groups of optimisers that choose their own learning rate."""
    return groups_with("lr", optimisers)


def groups_with_float_lr(optimisers: Iterable[Any]) -> list[dict[str, Any]]:
    """Also leave out those whose learning rate is a tensor, to avoid a device sync."""
    return [group for group in groups_of(optimisers) if isinstance(group.get("lr"), int | float)]


def planned_lr(group: Mapping[str, Any]) -> float:
    """Return the learning rate that the group's scheduler warms up to, or 0 if it is unknown."""
    rate = group.get("max_lr", group.get("initial_lr"))
    return rate if isinstance(rate, int | float) else 0.0
