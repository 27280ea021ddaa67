"""Read a loader's batch as views, labels and groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._core.errors import SetupError, blamed_on
from uniformity_monitor._data.columns import CLASS_WORDS, UnevenGroupsError, find_scores
from uniformity_monitor._data.layout import ViewPath, find_layout
from uniformity_monitor._data.views import count_rows, take_rows
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch.batch_classes import is_registered
from uniformity_monitor._torch.containers import (
    entries,
    is_graph,
    leaves,
    map_tensors,
    named_as_dict,
    outline,
    register_batch,
    to_device,
)
from uniformity_monitor._torch.roles import words
from uniformity_monitor._torch.sparse import is_sparse
from uniformity_monitor.functional._labels import as_groups, as_labels, is_one_partition

GROUPS_KEY = "uniformity_monitor.groups"
"""The key under which an adapter stores the column of groups, which its collator would drop."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class Batch:
    views: list[Any]
    """One view, or two views of the same samples."""
    labels: Tensor | None = None
    number: int = 0
    """The batch's index in its set, which seeds the random numbers that are drawn for it."""
    keep: slice | list[int] = field(default_factory=lambda: slice(None))
    """The rows to measure, since the budget may end inside a batch."""
    matches: Tensor | None = None
    """If pairs have a score, whether each pair is positive."""
    hard_negatives: list[Any] = field(default_factory=list)
    """Views in the form of the last view, whose samples do not match those of the first."""
    groups: Tensor | None = None
    group_names: Mapping[int, str] = field(default_factory=dict)
    places: tuple[int, ...] = ()
    """The indices of the samples in the held-out set, if they are known."""

    @property
    def rows(self) -> int:
        return count_rows(self.views[0])

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        return self._with_parts(lambda part: map_tensors(function, part))

    def take(self, rows: slice | list[int]) -> Batch:
        views, hard_negatives = (
            [take_rows(v, rows) for v in each] for each in (self.views, self.hard_negatives)
        )
        labels, matches, groups = (
            None if each is None else each[rows]
            for each in (self.labels, self.matches, self.groups)
        )
        places = tuple(np.array(self.places)[rows].tolist()) if self.places else ()
        parts: dict[str, Any] = {
            "labels": labels,
            "matches": matches,
            "groups": groups,
            "places": places,
        }
        return replace(self, views=views, hard_negatives=hard_negatives, keep=slice(None), **parts)

    def to(self, device: torch.device, stays: Callable[[Tensor], bool] | None = None) -> Batch:
        return self._with_parts(lambda part: to_device(part, device, stays))

    def on_host(self) -> Batch:
        """Return a CPU copy, which training cannot write to."""
        return self.map(host_copy)

    def _with_parts(self, function: Callable[[Any], Any]) -> Batch:
        names = "views", "labels", "matches", "hard_negatives", "groups"
        return replace(self, **{name: function(getattr(self, name)) for name in names})


@dataclass
class Reader:
    """Converts one loader's batches to Batches, using the layout of the first."""

    views: Callable[[Any], Any] | None = None
    labels: Callable[[Any], Any] | bool | None = None
    gathers: bool = True
    """Whether tokens may be gathered with their mask. The user's functions expect them bare."""
    towers: bool = False
    """Whether the whole batch is the one view, of which each tower takes a part."""
    layout: list[ViewPath] | None = None
    scores: Callable[[Any], Tensor | None] | None = None
    """A function from a batch to `Batch.matches`, if the adapter knows what the scores mean."""
    negatives: Callable[[Any], list[Any]] | None = None
    """A function from a batch to its columns of hard negatives, if the adapter knows them."""
    groups: Callable[[Any], Any] | str | None = None
    _may_lack: tuple[str, ...] = ()
    _has_read: bool = False
    _label_places: list[ViewPath | None] = field(default_factory=list)

    @staticmethod
    def of(settings: Settings) -> Reader:
        gathers = settings.forward is None and not callable(settings.augment)
        towers = settings.pair is not None
        return Reader(settings.views, settings.labels, gathers, towers, groups=settings.groups)

    def use_layout(self, layout: list[ViewPath] | None) -> None:
        """Read the views from these paths. With None, the next batch decides again."""
        self.layout, self._label_places = layout, []

    def allow_missing(self, *arguments: str) -> None:
        """Leave out "labels" or "groups", instead of raising, if the first batch has none."""
        self._may_lack = (*self._may_lack, *arguments)

    def __call__(self, raw: Any) -> Batch:
        register_batch(raw)
        whole = raw
        if isinstance(raw, Mapping) and GROUPS_KEY in raw:
            raw = {key: value for key, value in raw.items() if key != GROUPS_KEY}
        views = self._views_of(raw)
        in_layout = views[2:] if self.views is None else []
        hard_negatives = self.negatives(raw) if self.negatives else in_layout
        if self.towers and len(views) > 1:
            views, hard_negatives = (
                [tuple(views)],
                [(views[0], negative) for negative in hard_negatives],
            )
        views = views[:2]
        if len(set(map(count_rows, views))) > 1:
            raise SetupError(
                f"Views must hold the same samples, but these differ in length: {outline(views)}. "
                "Set views= to a function from a batch to the list of its views.",
                about=["views"],
            )
        rows = count_rows(views[0])
        if self.towers and self.scores is None:
            self.scores = find_scores(raw, rows) or _no_scores
        matches = self.scores(raw) if self.scores else self._matches_in_layout(raw)
        groups, names = self._groups_of(whole, rows) or (None, {})
        labels = self._labels_of(raw, rows, groups)
        self._has_read = True
        return Batch(
            views,
            labels,
            matches=matches,
            hard_negatives=hard_negatives,
            groups=groups,
            group_names=names,
        )

    def _matches_in_layout(self, raw: Any) -> Tensor | None:
        for scores in (place.scores for place in self.layout or () if place.scores):
            # A further set may hold matching pairs only.
            with suppress(KeyError):
                return scores(raw)
        return None

    def _groups_of(self, raw: Any, rows: int) -> tuple[Tensor, dict[int, str]] | None:
        if (given := self.groups) is None:
            return None
        find = given if callable(given) else partial(_column, given)
        return self._read_argument("groups", raw, lambda: as_groups(find(raw), rows))

    def _read_argument(self, argument: str, raw: Any, read: Callable[[], _T]) -> _T | None:
        try:
            return read()
        except Exception as error:
            if argument in self._may_lack and not self._has_read:
                setattr(self, argument, None)
                return None
            by_name = argument == "groups" and callable(self.groups) and isinstance(error, KeyError)
            advice = ". For a column that the collator drops, give its name." * by_name
            raise SetupError(
                f"{argument}= failed on a batch of the form {outline(raw)}: {error}{advice}"
            ) from error

    def _labels_of(self, raw: Any, rows: int, groups: Tensor | None) -> Tensor | None:
        if callable(find := self.labels):
            return self._read_argument("labels", raw, lambda: as_labels(find(raw), rows))
        # A tower's ids repeat as labels do, and a pair's label says nothing of either side alone.
        scored = [place.scores.key for place in self.layout or () if place.scores]
        if self.labels is None and not self.towers:
            self._label_places = self._label_places or [_find_labels(raw, rows, groups)]
            # Labels that were only guessed should not make a check fail.
            with suppress(KeyError, TypeError, ValueError):
                if (place := self._label_places[0]) and "".join(place.steps) not in scored:
                    return as_labels(place.read(raw), rows)
        return None

    def _views_of(self, raw: Any) -> list[Any]:
        if self.views is None and self.towers:
            return [raw if is_registered(raw) else named_as_dict(raw)]
        if self.views is None:
            self.layout = self.layout or find_layout(raw, gathers=self.gathers)
            try:
                return _columns_of(raw, self.layout)
            except KeyError as error:
                raise SetupError(
                    f"A batch of the form {outline(raw)} lacks {error}, which the first one had. "
                    "Set views= to a function that reads both forms.",
                    about=["views"],
                ) from error
        with blamed_on("views"):
            given = self.views(raw)
        if isinstance(given, list | tuple) and not given:
            raise SetupError(f"views= found no input in a batch of the form {outline(raw)}.")
        return list(given) if isinstance(given, list | tuple) else [given]


