"""A loader's batch as views and labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.containers import (
    entries,
    is_graph,
    leaves,
    map_tensors,
    outline,
    plain,
)
from uniformity_monitor._capture.layout import CLASS_WORDS, Place, find_layout
from uniformity_monitor._capture.roles import words
from uniformity_monitor._capture.views import count_rows, take_rows
from uniformity_monitor.functional._labels import as_labels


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

    def labels_of(self, rows: slice | list[int]) -> Tensor | None:
        return None if self.labels is None else self.labels[rows]

    def take(self, rows: slice) -> Batch:
        views = [take_rows(view, rows) for view in self.views]
        return Batch(views, self.labels_of(rows), self.number)

    def to(self, device: torch.device) -> Batch:
        return self.map(lambda tensor: tensor.to(device))

    def on_host(self) -> Batch:
        """A copy that training cannot write to."""
        return self.map(lambda tensor: tensor.detach().to("cpu", copy=True))


@dataclass
class Reader:
    """Turns one loader's batches into Batches, by the layout of the first."""

    views: Callable[[Any], Any] | None = None
    labels: Callable[[Any], Any] | bool | None = None
    gathers: bool = True
    """Whether tokens may be gathered with their mask. The user's functions expect them bare."""
    layout: list[Place] | None = None
    _label_places: list[Place | None] = field(default_factory=list)

    def __call__(self, raw: Any) -> Batch:
        views = self._views_of(raw)[:2]
        if len(set(map(count_rows, views))) > 1:
            raise SetupError(
                f"Views must hold the same samples, but these differ in length: {outline(views)}. "
                "Set views= to a function from a batch to the list of its views."
            )
        return Batch(views, self._labels_of(raw, count_rows(views[0])))

    def _labels_of(self, raw: Any, rows: int) -> Tensor | None:
        if callable(self.labels):
            try:
                return as_labels(self.labels(raw), rows).clone()
            except Exception as error:
                raise SetupError(
                    f"labels= failed on a batch of the form {outline(raw)}: {error}"
                ) from error
        if self.labels is None:
            self._label_places = self._label_places or [_find_labels(raw, rows)]
            # Labels that were only found are not worth a check.
            with suppress(KeyError, TypeError, ValueError):
                if place := self._label_places[0]:
                    return as_labels(place.read(raw), rows).clone()
        return None

    def _views_of(self, raw: Any) -> list[Any]:
        if self.views is None:
            self.layout = self.layout or find_layout(raw, gathers=self.gathers)
            try:
                return [place.read(raw) for place in self.layout]
            except KeyError as error:
                raise SetupError(
                    f"A batch of the form {outline(raw)} lacks {error}, which the first one had. "
                    "Set views= to a function that reads both forms."
                ) from error
        given = self.views(raw)
        if isinstance(given, list | tuple) and not given:
            raise SetupError(f"views= found no input in a batch of the form {outline(raw)}.")
        return list(given) if isinstance(given, list | tuple) else [given]


def is_empty(raw: Any) -> bool:
    """Whether a batch holds no sample, as when a collate function has dropped them all."""
    if isinstance(raw, Tensor):
        return not raw.ndim or not raw.size(0)
    if isinstance(plain(raw), dict | list | tuple):
        sized = [leaf for leaf in leaves(raw) if leaf.ndim]
        return all(map(is_empty, sized or entries(raw).values()))
    return raw is None


def _find_labels(batch: Any, rows: int) -> Place | None:
    """The last vector of whole numbers, one a sample, that repeats. An index does not."""
    found = [
        (len(part.unique()) < rows, order, place)
        for order, (place, part) in enumerate(_vectors(batch, Place()))
        if len(part) == rows
    ]
    return max(found)[2] if found else None


def _vectors(data: Any, place: Place, *, allowed: bool = True) -> Iterator[tuple[Place, Tensor]]:
    """Where entries have names, only those that are named as labels count."""
    if isinstance(data, Tensor):
        is_vector = not data.is_nested and data.shape[1:] in ((), (1,)) and data.ndim > 0
        is_whole = is_vector and (not data.is_floating_point() or bool((data % 1 == 0).all()))
        yield from [(place, data)] if allowed and is_whole else []
    named = is_graph(data) or isinstance(plain(data), dict)
    for step, part in entries(data).items():
        inner = Place((*place.steps, step))
        yield from _vectors(
            part, inner, allowed=bool(words(step) & CLASS_WORDS) if named else allowed
        )
