"""Which samples have the same input, since equal inputs give equal rows in any model."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._capture._compat import is_ordinary
from uniformity_monitor._capture.containers import entries, is_graph
from uniformity_monitor._capture.data.views import MASK_KEY, count_rows, packed_starts
from uniformity_monitor.functional._labels import as_labels
from uniformity_monitor.functional._repeats import hash_weights
from uniformity_monitor.functional._stack import lines_in_a_block

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def input_hashes(view: Any, device: torch.device, parts: Sequence[str] = ()) -> Tensor:
    """A number for each sample, equal where the inputs are, and 0 where that cannot be told.

    `parts` are the entries of the view that count, and by default all do.
    """
    rows = count_rows(view)
    found = _of_entries(view, rows, parts) if parts else _hashes(view, rows)
    if not found or any(each is None for each in found):
        return torch.zeros(rows, dtype=torch.int64, device=device)
    columns = torch.stack([each.to(device) for each in found if each is not None], 1)
    return (columns * hash_weights(columns.shape[1], device)).sum(1) * 2 + 1


def _hashes(data: Any, rows: int, mask: Tensor | None = None) -> list[Tensor | None]:
    """One for each thing inside `data`, or None for one that is not laid out by sample."""
    if isinstance(data, Tensor):
        if not is_ordinary(data):
            return [None]
        by_sample = data.ndim > 0 and len(data) == rows
        return [_of_tensor(data, mask)] if by_sample else [None] * (data.numel() > 1)
    if data is None or isinstance(data, str | Number):
        return []
    if (starts := packed_starts(data)) is not None:
        return [_of_packed(data["input_ids"].flatten(), starts)]
    if isinstance(data, list | tuple) and data and all(isinstance(text, str) for text in data):
        return [as_labels(data, rows) if len(data) == rows else None]
    return [None] if is_graph(data) or not entries(data) else _of_entries(data, rows)


def _of_entries(data: Any, rows: int, parts: Sequence[str] = ()) -> list[Tensor | None]:
    named = entries(data)
    return [
        each
        for step in parts or named
        for each in _hashes(named[step], rows, _mask_beside(data, step))
    ]


def _mask_beside(data: Any, step: str) -> Tensor | None:
    """A tokenizer's mask for this entry: `query_attention_mask` for `query_input_ids`."""
    for key, mask in data.items() if isinstance(data, Mapping) else ():
        named = isinstance(key, str) and key.endswith(MASK_KEY)
        fits = named and step.startswith(f"['{key.removesuffix(MASK_KEY)}")
        if fits and isinstance(mask, Tensor) and mask.dtype == torch.int64 and mask.ndim == 2:
            return mask
    return None


def _of_tensor(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """A weighted sum of the values' bits, to which neither zeros nor masked tokens add."""
    values = tensor.detach().reshape(len(tensor), -1)
    if values.is_floating_point() or values.is_complex():
        values = values.contiguous().view(_BITS.get(values.element_size(), torch.int32))
    weights = hash_weights(values.shape[1] + 1, values.device)
    if mask is not None and tensor.shape == mask.shape and not tensor.is_floating_point():
        real = mask.to(values.device) != 0
        return ((values + 1) * real * weights.take(real.cumsum(1))).sum(1)
    blocks = values.split(lines_in_a_block(values, values.shape[1] + 1))
    return torch.cat([(block.long() * weights[1:]).sum(1) for block in blocks])


def _of_packed(tokens: Tensor, starts: Tensor) -> Tensor:
    places = torch.arange(len(tokens), device=tokens.device)
    owners = (torch.searchsorted(starts.long(), places, right=True) - 1).clamp_min(0)
    weights = hash_weights(len(tokens), tokens.device).take(places - starts.take(owners))
    return places.new_zeros(len(starts)).index_add_(0, owners, (tokens.long() + 1) * weights)
