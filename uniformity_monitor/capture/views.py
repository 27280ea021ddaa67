"""Split a batch into its views. A view is a tensor, or a dict of tensors for a text model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from uniformity_monitor.capture.roles import words
from uniformity_monitor.errors import SetupError

_INPUT_WORDS = {"image", "images", "img", "x", "input", "inputs", "pixel", "view", "views", "crops"}
_LABEL_WORDS = {"label", "labels", "target", "targets", "y", "mask", "masks", "index", "idx"}


def split_views(batch: Any, custom: Callable[[Any], Any] | None = None) -> list[Any]:
    """The first two views of the batch, or its only one."""
    if custom is None:
        views = _find_views(batch)
    else:
        given = custom(batch)
        views = list(given) if isinstance(given, list | tuple) else [given]
    if not views:
        raise SetupError(
            f"No input was found in a batch of the form {outline(batch)}. Set views= to a "
            "function from a batch to the list of its views, such as `lambda batch: [batch[0]]`, "
            "or held_out= to a loader of tensors."
        )
    if len({count_rows(view) for view in views[:2]}) > 1:
        raise SetupError(
            f"Views must hold the same samples, but these differ in length: {outline(views)}. "
            "Set views= to a function from a batch to the list of its views."
        )
    return views[:2]


def count_rows(view: Any) -> int:
    """The samples in a view."""
    if hasattr(view, "num_graphs"):
        return int(view.num_graphs)
    tensors = [leaf for leaf in tree_leaves(_plain(view)) if isinstance(leaf, Tensor) and leaf.ndim]
    return len(tensors[0] if tensors else view)


def map_tensors(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    return tree_map_only(Tensor, function, data)


def outline(data: Any) -> str:
    """The structure of a batch or an output, for a message."""
    if isinstance(data, Tensor):
        return f"{str(data.dtype).removeprefix('torch.')}{list(data.shape)}"
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list | tuple):
        return "(" + ", ".join(map(outline, data[:6])) + (", ...)" if len(data) > 6 else ")")
    return type(data).__name__


def _plain(data: Any) -> Any:
    """Dataclasses and named tuples as dicts, so that their names can be read."""
    if is_dataclass(data) and not isinstance(data, Mapping):
        return {field.name: getattr(data, field.name) for field in fields(data)}
    if isinstance(data, tuple) and hasattr(data, "_asdict"):
        return data._asdict()
    return dict(data) if isinstance(data, Mapping) else data


def _find_views(batch: Any) -> list[Any]:
    batch = _plain(batch)
    if isinstance(batch, Tensor):
        return [batch] if batch.ndim > 1 else []
    if isinstance(batch, dict):
        return [batch] if "input_ids" in batch else _views_in_mapping(batch)
    if isinstance(batch, list | tuple):
        return _views_among([_find_views(part) for part in batch])
    return []


def _views_in_mapping(batch: dict[Any, Any]) -> list[Any]:
    found = {
        str(key): views
        for key, value in batch.items()
        if not words(str(key)) & _LABEL_WORDS and (views := _find_views(value))
    }
    named = {key: views for key, views in found.items() if words(key) & _INPUT_WORDS}
    parts = list((named or found).values())
    # Entries that are batches of their own come from separate loaders.
    unrelated = any(isinstance(batch.get(key), list | tuple | Mapping) for key in found)
    if not named and len(parts) > 1 and (unrelated or len(_views_among(parts)) == 1):
        raise SetupError(
            f"More than one entry of the batch could be the input: {', '.join(found)}. "
            f"Choose with views=lambda batch: [batch[{next(iter(found))!r}]]."
        )
    return _views_among(parts)


def _views_among(parts: list[list[Any]]) -> list[Any]:
    """Of the candidates in each part of a batch, those that are views of one another."""
    parts = [part for part in parts if part]
    # Integer matrices are labels or masks, unless there is nothing else.
    parts = [part for part in parts if not _is_integer(part[0])] or parts
    for part in parts:
        if len(part) > 1:
            return part
    return [part[0] for part in parts if _alike(part[0], parts[0][0])]


def _is_integer(view: Any) -> bool:
    return isinstance(view, Tensor) and not view.is_floating_point() and view.dtype != torch.uint8


def _alike(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b)
    # Crops of images and sounds may differ in size, and vectors may not.
    return a.dtype == b.dtype and a.ndim == b.ndim and a.shape[:2] == b.shape[:2]
