"""Keep the ranks' forward passes in step, since a forward pass may hold a collective."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from uniformity_monitor._base.peers import Peers
from uniformity_monitor._capture.containers import leaves
from uniformity_monitor._capture.data.batch import Batch


@contextmanager
def in_lockstep(
    batches: Generator[Batch, None, None], spare: Batch, peers: Peers
) -> Iterator[Generator[Batch, None, None]]:
    """As many batches, of as many rows, on every rank. One with none left runs `spare` for show.

    A fault in the body is told to the other ranks at the round that they are waiting in.
    """
    current = idle = replace(spare, keep=slice(0))
    others_wait = True

    def advance() -> int:
        nonlocal current
        real = next(batches, None)
        current = real or idle
        return real.rows if real else 0

    def rounds() -> Generator[Batch, None, None]:
        nonlocal others_wait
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
    """The batch with its rows repeated up to `rows`, if it is made of tensors alone."""
    own = batch.rows
    if own == rows or not own or not all(isinstance(v, Tensor | dict) for v in batch.views):
        return batch
    if any(tensor.is_nested for tensor in leaves(batch.views)):
        return batch

    def resize(tensor: Tensor) -> Tensor:
        per_sample = tensor.ndim and len(tensor) == own
        return tensor[torch.arange(rows, device=tensor.device) % own] if per_sample else tensor

    keep = slice(*batch.keep.indices(own))
    return replace(batch.map(resize), keep=keep)
