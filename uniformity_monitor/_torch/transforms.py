"""Read the tensors of a model that runs under `torch.func`, whose transforms wrap each one."""

from typing import Any

from torch import Tensor

from uniformity_monitor._torch._compat import (
    active_transforms,
    inside_wrapper,
    without_transforms,
)
from uniformity_monitor._torch.containers import map_tensors


def is_under_vmap() -> bool:
    return "Vmap" in active_transforms()


def underlying(data: Any) -> Any:
    """Replace each wrapper by the very tensor that it wraps, which runs no operation."""
    return map_tensors(_innermost, data) if active_transforms() else data


def plain_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor that outlives the transforms, with any axes that `vmap` hides in front."""
    inner, axis = inside_wrapper(tensor)
    if inner is tensor:
        return tensor
    plain = plain_tensor(inner)
    hidden = plain.ndim - inner.ndim
    with without_transforms():
        return plain if axis is None else plain.movedim(hidden + axis, hidden)


def _innermost(tensor: Tensor) -> Tensor:
    inner = inside_wrapper(tensor)[0]
    return tensor if inner is tensor else _innermost(inner)
