"""Keep the ranks' forward passes in step, since a forward pass may run a collective."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.batch import Batch


@contextmanager
def in_lockstep(
    batches: Generator[Batch, None, None], spare: Callable[[], Batch], peers: Peers
) -> Iterator[Generator[Batch, None, None]]:
    """Give all ranks the same number of batches, with the same number of rows in each.

    A rank that has no batch left runs `spare`, whose rows are discarded. An error in the body is
    raised on the other ranks in the round that they are waiting in. Call on every rank.
    """
    current = Batch([])
    others_wait = True

    def advance() -> int:
        nonlocal current
        real = next(batches, None)
        current = real or replace(spare(), keep=slice(0))
        return real.rows if real else 0

    def rounds() -> Generator[Batch, None, None]:
        nonlocal others_wait
        # The source must restore its random states before the model's are restored.
        with closing(batches):
            while True:
                others_wait = False
                rows = max(peers.everyone(advance))
                if not rows:
                    return
                others_wait = True
                yield _resized(current, rows)

    with closing(batches):
        try:
            yield rounds()
        except Exception as error:
            if others_wait:
                peers.everyone(partial(_raise, error))
            raise


def _raise(error: Exception) -> NoReturn:
    raise error


def _resized(batch: Batch, rows: int) -> Batch:
    """Repeat the batch's samples until there are `rows` of them, unless they are packed."""
    own = batch.rows
    if own in (rows, 0):
        return batch
    resized = batch.take([row % own for row in range(rows)])
    keep = np.arange(own)[batch.keep].tolist()
    return replace(resized, keep=keep) if resized.rows == rows else batch
