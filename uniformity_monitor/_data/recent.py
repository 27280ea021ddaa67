"""The one bounded buffer for whatever is kept of training until the next check."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class RecentItems(Generic[_T]):
    """Keeps the latest items: just enough to have `rows` rows, and at most `max_bytes`.

    The newest item is kept whatever its size.
    """

    def __init__(self, rows: int, max_bytes: float = math.inf) -> None:
        self._wanted_rows, self._max_bytes = rows, max_bytes
        self._items: deque[tuple[_T, int, int]] = deque()
        self.rows = self._bytes = 0
        self.is_full = False

    def __iter__(self) -> Iterator[_T]:
        return (item for item, _, _ in self._items)

    def make_room(self, rows: int, nbytes: int = 0) -> None:
        """Drop the oldest items that a new one of this size would push out."""
        while self._items and (
            self.rows + rows - self._items[0][1] >= self._wanted_rows
            or self._bytes + nbytes > self._max_bytes
        ):
            _, old_rows, old_bytes = self._items.popleft()
            self.rows, self._bytes = self.rows - old_rows, self._bytes - old_bytes
            self.is_full = True

    def add(self, item: _T, rows: int, nbytes: int = 0) -> None:
        self.make_room(rows, nbytes)
        self._items.append((item, rows, nbytes))
        self.rows, self._bytes = self.rows + rows, self._bytes + nbytes
        self.is_full |= self.rows >= self._wanted_rows

    def clear(self) -> None:
        self._items.clear()
        self.rows = self._bytes = 0
        self.is_full = False
