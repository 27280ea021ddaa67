"""The tensors inside a batch or an output, whatever holds them."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor

from uniformity_monitor._capture._compat import is_pytree, map_pytree

_DEEPEST = 4


def is_graph(data: Any) -> bool:
    """Whether it is torch_geometric's data, or a batch of it. By shape, which saves an import."""
    return all(hasattr(type(data), name) for name in ("num_nodes", "apply", "to_dict"))


def plain(data: Any) -> Any:
    """Mappings, dataclasses and named tuples as dicts, so that their names can be read."""
    if isinstance(data, Mapping):
        return dict(data)
    if is_dataclass(data) and not isinstance(data, type):
        return {each.name: getattr(data, each.name, None) for each in fields(data)}
    return data._asdict() if isinstance(data, tuple) and hasattr(data, "_asdict") else data


def entries(data: Any) -> dict[str, Any]:
    """What a container holds, by the Python that reads each entry, such as `[0]` or `.x`."""
    if isinstance(data, Mapping):
        return {f"[{key!r}]": value for key, value in data.items() if type(key) in (str, int)}
    named = data.to_dict() if is_graph(data) else plain(data)
    named = vars(data) if named is data and hasattr(data, "__dict__") and is_pytree(data) else named
    if isinstance(named, dict):
        return {f".{key}": value for key, value in named.items() if str(key).isidentifier()}
    return {f"[{i}]": part for i, part in enumerate(data)} if isinstance(data, list | tuple) else {}


def key_of(step: str) -> str:
    """The bare name of an entry: `image` for `['image']` or `.image`."""
    return step.strip(".[]'\"")


def root_of(name: str) -> str:
    """What a tensor is read from: `batch` for `batch['image']` or `batch.image`."""
    return name.replace(".", "[").partition("[")[0]


def named_tensors(data: Any, name: str = "", depth: int = _DEEPEST) -> dict[str, Tensor]:
    """Each tensor, by the Python that reads it from `name`."""
    if isinstance(data, Tensor):
        return {name: data}
    parts = entries(data).items() if depth else ()
    return {k: t for key, p in parts for k, t in named_tensors(p, name + key, depth - 1).items()}


class _NotBuiltIn(type):
    def __instancecheck__(cls, data: object) -> bool:
        return type(data) not in (dict, list, tuple) and not hasattr(type(data), "_asdict")


class _Other(metaclass=_NotBuiltIn):
    """A tensor, or a container that `apply_to_collection` could not rebuild as it was."""


def map_tensors(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    """A copy with `function` applied to each tensor. The containers given are not changed."""
    return apply_to_collection(data, _Other, partial(_map_other, function))


def _map_other(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    if isinstance(data, Tensor):
        return function(data)
    if not leaves(data):
        return data
    if is_graph(data):
        return copy.copy(data).apply(partial(map_tensors, function))
    if is_pytree(data):
        return map_pytree(function, data)
    if isinstance(data, tuple | Mapping) and not isinstance(data, MutableMapping):
        return map_tensors(function, tuple(data) if isinstance(data, tuple) else dict(data))
    twin = copy.copy(data)
    if isinstance(twin, list):
        twin[:] = map_tensors(function, list(data))
    elif isinstance(twin, MutableMapping):
        # A shallow copy may share the dict that it wraps.
        own = getattr(twin, "__dict__", {})
        own.update({name: copy.copy(part) for name, part in own.items() if isinstance(part, dict)})
        twin.update(map_tensors(function, dict(data)))
    else:
        for name, value in plain(data).items():
            object.__setattr__(twin, name, map_tensors(function, value))
    return twin


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def leaves(data: Any) -> list[Tensor]:
    return list(named_tensors(data).values())


def outline(data: Any) -> str:
    """The structure of a batch or an output, for a message."""
    if isinstance(data, Tensor):
        shape = f"[{data.size(0)}, ragged]" if data.is_nested else list(data.shape)
        return f"{str(data.dtype).removeprefix('torch.')}{shape}"
    if isinstance(data := plain(data), Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list | tuple):
        return "(" + ", ".join(map(outline, data[:6])) + (", ...)" if len(data) > 6 else ")")
    return type(data).__name__
