"""Hash inputs to find duplicate samples, which have equal embeddings in any model."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._data.views import MASK_KEY, count_rows, packed_starts
from uniformity_monitor._measure.samples import padded
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.containers import entries, is_graph, is_texts
from uniformity_monitor._torch.sparse import as_coo, is_sparse
from uniformity_monitor.functional._labels import as_labels
from uniformity_monitor.functional._repeats import hash_weights
from uniformity_monitor.functional._rows import pooled
from uniformity_monitor.functional._stack import lines_in_a_block

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_MAX_BUFFERED_BYTES = 2**24

_Piece = tuple[Tensor, Tensor | None]
"""A tensor of a view that has a row for each sample, and its padding mask."""


class InputHashes:
    """Computes a hash of each sample's input, or 0 if the input cannot be hashed.

    Small views are buffered and hashed together, so do not write to a view after adding it.
    """

    def __init__(self, parts: Sequence[str] = ()) -> None:
        """Hash only the entries of a view that `parts` names, or by default all of them."""
        self._parts = parts
        self._buffered: list[list[_Piece]] = []
        self._rows = self._bytes = 0
        self._hashed: list[tuple[int, list[Tensor]]] = []
        """For each group of buffered views, the number of rows and the hashes of each piece."""
        self._weights = cache(hash_weights)

    def add(self, view: Any) -> None:
        rows = count_rows(view)
        found = _pieces_of_entries(view, rows, self._parts) if self._parts else _pieces(view, rows)
        pieces = [each for each in found if each] if all(found) else []
        size = sum(tensor.nbytes for tensor, _ in pieces)
        is_unlike = bool(self._buffered) and _form(pieces) != _form(self._buffered[0])
        if is_unlike or self._bytes + size > _MAX_BUFFERED_BYTES:
            self._hash()
        self._buffered.append(pieces)
        self._rows, self._bytes = self._rows + rows, self._bytes + size

    def result(self, device: torch.device) -> Tensor:
        self._hash()
        runs = groupby(self._hashed, lambda each: [column.device for column in each[1]])
        return pooled([self._combined(list(run), device) for _, run in runs])

    def _hash(self) -> None:
        columns = []
        for pieces in zip(*self._buffered, strict=True):
            masks = [mask for _, mask in pieces if mask is not None]
            tensor = padded([tensor for tensor, _ in pieces])
            columns.append(self._hash_tensor(tensor, padded(masks) if masks else None))
        self._hashed += [(self._rows, columns)] if self._buffered else []
        self._buffered, self._rows, self._bytes = [], 0, 0

    def _combined(self, runs: list[tuple[int, list[Tensor]]], device: torch.device) -> Tensor:
        by_piece = zip(*(columns for _, columns in runs), strict=True)
        columns = [devices.moved(pooled(each), device) for each in by_piece]
        if not columns:
            return torch.zeros(sum(rows for rows, _ in runs), dtype=torch.int64, device=device)
        return (torch.stack(columns, 1) * self._weights(len(columns), device)).sum(1) * 2 + 1

    def _hash_tensor(self, tensor: Tensor, mask: Tensor | None) -> Tensor:
        """Return a weighted sum of each row's bits. Zeros and masked tokens add nothing."""
        values = tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
        if values.is_floating_point() or values.is_complex():
            values = values.contiguous().view(_BITS.get(values.element_size(), torch.int32))
        if mask is not None:
            real = devices.moved(mask, values.device) != 0
            weights = self._weights(values.shape[1] + 1, values.device)
            return ((values + 1) * real * weights[real.cumsum(1)]).sum(1)
        weights = self._weights(values.shape[1], values.device)
        height = lines_in_a_block(values, values.shape[1] + 1)
        values = values if values.dtype.is_signed else values.long()
        blocks = values.split(height) if len(values) > height else [values]
        return pooled([(block * weights).sum(1) for block in blocks])


def _form(pieces: list[_Piece]) -> list[object]:
    return [(t.dtype, t.device, t.ndim, t.shape[2:], mask is None) for t, mask in pieces]


def _pieces(data: Any, rows: int, mask: Tensor | None = None) -> list[_Piece | None]:
    """Return a piece for each leaf of `data`, or None for a leaf without a row per sample."""
    if isinstance(data, Tensor):
        if is_sparse(data) and data.ndim and len(data) == rows:
            return [(_hash_sparse(data), None)]
        if not is_ordinary(data):
            return [None]
        if not data.ndim or len(data) != rows:
            return [None] * (data.numel() > 1)
        is_masked = mask is not None and data.shape == mask.shape and not data.is_floating_point()
        return [(data, mask if is_masked else None)]
    if data is None or isinstance(data, str | Number):
        return []
    if (starts := packed_starts(data)) is not None:
        return [(_hash_packed(data["input_ids"].flatten(), starts), None)]
    if is_texts(data):
        return [(as_labels(data, rows), None) if len(data) == rows else None]
    return [None] if is_graph(data) or not entries(data) else _pieces_of_entries(data, rows)


def _pieces_of_entries(data: Any, rows: int, parts: Sequence[str] = ()) -> list[_Piece | None]:
    named = entries(data)
    return [
        each
        for step in parts or named
        for each in _pieces(named[step], rows, _mask_beside(data, step))
    ]


def _mask_beside(data: Any, step: str) -> Tensor | None:
    """Return this entry's tokenizer mask, such as `query_attention_mask` for `query_input_ids`."""
    for key, mask in data.items() if isinstance(data, Mapping) else ():
        named = isinstance(key, str) and key.endswith(MASK_KEY)
        fits = named and step.startswith(f"['{key.removesuffix(MASK_KEY)}")
        if fits and isinstance(mask, Tensor) and mask.dtype == torch.int64 and mask.ndim == 2:
            return mask
    return None


def _hash_sparse(tensor: Tensor) -> Tensor:
    """Return a weighted sum of the bits of each row's stored values, without densifying."""
    stored = as_coo(tensor.detach())
    values, (owners, *axes) = stored.values(), stored.indices()
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    if values.is_floating_point() or values.is_complex():
        values = values.contiguous().view(_BITS.get(values.element_size(), torch.int32))
    sums = (values.long() * hash_weights(values.shape[1], values.device)).sum(1)
    for index, size in zip(axes, tensor.shape[1:], strict=False):
        sums = sums * hash_weights(size, values.device)[index]
    return sums.new_zeros(len(tensor)).index_add_(0, owners, sums)


def _hash_packed(tokens: Tensor, starts: Tensor) -> Tensor:
    places = torch.arange(len(tokens), device=tokens.device)
    owners = (torch.searchsorted(starts.long(), places, right=True) - 1).clamp_min(0)
    weights = hash_weights(len(tokens), tokens.device)[places - starts[owners]]
    return places.new_zeros(len(starts)).index_add_(0, owners, (tokens.long() + 1) * weights)
