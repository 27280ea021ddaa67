"""Smaller batches for a model that has run out of memory."""

from collections.abc import Callable
from typing import TypeVar

from uniformity_monitor._core.errors import is_out_of_memory, without_frames
from uniformity_monitor._data.sources import Source
from uniformity_monitor._embed.embedder import Embedder

_T = TypeVar("_T")


def limit_rows(embedder: Embedder, source: Source, rows: int | None) -> None:
    """The source forms smaller batches if it can, since packed texts cannot be cut afterwards."""
    embedder.most_rows = source.most_rows = rows


def within_memory(
    work: Callable[[], _T], embedder: Embedder, source: Source, *, together: bool = True
) -> _T:
    """Begin again with half the rows until the work fits.

    If `together`, it is a collective, and `work` must fail on all ranks if it does on one.
    """
    before = embedder.most_rows
    while True:
        embedder.rows_that_failed = 0
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            without_frames(error)
            failed = embedder.rows_that_failed
            if together:
                failed = max(embedder.runtime.peers.everyone(lambda: embedder.rows_that_failed))
            # An odd batch in parts of two has one of three.
            was_not_cut = failed > max(embedder.most_rows or failed, 3)
            if failed < 2 or was_not_cut or embedder.most_rows == 1:
                limit_rows(embedder, source, before)
                raise
            limit_rows(embedder, source, failed // 2)
