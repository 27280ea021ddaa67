"""Undo what a forward pass writes to its model's tensors and NumPy arrays.

Queues, centres and teachers are written in eval mode too, often through `.data`, which no version
counter shows. So each kernel is inspected, and a tensor is copied just before its first write.
Small buffers are copied beforehand too, since writes by NumPy, Triton and other threads are unseen.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from uniformity_monitor._torch._compat import (
    DispatchMode,
    argument_names,
    copies_of,
    is_ordinary,
    named_arguments,
    overwrite,
    preserved_version,
    sees_kernels,
    without_mode,
    written_arguments,
)
from uniformity_monitor._torch.containers import leaves
from uniformity_monitor._torch.sparse import components, is_sparse

_T = TypeVar("_T")

_SMALL_BYTES, _SMALL_SHARE = 2**16, 1 / 40
_PLAIN_TYPES = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
)
_STATISTICS = ("running_mean", "running_var")
"""BatchNorm's kernels write to these in training mode, and do not declare it."""

MOST_COPIED_BYTES = 2**27


@contextmanager
def undone_writes(tensors: Iterable[Tensor], *, may_be_rebound: bool) -> Iterator[None]:
    """Undo writes to the tensors on exit. Unless `may_be_rebound`, restore their storages too.

    Their version counters are also restored, so that a live graph can still be backpropagated.
    """
    given = list(tensors)
    own = [tensor for tensor in given if _has_memory(tensor)]
    sparse = [(tensor, _SparseLayout.of(tensor)) for tensor in given if _is_plain_sparse(tensor)]
    places = [_MemoryLayout.of(tensor) for tensor in own]
    in_sparse = [place for _, whole in sparse for place in whole.components]
    guard = _WriteGuard(place.memory for place in [*places, *in_sparse])
    small = _small_buffers(own)
    with ExitStack() as stack:
        for tensor in [*own, *(tensor for tensor, _ in sparse)]:
            if not tensor.is_inference():
                stack.enter_context(preserved_version(tensor))
        stack.callback(_restore_buffers, small, copies_of(small))
        stack.callback(_rebind, [] if may_be_rebound else list(zip(own, places, strict=True)))
        stack.callback(_rebind_sparse, [] if may_be_rebound else sparse)
        stack.callback(guard.undo)
        stack.enter_context(guard)
        yield


