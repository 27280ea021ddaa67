"""A copy of one tensor in host memory, which can be written back."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.sharding import local_shard


class Copy:
    """Of a sharded tensor, it holds this rank's part."""

    def __init__(self, tensor: Tensor) -> None:
        own = local_shard(tensor)
        self._device, self.value = own.device, own.to("cpu", copy=True)
        # A plain tensor may be replaced in every step, and the old one must then leave the device.
        is_plain = type(tensor) is Tensor and not tensor.requires_grad
        self._original: Callable[[], Tensor | None] = (
            weakref.ref(tensor) if is_plain else lambda: tensor
        )

    def is_of(self, tensor: Tensor) -> bool:
        return self._original() is tensor

    def fits(self, now: Any) -> bool:
        """Return whether `put_back` can succeed. An optimiser knows a weight by its identity."""
        return not isinstance(now, nn.Parameter) or _form(local_shard(now)) == _form(self.value)

    def put_back(self, now: Any) -> Tensor:
        """Return a tensor with the copied values, for the place that holds `now`.

        A tensor that has taken the original's place may be a view of the user's data. So it is
        written to only if it is a weight.
        """
        target = now if isinstance(now, nn.Parameter) else self._original()
        own = None if target is None else local_shard(target)
        if target is None or own is None or _form(own) != _form(self.value) or own.is_inference():
            return self.value.to(self._device, copy=True)
        # A constant may be read-only, as an expanded or memory-mapped tensor is.
        if not (is_ordinary(own) and torch.equal(own.cpu(), self.value)):
            own.copy_(self.value)
        return target


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.layout
