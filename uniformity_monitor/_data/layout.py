"""Find where a loader's batches keep their views. The layout of one batch is used for all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._core.errors import UnclearViewsError
from uniformity_monitor._data.columns import CLASS_WORDS, Member, Scores
from uniformity_monitor._data.views import (
    INPUT_KEYS,
    MASK_KEY,
    count_rows,
    is_mask,
    texts_per_sample,
)
from uniformity_monitor._torch.containers import (
    entries,
    is_graph,
    last_key,
    named_as_dict,
    outline,
    part_at,
)
from uniformity_monitor._torch.roles import words

_INPUT_WORDS = {"image", "images", "img", "x", "input", "inputs", "pixel", "view", "views", "crops"}
_LABEL_WORDS = CLASS_WORDS | {"mask", "masks", "index", "idx"}


@dataclass(frozen=True)
class ViewPath:
    """The position of one view in a batch. A layout's third and later ones are hard negatives."""

    steps: tuple[str, ...] = ()
    """The accessor for each level, such as `[0]` or `.image`."""
    gathered: tuple[tuple[str, str], ...] = ()
    """If the view is a dict of several entries at that level, each key and its entry's accessor."""
    member: Member | None = None
    """Which of each sample's rows to take, if a sample has several there."""
    scores: Scores | None = None
    """The column that says which rows are matching pairs, if not all are."""

    def inside(self, step: str) -> ViewPath:
        return ViewPath((*self.steps, step))

    def read(self, batch: Any) -> Any:
        view = part_at(batch, "".join(self.steps))
        if self.gathered:
            view = {key: part_at(view, step) for key, step in self.gathered}
        view = view if isinstance(view, Tensor) else named_as_dict(view)
        return self.member.read(view, batch) if self.member else view

    def __str__(self) -> str:
        path = "batch" + "".join(self.steps)
        items = ", ".join(f"{key!r}: {path}{step}" for key, step in self.gathered)
        whole = f"{{{items}}}" if items else path
        return self.member.describe(whole) if self.member else whole


SearchResult = list[tuple[ViewPath, Any]]


def find_layout(batch: Any, *, gathers: bool) -> list[ViewPath]:
    """Return the paths of the first one or two views. `gathers` keeps tokens with their mask."""
    found = _find(batch, ViewPath(), gathers)
    if not found:
        raise UnclearViewsError(
            f"No input was found in a batch of the form {outline(batch)}. Set views= to a "
            "function from a batch to the list of its views, or held_out= to a loader of tensors."
        )
    if len({count_rows(view) for _, view in found[:2]}) > 1:
        # Only a training step shows which of a query's several passages is its positive.
        return [min(found[:2], key=lambda each: count_rows(each[1]))[0]]
    return [place for place, _ in found[:2]]


def possible_inputs(batch: Any, place: ViewPath | None = None) -> Iterator[ViewPath]:
    """Yield the path of every part of the batch that a model could take."""
    place = place or ViewPath()
    if whole := _as_views(batch, place, gathers=True):
        yield from (each for each, _ in whole if not each.member)
    elif isinstance(batch, Tensor):
        yield from [place] if batch.ndim else []
    if not is_graph(batch):
        for step, part in entries(batch).items():
            yield from possible_inputs(part, place.inside(step))


def _find(batch: Any, place: ViewPath, gathers: bool) -> SearchResult:
    if whole := _as_views(batch, place, gathers):
        return whole
    parts = {
        step: _find(part, place.inside(step), gathers)
        for step, part in entries(batch).items()
        if not words(step) & _LABEL_WORDS
    }
    found = {step: views for step, views in parts.items() if views}
    if not isinstance(named_as_dict(batch), dict):
        return _views_among(list(found.values()))
    named = {step: views for step, views in found.items() if words(step) & _INPUT_WORDS}
    chosen = list((named or found).values())
    # Entries that are lists of their own come from separate loaders.
    unrelated = any(isinstance(entries(batch)[step], list | tuple) for step in found)
    if not named and len(chosen) > 1 and (unrelated or len(_views_among(chosen)) == 1):
        raise UnclearViewsError(
            "More than one entry of the batch could be the input: "
            f"{', '.join(map(last_key, found))}. Choose with views=."
        )
    return _views_among(chosen)


def _as_views(batch: Any, place: ViewPath, gathers: bool) -> SearchResult:
    """Return the batch itself if it is a view, or else the token dicts that its entries form."""
    if isinstance(batch, Tensor) or is_graph(batch):
        return [(place, batch)] if is_graph(batch) or batch.ndim > 1 else []
    named = named_as_dict(batch)
    if isinstance(named, dict) and "input_ids" in named:
        second = [replace(place, member=Member(1, "rolled"))] if texts_per_sample(named) else []
        return [(place, named), *((each, replace(each, steps=()).read(named)) for each in second)]
    groups = _token_groups(entries(batch), by_name=isinstance(named, dict)) if gathers else []
    here = [ViewPath(gathered=tuple(group.items())) for group in groups]
    return [(replace(each, steps=place.steps), each.read(batch)) for each in here]


def _token_groups(parts: Mapping[str, Any], *, by_name: bool) -> list[dict[str, str]]:
    """Group entries that belong together, such as `a_input_ids` and `a_attention_mask`."""
    if not by_name:
        pairs = zip(parts.items(), list(parts.items())[1:], strict=False)
        return [
            {"input_ids": step, MASK_KEY: after}
            for (step, ids), (after, mask) in pairs
            if _is_integer(ids) and is_mask(mask) and not is_mask(ids) and ids.shape == mask.shape
        ]
    groups, steps = [], {last_key(step): step for step in parts}
    for key in steps:
        for main in (name for name in INPUT_KEYS if name in key):
            before, _, after = key.partition(main)
            group = {
                other.removeprefix(before).removesuffix(after): step
                for other, step in steps.items()
                if other.startswith(before) and other.endswith(after)
            }
            groups += [group] if MASK_KEY in group or main == "input_ids" else []
    return groups


def _views_among(parts: list[SearchResult]) -> SearchResult:
    """Return those candidates, from the parts of a batch, that are views of the same samples."""
    # Integer matrices are labels or masks, unless there is nothing else.
    parts = [part for part in parts if not _is_integer(part[0][1])] or parts
    for part in parts:
        if len(part) > 1:
            return part
    return [part[0] for part in parts if _alike(part[0][1], parts[0][0][1])]


def _is_integer(view: Any) -> bool:
    return isinstance(view, Tensor) and not view.is_floating_point() and view.dtype != torch.uint8


def _alike(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b)
    if (a.dtype, a.ndim, a.size(0)) != (b.dtype, b.ndim, b.size(0)):
        return False
    if a.is_nested or b.is_nested:
        return a.is_nested == b.is_nested
    # Crops and texts may differ in length, but vectors may not.
    return is_mask(a) == is_mask(b) if _is_integer(a) else a.size(1) == b.size(1)
