"""The most samples that the model runs at once, which is halved when memory runs out."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from uniformity_monitor._core.errors import is_out_of_memory, without_frames
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.views import count_rows

_T = TypeVar("_T")


class BatchLimit:
    def __init__(self) -> None:
        self.rows: int | None = None
        """Larger batches are formed smaller, or else run in parts. None means no limit."""
        self._trained_rows = self._failed_rows = 0

    def reset(self, evaluated_rows: float, trained_rows: int | None = None) -> None:
        """Allow as many samples as training, or the user's own evaluation, runs at once."""
        self._trained_rows = self._trained_rows if trained_rows is None else trained_rows
        rows = max(self._trained_rows, evaluated_rows, 2)
        self.rows = int(rows) if self._trained_rows and rows < math.inf else None

    @contextmanager
    def running(self, view: Any) -> Iterator[None]:
        """Remember the size of the view if the block runs out of memory on it."""
        try:
            yield
        except RuntimeError as error:
            is_too_large = is_out_of_memory(error) and view is not None
            self._failed_rows = count_rows(view) if is_too_large else 0
            raise

    def attempts(self, peers: Peers) -> Iterator[AbstractContextManager[None]]:
        """Yield a context for each attempt at some work, until one does not run out of memory.

        Call on every rank in `peers`. The work must fail on all of them if it fails on one.
        """
        before, is_done = self.rows, False

        @contextmanager
        def attempt() -> Iterator[None]:
            nonlocal is_done
            self._failed_rows = 0
            try:
                yield
                is_done = True
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                without_frames(error)
                failed = max(peers.everyone(lambda: self._failed_rows))
                # An odd batch in parts of two has one part of three.
                was_not_split = failed > max(self.rows or failed, 3)
                if failed < 2 or was_not_split or self.rows == 1:
                    self.rows = before
                    raise
                self.rows = failed // 2

        while not is_done:
            yield attempt()