@contextmanager
def restored_small_buffers(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restore the values of the smallest tensors on exit. Use it inside `undone_writes`."""
    small = _small_buffers([tensor for tensor in tensors if _has_memory(tensor)])
    copies = copies_of(small)
    try:
        yield
    finally:
        _restore_buffers(small, copies)


def unguarded(items: Iterator[_T]) -> Iterator[_T]:
    """Read a loader without the write guard: its kernels are not the model's, and it may fork."""
    while True:
        with without_mode(_WriteGuard):
            taken = list(islice(items, 1))
        if not taken:
            return
        yield taken.pop()


class _WriteGuard(DispatchMode):
    def __init__(self, memories: Iterable[UntypedStorage]) -> None:
        super().__init__()
        self._unsaved = {id(memory): memory for memory in memories}
        self._saved: list[tuple[UntypedStorage, Tensor]] = []
        if not sees_kernels():
            # No write will be seen, so everything is copied now.
            for memory in list(self._unsaved.values()):
                self._save(memory)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _may_write(func):
            for tensor in _written(func, args, kwargs or {}):
                parts = components(tensor) if _is_plain_sparse(tensor) else [tensor]
                for part in filter(_has_memory, parts):
                    self._save(part.untyped_storage())
        return func(*args, **kwargs) if kwargs else func(*args)

    def _save(self, memory: UntypedStorage) -> None:
        if id(memory) in self._unsaved:
            self._saved.append((memory, _as_bytes(memory).clone()))
            del self._unsaved[id(memory)]

    def undo(self) -> None:
        while self._saved:
            memory, before = self._saved.pop()
            if memory.nbytes() != len(before):
                memory.resize_(len(before))
            now = _as_bytes(memory)
            if _may_overwrite(now, before):
                now.copy_(before)


@dataclass(frozen=True)
class _MemoryLayout:
    """A tensor's storage, dtype, offset, size and strides. Reading these launches no kernel."""

    memory: UntypedStorage
    dtype: torch.dtype
    layout: tuple[Any, ...]

    @staticmethod
    def of(tensor: Tensor) -> "_MemoryLayout":
        layout = tensor.storage_offset(), tensor.size(), tensor.stride()
        return _MemoryLayout(tensor.untyped_storage(), tensor.dtype, layout)

    def tensor(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.memory.device)
        return empty.set_(self.memory, *self.layout)


@dataclass(frozen=True)
class _SparseLayout:
    """The layout of a sparse tensor's indices and values, which a write may replace or resize."""

    components: tuple[_MemoryLayout, ...]
    shape: torch.Size
    is_coalesced: bool

    @staticmethod
    def of(tensor: Tensor) -> "_SparseLayout":
        places = tuple(map(_MemoryLayout.of, components(tensor)))
        return _SparseLayout(places, tensor.shape, tensor.is_sparse and tensor.is_coalesced())


def _rebind_sparse(places: list[tuple[Tensor, _SparseLayout]]) -> None:
    for tensor, place in places:
        if _SparseLayout.of(tensor) == place:
            continue
        parts: list[Any] = [*(each.tensor() for each in place.components), place.shape]
        if tensor.is_sparse:
            tensor.data = torch.sparse_coo_tensor(
                *parts, is_coalesced=place.is_coalesced, check_invariants=False
            )
            continue
        # Assigning to `data` has no effect on a compressed tensor.
        before = torch.sparse_compressed_tensor(
            *parts, layout=tensor.layout, device=tensor.device, check_invariants=False
        ).clone()
        tensor.resize_as_sparse_(before).copy_(before)


def _rebind(places: list[tuple[Tensor, _MemoryLayout]]) -> None:
    for tensor, place in places:
        if _MemoryLayout.of(tensor) != place:
            tensor.data = place.tensor()


@cache
def _may_write(kernel: Any) -> bool:
    return bool(written_arguments(kernel)) or _STATISTICS[0] in argument_names(kernel)


def _written(kernel: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = named_arguments(kernel, args, kwargs)
    names = [*written_arguments(kernel), *(_STATISTICS if given.get("training", True) else ())]
    return leaves([given.get(name) for name in names])


def _as_bytes(memory: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def _has_memory(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and is_ordinary(tensor) and not tensor.is_quantized


def _is_plain_sparse(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and is_sparse(tensor) and not hasattr(tensor, "__tensor_flatten__")


def _small_buffers(tensors: list[Tensor]) -> list[Tensor]:
    budget = max(_SMALL_BYTES, _SMALL_SHARE * sum(tensor.nbytes for tensor in tensors))
    buffers = sorted(filter(_is_a_plain_buffer, tensors), key=lambda tensor: tensor.nbytes)
    totals = accumulate(tensor.nbytes for tensor in buffers)
    return [tensor for tensor, total in zip(buffers, totals, strict=True) if total <= budget]


def _is_a_plain_buffer(tensor: Tensor) -> bool:
    is_writable = not tensor.is_inference() and 0 not in tensor.stride()
    return type(tensor) is Tensor and is_writable and tensor.dtype in _PLAIN_TYPES


def _restore_buffers(tensors: list[Tensor], copies: list[Tensor]) -> None:
    pairs = [
        (tensor, copy)
        for tensor, copy in zip(tensors, copies, strict=True)
        if tensor.shape == copy.shape and _may_overwrite(tensor, copy)
    ]
    overwrite([tensor for tensor, _ in pairs], [copy for _, copy in pairs])


def _may_overwrite(tensor: Tensor, values: Tensor) -> bool:
    """Return False for unchanged memory that torch does not own, which may be a read-only file."""
    if tensor.untyped_storage().resizable():
        return True
    return not torch.allclose(tensor, values.to(tensor.dtype), 0, 0, equal_nan=True)


@contextmanager
def undone_array_writes(arrays: Iterable[np.ndarray]) -> Iterator[None]:
    """Undo writes to the arrays on exit. NumPy's writes are unseen, so they are copied first.

    The smallest are copied, up to a limit. The others are made read-only, so that a write fails
    the check and leaves the training run intact.
    """
    writable = sorted((a for a in arrays if a.flags.writeable), key=lambda array: array.nbytes)
    totals = list(accumulate(array.nbytes for array in writable))
    with ExitStack() as stack:
        locked = []
        for array, total in zip(writable, totals, strict=True):
            if total <= MOST_COPIED_BYTES:
                stack.callback(_restore_array, np.asarray(array), np.array(array))
            elif _can_be_unlocked(array):
                locked.append(array)
        # A view can be unlocked only after the array that owns its memory.
        for array in sorted(locked, key=lambda array: not isinstance(array.base, np.ndarray)):
            stack.callback(array.setflags, write=True)
            array.setflags(write=False)
        yield


def _restore_array(array: np.ndarray, before: np.ndarray) -> None:
    # An unchanged array is not written to, since it may be a mapped file.
    if array.shape == before.shape and (array.dtype.hasobject or not np.array_equal(array, before)):
        np.copyto(array, before)


def _can_be_unlocked(array: np.ndarray) -> bool:
    """Return whether it can be made writable again. NumPy refuses for a tensor's memory."""
    try:
        array.setflags(write=True)
    except ValueError:
        return False
    return True
