"""Find, in a held-out batch, the columns that stand for those that a traced step pairs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._data.columns import (
    CLASS_WORDS,
    SCORE_WORDS,
    Form,
    Member,
    Scores,
    is_binary,
    is_vector,
)
from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._data.views import count_rows, is_mask, take_rows, texts_per_sample
from uniformity_monitor._locate.binding import names_of
from uniformity_monitor._locate.layers import tower_words
from uniformity_monitor._locate.trace import Trace, Value
from uniformity_monitor._locate.trained_pairs import Column, Label, TrainedPairs, threshold_of
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._torch.comparison import is_index, look_alike
from uniformity_monitor._torch.containers import (
    is_texts,
    last_key,
    named_inputs,
    named_tensors,
)
from uniformity_monitor._torch.roles import words

_RELATED, _UNRELATED = 4.0, 1.5
"""The bounds on `relatedness` above which rows surely belong together, and under which not."""
_COMPARED_ROWS, _COMPARED_COLUMNS = 256, 1024
_USUAL_FOLDS = 2, 3
_NEGATIVE_WORDS = {"neg", "negs", "negative", "negatives"}
_POSITIVE_WORDS = {"pos", "positive", "positives"}


@dataclass(frozen=True)
class Slot:
    """A column of the held-out batch."""

    key: str
    """The accessor of its main tensor."""
    member: Member | None = None

    def read(self, batch: Any) -> Any:
        return ViewPath((self.key,), member=self.member).read(batch)


@dataclass(frozen=True, eq=False)
class HeldOutColumns:
    trace: Trace
    raw: Any
    first: ViewPath
    """The view that the route was made for."""
    main: str
    """The accessor of the samples themselves in that view."""
    needed: Sequence[str]
    """The accessors of all that the route reads from that view."""

    def layout(self, pairs: TrainedPairs) -> list[ViewPath] | None:
        """Return the paths of the anchor, the positive and the hard negatives, if all are there."""
        assert pairs.positive is not None
        slots: dict[Column, Slot] = {}
        for column in (pairs.anchor, pairs.positive, *pairs.negatives):
            free = [slot for slot in self._slots(pairs) if slot not in slots.values()]
            if slot := self._slot_for(column, pairs, free, slots.get(pairs.anchor)):
                slots[column] = slot
        if not slots.keys() >= {pairs.anchor, pairs.positive}:
            return None
        # Held-out queries may have more passages than training's.
        keys = {slots[column].key for column in pairs.negatives if column in slots}
        is_all_paired = len(pairs.columns) == 2 + len(pairs.negatives)
        more = [s for s in self._slots(pairs) if s.key in keys and is_all_paired]
        order = list(dict.fromkeys([*slots.values(), *more]))
        if len(order) == 2 and order[1] == Slot(self._places[self.main]):
            # Either side may be the anchor, so the first view stays the first.
            order.reverse()
        first, second, *negatives = map(self._path, order)
        if first is None or second is None:
            return None
        if pairs.label:
            second = replace(second, scores=self._scores(pairs.label, order))
        return [first, second, *filter(None, negatives)]

    def folds(self, source: Value) -> set[int]:
        """Return the numbers of columns that this input may hold, if it is the step's only one."""
        if source.in_batch:
            return set(_USUAL_FOLDS)
        like = self._parts[self._places[self.main]]
        if isinstance(like, Tensor) and like.ndim == source.ndim + 1:
            return {like.shape[1]}
        # A plain loop may have joined some of the batch's entries before the model saw them.
        count = len(self._entries_as_slots("grouped", None))
        return {each for each in (*_USUAL_FOLDS, count) if 1 < each <= count}

    @cached_property
    def _parts(self) -> dict[str, Any]:
        return named_inputs(self.raw)

    @cached_property
    def _places(self) -> dict[str, str]:
        """The accessor in the batch of each entry of the first view."""
        prefix = "".join(self.first.steps)
        gathered = {f"[{name!r}]": step for name, step in self.first.gathered}
        keys = named_inputs(replace(self.first, member=None).read(self.raw))
        return {key: prefix + _substituted(key, gathered) for key in keys}

    def _slots(self, pairs: TrainedPairs) -> list[Slot]:
        """Return each column that is in the form of the route's input, in the batch's order."""
        own = self._places[self.main]
        like, anchor = self._parts[own], pairs.anchor.member
        if anchor and all(column.source is pairs.anchor.source for column in pairs.columns):
            if anchor.form == "stacked":
                # The route takes the stack apart itself.
                form: Form = "rolled" if texts_per_sample(self.first.read(self.raw)) else "sliced"
                return [Slot(own, Member(index, form)) for index in range(like.shape[1])]
            if pairs.anchor.source.in_batch:
                return [Slot(own, column.member) for column in pairs.columns]
            if like.ndim == pairs.anchor.source.ndim + 1:
                return [Slot(own, Member(index, "sliced")) for index in range(like.shape[1])]
        forms = (c.member.form for c in pairs.columns if c.member and c.member.form != "stacked")
        source = pairs.anchor.source
        return self._entries_as_slots(
            next(forms, "grouped"), source.key if source.in_batch else None
        )

    def _entries_as_slots(self, flat_form: Form, anchor: str | None) -> list[Slot]:
        own = self._places[self.main]
        like = self._parts[own]
        companions = {self._places.get(key) for key in self.needed} - {own}
        alike = {k: p for k, p in self._parts.items() if k not in companions and _is_like(p, like)}
        flat = [k for k, p in alike.items() if not isinstance(p, Tensor) or p.ndim == like.ndim]
        fewest = min(flat, key=lambda key: (key != anchor, count_rows(alike[key]), key != own))
        samples, slots = count_rows(alike[fewest]), []
        for key, part in alike.items():
            count, rest = divmod(count_rows(part), samples)
            if key not in flat:
                slots += [Slot(key, Member(i, "stacked")) for i in range(part.shape[1])]
            elif count == 1 and not rest:
                slots.append(Slot(key))
            elif not rest:
                slots += [Slot(key, Member(i, flat_form, fewest)) for i in range(count)]
        return slots

    def _slot_for(
        self, column: Column, pairs: TrainedPairs, free: list[Slot], anchor: Slot | None
    ) -> Slot | None:
        index = column.member.index if column.member else 0
        if column.source.in_batch and column.source.key in self._parts:
            own = (s for s in free if s.key == column.source.key)
            return next((s for s in own if (s.member.index if s.member else 0) == index), None)
        names = " ".join(names_of(column.source, self.trace))
        role = _POSITIVE_WORDS if column is pairs.positive else set()
        role = _NEGATIVE_WORDS if column in pairs.negatives else role
        trained = relatedness(_contents(pairs.anchor), _contents(column)) if anchor else 0.0
        every, main = self._slots(pairs), self._places[self.main]
        is_folded = all(each.source is column.source for each in pairs.columns)

        def held(slot: Slot) -> float:
            return relatedness(anchor.read(self.raw), slot.read(self.raw)) if anchor else 0.0

        def score(slot: Slot) -> tuple[object, ...]:
            roles = words(slot.key) & (_POSITIVE_WORDS | _NEGATIVE_WORDS)
            return (
                is_folded or bool(slot.member) == bool(column.member),
                roles <= role,
                bool(roles),
                last_key(slot.key) == last_key(main),
                len(tower_words(slot.key) & tower_words(names)),
                (held(slot) > _RELATED) == (trained > _RELATED),
                is_folded or not slot.member or slot.member.index == index,
                every.index(slot) == pairs.columns.index(column),
            )

        options = [s for s in free if look_alike(s.read(self.raw), _contents(column))]
        if column.source.in_batch:
            # Held-out batches have another form than training's, so names are all there is.
            options = [slot for slot in options if not words(slot.key) & CLASS_WORDS]
        # The loop may have made this column itself, and the entry may be something else.
        options = [s for s in options if trained <= _RELATED or held(s) >= _UNRELATED]
        return max(options, key=score, default=None)

    def _path(self, slot: Slot) -> ViewPath | None:
        """Return the path of a view like the first, with the slot's entries in place of its own."""
        own = self._places[self.main]
        if slot.key == own:
            is_whole = slot.member is not None and (slot.member.index, slot.member.form) == (
                0,
                "rolled",
            )
            return replace(self.first, member=None if is_whole else slot.member)
        if slot.key.endswith(self.main) and not self.first.gathered:
            steps = slot.key.removesuffix(self.main)
            if all(steps + key in self._parts for key in self.needed):
                return ViewPath((steps,), member=slot.member)
        found = {
            key: self._counterpart(place, own, slot.key) for key, place in self._places.items()
        }
        found[self.main] = slot.key
        kept = {key: place for key, place in found.items() if place}
        is_flat = all(key == f"[{last_key(key)!r}]" for key in kept)
        if not is_flat or not all(key in kept for key in self.needed if key in found):
            return None
        gathered = tuple((last_key(key), place) for key, place in kept.items())
        return ViewPath(gathered=gathered, member=slot.member)

    def _counterpart(self, place: str, main: str, other: str) -> str | None:
        """Return the entry that is to `other` as `place` is to `main`, such as its mask."""
        keys = list(self._parts)
        end = _shared_length(main[::-1], other[::-1])
        start = _shared_length(main, other)
        by_prefix = other[: len(other) - end] + place.removeprefix(main[: len(main) - end])
        by_suffix = place.removesuffix(main[start:]) + other[start:]
        position = keys.index(other) + keys.index(place) - keys.index(main)
        is_needed = place in (self._places.get(key) for key in self.needed)
        by_order = keys[position : position + 1] if is_needed and position >= 0 else []
        options = (key for key in (by_prefix, by_suffix, *by_order) if key not in (place, other))
        rows = count_rows(self._parts[other])
        for key in (each for each in options if each in self._parts):
            part, like = self._parts[key], self._parts[place]
            if _kind(part) == _kind(like) and count_rows(part) == rows:
                return key
        return None

    def _scores(self, label: Label, slots: Sequence[Slot]) -> Scores | None:
        value, is_graded = label.value, not is_binary(label.value.contents)
        sides = [slot.read(self.raw) for slot in slots[:2]]
        samples = count_rows(sides[0])
        vectors = {k: t for k, t in named_tensors(self.raw).items() if is_vector(t, samples)}
        fitting = [k for k, t in vectors.items() if t.is_floating_point() or not is_graded]
        fitting = [key for key in fitting if is_graded or is_binary(vectors[key])]
        by_name = sorted(fitting, key=lambda key: bool(words(key) & SCORE_WORDS))[-1:]
        keys = [value.key] if value.in_batch and value.key in vectors else by_name
        keys = [key for key in keys if key in fitting]
        if not keys:
            return None
        scores = torch.cat(
            [each.flatten().float().cpu() for each in (vectors[keys[0]], value.contents)]
        )
        threshold = threshold_of(scores.detach().numpy()) if is_graded else 0.0
        found = Scores(keys[0], threshold, label.match_above)
        if value.in_batch or is_graded:
            return found
        # A plain loop may have inverted the label before the trace saw it.
        matching, others = (
            relatedness(*(take_rows(side, rows.nonzero().flatten().tolist()) for side in sides))
            for rows in (found(self.raw), ~found(self.raw))
        )
        is_inverted = others > _RELATED and matching < _UNRELATED
        return replace(found, match_above=label.match_above != is_inverted)


