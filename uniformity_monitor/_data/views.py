"""Helpers for views. A view is a model's input: a tensor, a dict of tokens, or a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from uniformity_monitor._torch.containers import is_graph, leaves, map_tensors
from uniformity_monitor._torch.sparse import equal, is_sparse, select_rows

INPUT_KEYS = ("input_ids", "input_values", "input_features", "inputs_embeds", "pixel_values")
MASK_KEY = "attention_mask"


def count_rows(view: Any) -> int:
    """Return the number of samples in a view. The samples of a single graph are its nodes."""
    if type(view) is Tensor and view.ndim:
        return view.size(0)
    if is_graph(view):
        return int(view.num_graphs if hasattr(view, "num_graphs") else view.num_nodes)
    if (starts := packed_starts(view)) is not None:
        return len(starts)
    if isinstance(view, PackedSequence):
        return int(view.batch_sizes[0])
    main = main_tensor(view)
    return len(view) if main is None else main.size(0)


def packed_starts(view: Any) -> Tensor | None:
    """Return the offset of each text, if the tokens are packed end to end without padding."""
    for key, end in (("offsets", None), ("cu_seq_lens_q", -1)):
        if isinstance(view, Mapping) and "input_ids" in view and isinstance(view.get(key), Tensor):
            return view[key][:end] if view[key].ndim == 1 else None
    return None


def main_tensor(view: Any) -> Tensor | None:
    """Return the tensor that holds the samples themselves, and not their mask or edges."""
    if isinstance(view, Mapping):
        view = [*(view.get(key) for key in INPUT_KEYS), view]
    elif is_graph(view):
        view = [getattr(view, "x", None), view]
    return next((leaf for leaf in leaves(view) if leaf.ndim), None)


def mask_of(view: Any) -> Tensor | None:
    """Return the view's attention mask, if it has one."""
    mask = view.get(MASK_KEY) if isinstance(view, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def node_to_graph(view: Any) -> Tensor | None:
    """Return the graph index of each node, if the view is a batch of graphs."""
    owners = getattr(view, "batch", None) if is_graph(view) else None
    return owners if isinstance(owners, Tensor) else None


def is_mask(tensor: Any) -> bool:
    """Return whether this is a matrix of zeros and ones."""
    matrix = isinstance(tensor, Tensor) and tensor.ndim == 2 and not tensor.is_nested
    return matrix and not is_sparse(tensor) and bool(((tensor == 0) | (tensor == 1)).all())


def texts_per_sample(view: Any) -> int:
    """Return k if the tokens are N×k×T (a text, its positive and perhaps a negative), or else 0."""
    ids = view.get("input_ids") if isinstance(view, Mapping) else None
    stacked = isinstance(ids, Tensor) and not ids.is_nested and ids.ndim == 3
    return ids.shape[1] if ids is not None and stacked and ids.shape[1] in (2, 3) else 0


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two views hold the same tensors, or the same texts."""
    ours, theirs = leaves(first), leaves(second)
    if not ours:
        return isinstance(first, list | tuple) and bool(first == second)
    return len(ours) == len(theirs) and all(
        not a.is_nested and a.dtype == b.dtype and equal(a, b)
        for a, b in zip(ours, theirs, strict=True)
    )


def take_rows(view: Any, rows: slice | list[int]) -> Any:
    """Select samples. A single graph and packed texts cannot be split, so they stay whole."""
    total = count_rows(view)
    if packed_starts(view) is not None or isinstance(view, PackedSequence):
        return view
    if isinstance(view, Mapping) and "edge_index" in view:
        # Its edges would point past the nodes that are kept.
        return view
    if is_graph(view):
        whole = not hasattr(view, "num_graphs") or len(_some(range(total), rows)) == total
        return view if whole else type(view).from_data_list(view[rows])
    if isinstance(view, list | tuple) and not leaves(view):
        return _some(view, rows)
    if type(view) in (dict, list, tuple):
        # Texts may come with tensors, for a tower that tokenises them itself.
        def take_texts(part: Any) -> Any:
            texts = isinstance(part, list | tuple) and all(isinstance(t, str) for t in part)
            return _some(part, rows) if texts and len(part) == total else part

        by_key = isinstance(view, dict)
        view = (
            {k: take_texts(v) for k, v in view.items()}
            if by_key
            else type(view)(map(take_texts, view))
        )

    def take(tensor: Tensor) -> Tensor:
        if tensor.is_nested:
            return torch.nested.nested_tensor(
                list(_some(tensor.unbind(), rows)), layout=tensor.layout
            )
        if not tensor.ndim or len(tensor) != total:
            return tensor
        return select_rows(tensor, rows) if is_sparse(tensor) else tensor[rows]

    return map_tensors(take, view)


def _some(items: Sequence[Any], rows: slice | list[int]) -> Sequence[Any]:
    return items[rows] if isinstance(rows, slice) else [items[row] for row in rows]


def count_kept(keep: slice | list[int], total: int) -> int:
    return len(range(total)[keep] if isinstance(keep, slice) else keep)
