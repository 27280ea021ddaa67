"""The tensors inside a batch or an output, whatever holds them."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    return apply_to_collection(data, Tensor, function, allow_frozen=True)


def leaves(data: Any, kinds: type | tuple[type, ...] = Tensor) -> list[Any]:
    found: list[Any] = []
    apply_to_collection(data, kinds, lambda leaf: found.append(leaf) or leaf, allow_frozen=True)  # type: ignore[func-returns-value]
    return found


def outline(data: Any) -> str:
    """The structure of a batch or an output, for a message."""
    if isinstance(data, Tensor):
        return f"{str(data.dtype).removeprefix('torch.')}{list(data.shape)}"
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list | tuple):
        return "(" + ", ".join(map(outline, data[:6])) + (", ...)" if len(data) > 6 else ")")
    return type(data).__name__
