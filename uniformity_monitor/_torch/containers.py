"""Traverse batches, outputs and call arguments, whichever containers they are made of.

An accessor is the Python text that reads a part from its container, such as `[0]['image'].x`.
"""

import copy
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from uniformity_monitor._core import devices
from uniformity_monitor._core.devices import moved
from uniformity_monitor._torch import batch_classes, tensordicts
from uniformity_monitor._torch._compat import copies_of, is_ordinary, is_pytree

_MAX_DEPTH = 6
_MAX_SEARCHED, _MAX_SEARCHED_ENTRIES = 1024, 128
"""A batch may refer to something large, such as a vocabulary, and is searched at every read."""


def is_graph(data: Any) -> bool:
    """Return whether this is torch_geometric's Data or Batch, without importing that package."""
    kind = type(data)
    return hasattr(kind, "num_nodes") and hasattr(kind, "apply") and hasattr(kind, "to_dict")


def is_texts(data: Any) -> bool:
    is_filled = isinstance(data, list | tuple) and bool(data)
    return is_filled and all(isinstance(part, str) for part in data)


def is_tensor(data: Any) -> bool:
    return isinstance(data, Tensor)


def is_number(data: Any) -> bool:
    return isinstance(data, int | float | np.integer) and not isinstance(data, bool)


def is_input(data: Any) -> bool:
    """Return whether a model takes this object as a whole, and not part by part."""
    return is_tensor(data) or is_texts(data) or is_graph(data)


def named_as_dict(data: Any) -> Any:
    """Convert a container whose entries have names to a dict. Return anything else as it is."""
    if isinstance(data, Mapping):
        return dict(data)
    if batch_classes.is_registered(data):
        return batch_classes.attributes_of(data)
    if is_dataclass(data) and not isinstance(data, type):
        return {each.name: getattr(data, each.name, None) for each in fields(data)}
    return data._asdict() if isinstance(data, tuple) and hasattr(data, "_asdict") else data


def register_batch(batch: Any) -> None:
    """Treat the classes of the user's own that hold this batch's tensors as containers."""
    left = _MAX_SEARCHED

    def holds_tensors(data: Any, name: str, beside: list[Tensor], depth: int) -> bool:
        nonlocal left
        if is_tensor(data) or is_graph(data):
            return True
        if not depth or left <= 0 or data is None or isinstance(data, str | int | float):
            return False
        left -= 1
        parts = _parts(data)
        is_new = not parts and batch_classes.may_hold_samples(data, name, beside)
        parts = batch_classes.attributes_of(data) if is_new else parts
        some = dict(islice(parts.items(), _MAX_SEARCHED_ENTRIES))
        own = [*filter(is_tensor, some.values())] or beside
        found = [holds_tensors(part, str(key), own, depth - 1) for key, part in some.items()]
        if is_new and any(found):
            batch_classes.register(type(data))
        return any(found)

    holds_tensors(batch, "", [], _MAX_DEPTH)


def entries(data: Any) -> dict[str, Any]:
    """Return a container's direct entries by accessor, such as `[0]` or `.x`."""
    form = "[{!r}]" if isinstance(data, Mapping) or _is_sequence(data) else ".{}"
    return {form.format(key): part for key, part in _parts(data).items()}


def last_key(step: str) -> str:
    """Return the bare name at the end of an accessor: `image` for `[0]['image']` or `.image`."""
    return step.replace("[", ".").rpartition(".")[2].strip("]'\"")


def named_parts(
    data: Any, is_leaf: Callable[[Any], bool], name: str = "", depth: int = _MAX_DEPTH
) -> dict[str, Any]:
    """Return each leaf by its accessor, with `name` as the prefix."""
    if is_leaf(data):
        return {name: data}
    found: dict[str, Any] = {}
    for step, part in entries(data).items() if depth else ():
        found |= named_parts(part, is_leaf, name + step, depth - 1)
    return found


def named_tensors(data: Any, name: str = "", depth: int = _MAX_DEPTH) -> dict[str, Tensor]:
    return named_parts(data, is_tensor, name, depth)


def named_inputs(data: Any) -> dict[str, Any]:
    """Return each tensor, list of texts and graph, and each graph's own tensors, by accessor."""
    return named_parts(data, is_input) | named_tensors(data)


def named_numbers(data: Any) -> dict[str, Any]:
    """Return the Python numbers that describe a whole batch, and not those of each sample."""

    def is_leaf(part: Any) -> bool:
        is_a_list = _is_sequence(part) and all(map(is_number, part))
        return is_a_list or is_number(part) or is_input(part)

    parts = named_parts(data, is_leaf, depth=2)
    return {key: part for key, part in parts.items() if key and is_number(part)}


