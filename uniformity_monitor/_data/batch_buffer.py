"""Buffer training batches on the CPU until the next check, in a bounded amount of memory."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import count_rows, main_tensor
from uniformity_monitor._torch.containers import leaves, map_tensors
from uniformity_monitor._torch.sparse import bytes_of, components

MAX_BYTES = 2**31
"""The limit on the buffered batches of one process, unless a single batch is larger."""
MAX_PINNED_BYTES = 2**28
"""The limit on pinned memory, which non-blocking copies use and which cannot be paged out."""


def samples_that_fit(raw: Any) -> int | None:
    """Return how many samples like this batch's fit the buffer, or None if it has no tensors."""
    size = sum(map(bytes_of, leaves(raw)))
    if main_tensor(raw) is None or not size:
        return None
    # Whole batches are kept, so one more than the samples need may be buffered.
    return max(MAX_BYTES // size - 1, 1) * count_rows(raw)


def pinned_bytes(tensor: Tensor) -> int:
    """Return the pinned memory that a copy takes. Torch rounds each block up to a power of two."""
    if not devices.has_a_queue(tensor.device):
        return 0
    return sum(1 << (size - 1).bit_length() for size in map(bytes_of, components(tensor)) if size)


@dataclass(frozen=True)
class _Buffered:
    batch: Batch
    size: int
    pinned: int


class BatchBuffer:
    """Keeps the latest batches: just enough for `samples` rows, and at most MAX_BYTES."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._kept: deque[_Buffered] = deque()
        self._pinned_by_caller = 0
        self._size = self._pinned = self.rows = 0
        self.is_full = False

    def __iter__(self) -> Iterator[Batch]:
        return (each.batch for each in self._kept)

    def copy_to_keep(self, data: Any) -> Any:
        """Return a CPU copy for the caller to keep. It counts only against the pinned limit."""
        copy, pinned = self._copied(data)
        self._pinned_by_caller += pinned
        return copy

    def add(self, batch: Batch) -> None:
        size = sum(map(bytes_of, leaves(batch)))
        # Room is made first, so that the bound also holds while the copy is made.
        while self._kept and (
            self.rows + batch.rows - self._kept[0].batch.rows >= self._samples
            or self._size + size > MAX_BYTES
        ):
            self._drop_oldest()
            self.is_full = True
        copy, pinned = self._copied(batch)
        self._kept.append(_Buffered(copy, size, pinned))
        self.rows += batch.rows
        self._size += size
        self._pinned += pinned
        self.is_full |= self.rows >= self._samples

    def clear(self) -> None:
        while self._kept:
            self._drop_oldest()
        self.is_full = False

    def _drop_oldest(self) -> None:
        oldest = self._kept.popleft()
        self.rows -= oldest.batch.rows
        self._size -= oldest.size
        self._pinned -= oldest.pinned

    def _copied(self, data: Any) -> tuple[Any, int]:
        """Return a CPU copy and its pinned bytes. Past the pinned limit, the copy is blocking."""
        pinned = sum(map(pinned_bytes, leaves(data)))
        fits = self._pinned_by_caller + self._pinned + pinned <= MAX_PINNED_BYTES
        copy = devices.parked if fits else devices.host_copy
        result = data.map(copy) if isinstance(data, Batch) else map_tensors(copy, data)
        return result, pinned * fits
