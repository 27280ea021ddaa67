"""Rebuild a TensorDict, which takes only tensors, and only of its own batch size and device."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class _StandIn(dict[Any, Any]):
    """Holds a TensorDict's entries while a trace or a route has placeholders for its tensors."""

    kind: type
    batch_dims: int
    tensor_keys: frozenset[Any]


def is_tensordict(data: Any) -> bool:
    """Return whether this is a TensorDict or stands for one, without importing that package."""
    kind = type(data)
    return kind is _StandIn or (kind.__name__ == "TensorDict" and hasattr(kind, "auto_batch_size_"))


def rebuilt(data: Any, parts: Mapping[Any, Any]) -> Any:
    """Return a TensorDict of the parts, with the batch size that they have now."""
    if isinstance(data, _StandIn):
        kind, keys = data.kind, data.tensor_keys
    else:
        kind, keys = type(data), frozenset(key for key in parts if _holds_tensors(data[key]))
    kept = {key: part for key, part in parts.items() if part is not None}
    if all(_holds_tensors(kept[key]) for key in keys & kept.keys()):
        return kind(kept, batch_size=[]).auto_batch_size_(data.batch_dims)
    waiting = _StandIn(parts)
    vars(waiting).update(kind=kind, batch_dims=data.batch_dims, tensor_keys=keys)
    return waiting


def _holds_tensors(part: Any) -> bool:
    return isinstance(part, Tensor) or (is_tensordict(part) and not isinstance(part, _StandIn))
