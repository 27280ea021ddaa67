"""A set that replays recent training batches, for a run that has no held-out data."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import without_frames
from uniformity_monitor._data.batch import Batch, Reader, is_empty
from uniformity_monitor._data.recent import RecentItems
from uniformity_monitor._data.views import count_rows, main_tensor
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._sets.eval_set import EvalSet, NextCheck
from uniformity_monitor._torch.containers import cloned, leaves, map_tensors, to_device
from uniformity_monitor._torch.runtime import Runtime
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
    if not devices.supports_async_copy(tensor.device):
        return 0
    return sum(1 << (size - 1).bit_length() for size in map(bytes_of, components(tensor)) if size)


class TrainingSet(EvalSet):
    """Keeps the latest training batches on the host, until a check runs them in eval mode."""

    is_training_data = True

    def __init__(
        self, first: Any, budget: int, reader: Reader, runtime: Runtime, preview: EvalSet | None
    ) -> None:
        """`preview` is a set that reads the training data independently, if that is possible."""
        super().__init__("recent training batches", budget, reader, runtime)
        # The step may write to its batch.
        self._first = cloned(first)
        self._is_first_on_host = False
        self._preview = preview
        self._share = runtime.peers.share(budget)
        self._batch_size = 1
        self._kept: RecentItems[tuple[Batch, int]] = RecentItems(self._share, MAX_BYTES)
        """Each batch, with the pinned bytes that it takes."""
        self._pinned_by_the_first = 0
        self._error: Exception | None = None

    def __str__(self) -> str:
        return (
            f"up to {self.budget} samples of {self.label}, logged under _train keys. "
            "Set held_out= for held-out values"
        )

    @property
    def samples(self) -> int:
        return min(self._kept.rows, self._share)

    def first_raw_batch(self, most_rows: int | None) -> Any:
        return to_device(self._first, self._runtime.device)

    def first_batch(self, most_rows: int | None) -> Batch:
        batch = self._peers.run_on_all(lambda: self.reader(self.first_raw_batch(most_rows)))
        self._batch_size = max(batch.rows, 1)
        return batch

    def batches(self, most_rows: int | None) -> Generator[Batch, None, None]:
        if self._error:
            raise self._error
        surplus = max(self._kept.rows - self._share, 0)
        for number, (batch, _) in enumerate(self._kept):
            keep = slice(0 if number else surplus, None)
            yield replace(batch.to(self._runtime.device), number=number, keep=keep)

    def for_baseline(self, most_rows: int | None) -> EvalSet | None:
        if self._preview:
            self._preview.first_batch(most_rows)
        return self._preview

    def is_ready(self) -> bool:
        return self._peers.any_of(self.samples > 0)

    def on_train_batch(self, raw: Any, next_check: NextCheck) -> None:
        """Keep the batch if the next check is near. An error is raised at that check."""
        if not self._is_first_on_host:
            self._first, self._pinned_by_the_first = self._on_host(self._first)
            self._is_first_on_host = True
        # One more than the budget needs, since the last batch may be short.
        is_near = next_check.batches_left - 1 <= math.ceil(self._share / self._batch_size)
        if not (is_near or (next_check.may_come_early and not self._kept.is_full)) or is_empty(raw):
            return
        try:
            with preserved_rng(self._runtime.device):
                batch = self.reader(raw)
            size = sum(map(bytes_of, leaves(batch)))
            # Room is made first, so that the bound also holds while the copy is made.
            self._kept.make_room(batch.rows, size)
            self._kept.add(self._on_host(batch), batch.rows, size)
        except Exception as error:
            self._error = without_frames(error)

    def on_evaluation_start(self, embedder: Embedder) -> None:
        """Do nothing, since there may be no batches yet."""

    def on_check_end(self) -> None:
        self._kept.clear()
        self._error = None

    def close(self) -> None:
        super().close()
        if self._preview:
            self._preview.close()

    def _on_host(self, data: Any) -> tuple[Any, int]:
        """Return a CPU copy and its pinned bytes. Past the pinned limit, the copy is blocking."""
        pinned = sum(map(pinned_bytes, leaves(data)))
        in_use = self._pinned_by_the_first + sum(each for _, each in self._kept)
        fits = in_use + pinned <= MAX_PINNED_BYTES
        copy = devices.pinned_copy if fits else devices.host_copy
        result = data.map(copy) if isinstance(data, Batch) else map_tensors(copy, data)
        return result, pinned * fits
