"""Find which entries of a batch each tower reads, by rolling each entry among the samples."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import are_equal, count_rows
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._torch.containers import entries, leaves, map_tensors


def entries_read(embedder: Embedder, view: Any) -> dict[str, tuple[str, ...]]:
    """Return the entries that change each tower's output, or else those that could not be varied.

    Every rank runs the model equally often, whatever its samples are.
    """
    before = embedder.embed(Batch([view]))[0]
    moving: dict[str, list[str]] = {name: [] for name in embedder.pair or () if name in before}
    untried = []
    for step, part in entries(view).items():
        other, after = _rolled(view, part), None
        with suppress(Exception):
            after = embedder.embed(Batch([other]))[0]
        if after is None or are_equal(entries(other)[step], part):
            untried.append(step)
            continue
        for name, steps in moving.items():
            steps += [] if torch.equal(after[name], before[name]) else [step]
    return {name: tuple(steps or untried) for name, steps in moving.items()}


def _rolled(view: Any, part: Any) -> Any:
    """Return the view with each sample's `part` given to the next, which keeps values in range."""
    rows, own = count_rows(view), leaves(part)
    if isinstance(part, list | tuple) and not own and type(view) in (dict, list, tuple):
        # These are texts, for a tower that tokenises them itself.
        def moved(entry: Any) -> Any:
            return type(part)([*part[1:], *part[:1]]) if entry is part else entry

        by_key = isinstance(view, dict)
        return {k: moved(v) for k, v in view.items()} if by_key else type(view)(map(moved, view))
    if any(tensor.is_nested or (tensor.numel() > 1 and len(tensor) != rows) for tensor in own):
        return view

    def roll(tensor: Tensor) -> Tensor:
        chosen = tensor.ndim and any(tensor is each for each in own)
        return tensor.roll(1, 0) if chosen else tensor

    return map_tensors(roll, view)
