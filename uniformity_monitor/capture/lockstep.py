"""Keep the ranks' forward passes in step, since a forward pass may hold a collective."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from uniformity_monitor.capture.sources import Inputs
from uniformity_monitor.capture.views import count_rows, map_tensors
from uniformity_monitor.peers import Peers


@contextmanager
def in_lockstep(
    batches: Generator[Inputs, None, None], spare: list[Any], peers: Peers
) -> Iterator[Generator[Inputs, None, None]]:
    """As many batches, of as many rows, on every rank. One with none left runs `spare` for show.

    A fault in the body is told to the other ranks at the round that they are waiting in.
    """
    current = Inputs(0, spare, slice(0))
    others_wait = True

    def advance() -> int:
        nonlocal current
        real = next(batches, None)
        current = real or Inputs(0, spare, slice(0))
        return count_rows(real.views[0]) if real else 0

    def rounds() -> Generator[Inputs, None, None]:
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


def _resized(inputs: Inputs, rows: int) -> Inputs:
    """The batch with its rows repeated up to `rows`, if it is made of tensors alone."""
    own = count_rows(inputs.views[0])
    if own == rows or not own or not all(isinstance(v, Tensor | dict) for v in inputs.views):
        return inputs

    def resize(tensor: Tensor) -> Tensor:
        per_sample = tensor.ndim and len(tensor) == own
        return tensor[torch.arange(rows, device=tensor.device) % own] if per_sample else tensor

    keep = slice(*inputs.keep.indices(own))
    return replace(inputs, views=map_tensors(resize, inputs.views), keep=keep)