def leaves(data: Any) -> list[Tensor]:
    return list(named_tensors(data).values())


def part_at(data: Any, key: str) -> Any:
    """Return the part at the accessor `key`. Raise KeyError if there is no such part."""
    if not key:
        return data
    for step, part in entries(data).items():
        rest = key.removeprefix(step)
        if rest != key and rest[:1] in ("", "[", "."):
            return part_at(part, rest)
    raise KeyError(key)


def map_parts(
    function: Callable[[Any], Any],
    data: Any,
    is_leaf: Callable[[Any], bool],
    depth: int = _MAX_DEPTH,
) -> Any:
    """Return a copy with `function` applied to each leaf. The given containers are not changed."""
    if is_leaf(data):
        return function(data)
    if is_graph(data):
        return copy.copy(data).apply(lambda part: map_parts(function, part, is_leaf))
    parts = _parts(data) if depth else {}
    mapped = {key: map_parts(function, part, is_leaf, depth - 1) for key, part in parts.items()}
    holds_nothing = all(mapped[key] is part and not is_leaf(part) for key, part in parts.items())
    return data if holds_nothing else _rebuilt(data, mapped)


def map_tensors(function: Callable[[Tensor], Any], data: Any) -> Any:
    return map_parts(function, data, is_tensor)


def cloned(data: Any) -> Any:
    """Clone every tensor. On an accelerator, a text's ids and masks are copied in one operation."""
    if isinstance(data, Tensor):
        return data.clone()
    ids = {id(part): part for part in leaves(data) if _holds_ids_on_a_device(part)}
    copies = dict(zip(ids, copies_of(list(ids.values())), strict=True))
    return map_tensors(lambda t: copies.pop(id(t)) if id(t) in copies else t.clone(), data)


def _holds_ids_on_a_device(part: Any) -> bool:
    holds_ids = type(part) is Tensor and part.dtype == torch.int64 and is_ordinary(part)
    return holds_ids and not devices.is_host(part.device)


def to_device(
    data: Any, device: torch.device, stays: Callable[[Tensor], bool] | None = None
) -> Any:
    """Move a batch to the device, except for the tensors that must stay on the CPU."""

    def move(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            return part.to(device)  # type: ignore[arg-type]
        is_too_precise = device.type == "mps" and part.dtype == torch.float64
        return part if is_too_precise or (stays and stays(part)) else moved(part, device)

    return map_parts(move, data, lambda part: isinstance(part, Tensor | PackedSequence))


def outline(data: Any) -> str:
    """Describe the structure of a batch or an output, for a message."""
    if isinstance(data, Tensor):
        shape = f"[{data.size(0)}, ragged]" if data.is_nested else list(data.shape)
        return f"{str(data.dtype).removeprefix('torch.')}{shape}"
    if isinstance(data := named_as_dict(data), Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list | tuple):
        return "(" + ", ".join(map(outline, data[:6])) + (", ...)" if len(data) > 6 else ")")
    return type(data).__name__


def _is_sequence(data: Any) -> bool:
    return isinstance(data, list | tuple | deque) and not hasattr(data, "_asdict")


def _parts(data: Any) -> dict[Any, Any]:
    """Return a container's direct entries by key, index or attribute name."""
    if data is None or isinstance(data, str | int | float):
        return {}
    if _is_sequence(data):
        return dict(enumerate(data))
    if is_graph(data):
        return dict(data.to_dict())
    if isinstance(named := named_as_dict(data), dict):
        return named
    return getattr(data, "__dict__", {}) if is_pytree(data) else {}


def _rebuilt(data: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(data, tuple):
        # Bypass the constructor, which may inspect the parts.
        return tuple.__new__(type(data) if hasattr(data, "_asdict") else tuple, parts.values())
    if tensordicts.is_tensordict(data):
        return tensordicts.rebuilt(data, parts)
    if isinstance(data, Mapping) and not isinstance(data, MutableMapping):
        return parts
    if batch_classes.is_registered(data):
        return batch_classes.with_attributes(type(data), parts)
    copied = copy.copy(data)
    if isinstance(copied, MutableMapping):
        # A shallow copy may share the dict that it wraps.
        own = getattr(copied, "__dict__", {})
        own.update({name: copy.copy(part) for name, part in own.items() if isinstance(part, dict)})
    for key, part in parts.items():
        if isinstance(copied, MutableMapping | list | deque):
            copied[key] = part
        else:
            object.__setattr__(copied, key, part)
    return copied
