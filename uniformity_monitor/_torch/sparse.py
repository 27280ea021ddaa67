"""Sparse tensors, which lack many of the operations that a dense batch is handled with."""

from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._torch._compat import coo_components

_BY_ROW = torch.sparse_csr, torch.sparse_bsr
_BY_COLUMN = torch.sparse_csc, torch.sparse_bsc


def is_sparse(tensor: Tensor) -> bool:
    """In any layout. `Tensor.is_sparse` is true only for COO."""
    return tensor.layout in (torch.sparse_coo, *_BY_ROW, *_BY_COLUMN)


def components(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold its indices and, last, its values. A dense one is its own."""
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMN:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return coo_components(tensor) if tensor.is_sparse else [tensor]


def bytes_of(tensor: Tensor) -> int:
    """The size of the entries that it stores."""
    return sum(part.numel() * part.element_size() for part in components(tensor))


def as_coo(tensor: Tensor) -> Tensor:
    """With each entry stored once, in order."""
    return tensor.to_sparse_coo().coalesce()  # type: ignore[no-any-return]


def select_rows(tensor: Tensor, rows: slice | list[int]) -> Tensor:
    """`tensor[rows]` in the same layout, without making it dense."""
    chosen = range(len(tensor))[rows] if isinstance(rows, slice) else rows
    index = torch.tensor(chosen, dtype=torch.int64, device=tensor.device)
    selected: Any = as_coo(tensor).index_select(0, index).coalesce()
    if tensor.is_sparse:
        return selected  # type: ignore[no-any-return]
    is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = None
    if is_blocked:
        height, width = tensor.values().shape[1:3]
        block = (1 if len(chosen) % height else height), width
    if tensor.ndim - tensor.dense_dim() > 2:
        # torch cannot convert a batch of matrices from COO.
        selected = selected.to_dense()
    return selected.to_sparse(layout=tensor.layout, blocksize=block)  # type: ignore[no-any-return]


def dense_rows(tensor: Tensor, most: int) -> Tensor:
    """The first rows of a tensor of any layout."""
    if not is_sparse(tensor):
        return tensor[:most]
    return select_rows(as_coo(tensor), slice(most)).to_dense()


def equal(first: Tensor, second: Tensor) -> bool:
    """`torch.equal` for tensors of any layout."""
    if first.layout != second.layout or first.shape != second.shape:
        return False
    return all(map(torch.equal, components(first), components(second)))