def relatedness(first: Any, second: Any) -> float:
    """Return by how many standard errors inputs in the same row are more alike than others."""
    a, b = _features(first), _features(second)
    if a is None or b is None or a.shape != b.shape or len(a) < 3:
        return 0.0
    cosines = a @ b.T
    others = cosines[~torch.eye(len(a), dtype=torch.bool, device=a.device)]
    lead = (cosines.diagonal().mean() - others.mean()) / others.std().clamp_min(1e-6)
    return float(lead.nan_to_num()) * math.sqrt(len(a))


def are_related(first: Any, second: Any) -> bool:
    return relatedness(first, second) > _RELATED


def _features(data: Any) -> Tensor | None:
    """Return centred unit rows: some of the values, or else which tokens occur."""
    if not isinstance(data, Tensor) or not is_ordinary(data) or data.ndim < 2 or not len(data):
        return None
    rows = data.detach()[:_COMPARED_ROWS].flatten(1)
    if is_index(rows.dtype):
        bins = rows.long().cpu() % _COMPARED_COLUMNS
        rows = bins.new_zeros(len(rows), _COMPARED_COLUMNS).scatter_(1, bins, 1)
    rows = rows[:, :: math.ceil(rows.shape[1] / _COMPARED_COLUMNS)].float().cpu()
    return torch.nn.functional.normalize(rows - rows.mean(0))


def _contents(column: Column) -> Any:
    data = column.source.contents
    return column.member.read(data, None) if column.member else data


def _is_like(part: Any, like: Any) -> bool:
    """Return whether the part holds inputs like these, flat or stacked."""
    if _kind(part) != _kind(like) or not isinstance(part, Tensor):
        return _kind(part) == _kind(like)
    if part.ndim == like.ndim + 1:
        part = part.flatten(0, 1)
    if part.ndim != like.ndim:
        return False
    # Texts and crops may differ in length, but vectors and channels may not.
    ends = (part.size(axis) == like.size(axis) for axis in (1, -1) if part.ndim > 1)
    return is_index(part.dtype) or part.is_nested or any(ends)


def _kind(part: Any) -> object:
    if not isinstance(part, Tensor):
        return is_texts(part) or type(part)
    is_stacked = part.ndim == 3 and not part.is_nested
    return part.dtype, is_index(part.dtype) and is_mask(part.flatten(0, 1) if is_stacked else part)


def _shared_length(first: str, second: str) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _substituted(key: str, prefixes: Mapping[str, str]) -> str:
    found = (own + key.removeprefix(name) for name, own in prefixes.items() if key.startswith(name))
    return next(found, key)
