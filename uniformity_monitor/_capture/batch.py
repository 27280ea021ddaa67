"""A loader's batch as views and labels. A view is a tensor, or a text model's dict of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.containers import leaves, map_tensors, outline
from uniformity_monitor._capture.roles import words

_INPUT_WORDS = {"image", "images", "img", "x", "input", "inputs", "pixel", "view", "views", "crops"}
_CLASS_WORDS = {"label", "labels", "target", "targets", "y"}
_LABEL_WORDS = _CLASS_WORDS | {"mask", "masks", "index", "idx"}


@dataclass(frozen=True)
class Batch:
    views: list[Any]
    """One, or two of the same samples."""
    labels: Tensor | None = None
    number: int = 0
    """Its place in its source, which seeds whatever is drawn for it."""
    keep: slice = field(default_factory=lambda: slice(None))
    """The rows that count, since the budget may end inside a batch."""

    @property
    def rows(self) -> int:
        return count_rows(self.views[0])

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        views, labels = map_tensors(function, [self.views, self.labels])
        return replace(self, views=views, labels=labels)

    def to(self, device: torch.device) -> Batch:
        return self.map(lambda tensor: tensor.to(device))

    def on_host(self) -> Batch:
        """A copy that training cannot write to."""
        return self.map(lambda tensor: tensor.detach().to("cpu", copy=True))


ToBatch = Callable[[Any], Batch]


def to_batch(raw: Any, views: Callable[[Any], Any] | None = None) -> Batch:
    found = _split_views(raw, views)
    return Batch(found, _find_labels(raw, count_rows(found[0])))


def _split_views(batch: Any, custom: Callable[[Any], Any] | None = None) -> list[Any]:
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
    tensors = [leaf for leaf in leaves(_plain(view)) if leaf.ndim]
    return len(tensors[0] if tensors else view)


def _plain(data: Any) -> Any:
    """Dataclasses and named tuples as dicts, so that their names can be read."""
    if is_dataclass(data) and not isinstance(data, Mapping):
        return {each.name: getattr(data, each.name) for each in fields(data)}
    if isinstance(data, tuple) and hasattr(data, "_asdict"):
        return data._asdict()
    return dict(data) if isinstance(data, Mapping) else data


def _find_labels(batch: Any, rows: int) -> Tensor | None:
    """The last vector of whole numbers, one a sample. An index usually comes before it."""
    batch = _plain(batch)
    if isinstance(batch, dict):
        batch = [value for key, value in batch.items() if words(str(key)) & _CLASS_WORDS]
    parts = reversed(batch) if isinstance(batch, list | tuple) else ()
    return next((part for part in parts if _is_integer(part) and part.shape == (rows,)), None)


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
