"""Helpers for sparse tensors, which lack many of the operations used on dense batches."""

from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._torch._compat import coo_components

_BY_ROW = torch.sparse_csr, torch.sparse_bsr
_BY_COLUMN = torch.sparse_csc, torch.sparse_bsc


def is_sparse(tensor: Tensor) -> bool:
    """Return whether the tensor has any sparse layout. `Tensor.is_sparse` covers only COO."""
    return tensor.layout in (torch.sparse_coo, *_BY_ROW, *_BY_COLUMN)


def components(tensor: Tensor) -> list[Tensor]:
    """Return a sparse tensor's index tensors and then its values, or a dense tensor alone."""
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMN:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return coo_components(tensor) if tensor.is_sparse else [tensor]


def bytes_of(tensor: Tensor) -> int:
    """Return the size in bytes of the entries that the tensor stores."""
    return sum(part.numel() * part.element_size() for part in components(tensor))


def as_coo(tensor: Tensor) -> Tensor:
    """Return the tensor in coalesced COO form."""
    return tensor.to_sparse_coo().coalesce()  # type: ignore[no-any-return]


def select_rows(tensor: Tensor, rows: slice | list[int]) -> Tensor:
    """Return `tensor[rows]` in the same layout, without making the tensor dense."""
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
    """Return the first rows of a tensor of any layout, as a dense tensor."""
    if not is_sparse(tensor):
        return tensor[:most]
    return select_rows(as_coo(tensor), slice(most)).to_dense()


def equal(first: Tensor, second: Tensor) -> bool:
    """Return `torch.equal` for tensors of any layout."""
    if first.layout != second.layout or first.shape != second.shape:
        return False
    return all(map(torch.equal, components(first), components(second)))
