"""Check the indices of a route that may be wrong. On CUDA, a bad index would end the process."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._torch._compat import DispatchMode, is_ordinary, named_arguments


class BoundsGuard(DispatchMode):
    """Raises IndexError before a kernel goes out of range. Each check waits for the device."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, lowest, size in _lookups(named_arguments(func, args, kwargs)):
            if is_ordinary(index) and index.numel() and not index.is_floating_point():
                low, high = map(int, index.aminmax())
                if low < lowest or high >= size:
                    raise IndexError(f"indices from {low} to {high} do not fit a size of {size}")
        return func(*args, **kwargs)


def _lookups(given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Yield each index tensor among a kernel's arguments, its lower bound and the axis's size."""
    table, index, indices = given.get("self"), given.get("index"), given.get("indices")
    if isinstance(indices, Tensor) and isinstance(given.get("weight"), Tensor):
        yield indices, 0, len(given["weight"])
    if not isinstance(table, Tensor) or table.is_nested or not table.ndim:
        return
    if isinstance(index, Tensor) and "dim" in given:
        yield index, 0, table.size(given["dim"])
    if "ignore_index" in given and table.ndim > 1:
        target = given["target"]
        yield target[target != given["ignore_index"]], 0, table.size(1)
    axis = 0
    for each in indices if isinstance(indices, list | tuple) else ():
        if each is not None and each.dtype in (torch.bool, torch.uint8):
            axis += each.ndim
            continue
        if each is not None and axis < table.ndim:
            yield each, -table.size(axis), table.size(axis)
        axis += 1