def is_empty(raw: Any) -> bool:
    """Return whether a batch holds no sample, as when a collate function has dropped them all."""
    if isinstance(raw, Tensor):
        return not raw.ndim or not raw.size(0)
    if isinstance(named_as_dict(raw), dict | list | tuple):
        sized = [leaf for leaf in leaves(raw) if leaf.ndim]
        return all(map(is_empty, sized or entries(raw).values()))
    return raw is None


def _columns_of(raw: Any, layout: list[ViewPath]) -> list[Any]:
    """Return the views. A batch whose groups are not all of one size gives only the first."""
    try:
        views = [place.read(raw) for place in layout]
    except UnevenGroupsError:
        return [layout[0].read(raw)]
    is_found_by_a_step = len(layout) > 2 or any(place.member for place in layout)
    return views[:1] if is_found_by_a_step and len(set(map(count_rows, views))) > 1 else views


def _column(name: str, batch: Any) -> Any:
    if isinstance(batch, Mapping) and GROUPS_KEY in batch:
        return batch[GROUPS_KEY]
    if isinstance(batch, Mapping) and name in batch:
        return batch[name]
    if not isinstance(batch, Mapping | Tensor) and hasattr(batch, name):
        return getattr(batch, name)
    raise LookupError(f"It has no column {name!r}. Name another, or give a function of the batch.")


def _find_labels(batch: Any, rows: int, groups: Tensor | None) -> ViewPath | None:
    """Find the last vector with an integer for each sample. Prefer repeats, which an index lacks.

    The groups are never taken as labels, since a tight class is success and a tight group is not.
    """

    def are_the_groups(part: Tensor) -> bool:
        if groups is None or not is_one_partition(part.flatten(), groups):
            return False
        # The first batch of a sorted set may have one class and one group.
        return part.data_ptr() == groups.data_ptr() or len(groups.unique()) > 1

    found = [
        (len(part.unique()) < rows, order, place)
        for order, (place, part) in enumerate(_vectors(batch, ViewPath()))
        if len(part) == rows and not are_the_groups(part)
    ]
    return max(found)[2] if found else None


def _no_scores(batch: Any) -> None:
    return None


def _vectors(
    data: Any, place: ViewPath, *, allowed: bool = True
) -> Iterator[tuple[ViewPath, Tensor]]:
    """Yield the integer vectors in the data. A named entry must be named like a label."""
    if isinstance(data, Tensor):
        is_dense = not (data.is_nested or is_sparse(data))
        is_vector = is_dense and data.shape[1:] in ((), (1,)) and data.ndim > 0
        is_whole = is_vector and (not data.is_floating_point() or bool((data % 1 == 0).all()))
        yield from [(place, data)] if allowed and is_whole else []
    named = is_graph(data) or isinstance(named_as_dict(data), dict)
    for step, part in entries(data).items():
        may_be_labels = bool(words(step) & CLASS_WORDS) if named else allowed
        yield from _vectors(part, place.inside(step), allowed=may_be_labels)
