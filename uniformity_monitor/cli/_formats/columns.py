"""Among named columns, the embedding: one column of vectors, or a run of numbered columns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._formats import vectors
from uniformity_monitor.cli._formats.vectors import SHORT
from uniformity_monitor.cli._labels import label_vector, require_label_key
from uniformity_monitor.cli._matrix import Matrix, Request
from uniformity_monitor.cli._tables.columns import Choice
from uniformity_monitor.cli._tables.layout import Layout

Sample = Mapping[str, Sequence[Any]]
"""The first values of each column."""

SAMPLE_ROWS = 200

UNSEEN = object()
"""Stands in a sample for vectors that a schema promises and the first rows lack."""


@dataclass(frozen=True)
class Candidate:
    """What may be the embedding.

    Attributes:
        width: The usual length of its first vectors, or 0 if the first rows have none.
        whole: Whether it holds integers, as token ids do.
        parts: Its columns, if it has one for each dimension.
    """

    name: str
    width: int
    whole: bool = False
    parts: tuple[str, ...] = ()

    @property
    def is_short(self) -> bool:
        return 0 < self.width <= SHORT

    def __str__(self) -> str:
        kind = "columns" if self.parts else "integers" if self.whole else "floats"
        return f"{self.name!r} ({self.width:,} {kind})" if self.width else repr(self.name)


def choose(sample: Sample, request: Request) -> tuple[Candidate | None, tuple[str, ...]]:
    """The embedding, if there is one, and a note on what is left out. A doubt is an error."""
    names = list(sample)
    options = Choice.of(
        Layout(len(names), names, None, (), frozenset(), ()), request.keep, request.drop
    )
    usable = {
        name: [value for value in sample[name] if not vectors.is_gap(value)]
        for place, name in enumerate(names)
        if place not in options.dropped and name != request.labels
    }
    lists = [found for name, values in usable.items() if (found := _list(name, values))]
    runs = _runs(usable)
    kept = tuple(names[place] for place in sorted(options.kept) if names[place] in usable)
    chosen: Candidate | None
    if request.key is not None:
        chosen = next((run for run in runs if run.name == request.key), Candidate(request.key, 0))
        if not chosen.parts and request.key not in usable:
            raise BadInput(f"The file has no key {request.key!r}. It holds {quoted(usable)}.")
    elif kept:
        chosen = Candidate(kept[0], 0) if len(kept) == 1 else _run(kept, usable)
    else:
        chosen = _only(lists, runs, usable)
    if chosen is None:
        return None, ()
    if _is_sparse(chosen.name, usable):
        raise BadInput(f"Column {chosen.name!r} holds sparse vectors. Save them dense.")
    used = {chosen.name, *chosen.parts, request.labels}
    others = quoted(name for name in names if name not in used)
    return chosen, (f"Took {chosen}, and left out {others}.",) if others else ()


def require_choice(sample: Sample, request: Request) -> tuple[Candidate, tuple[str, ...]]:
    """As `choose`, for a file that must hold the embedding and the labels under names."""
    if request.labels is not None:
        require_label_key(request.labels, list(sample))
    chosen, notes = choose(sample, request)
    if chosen is None:
        raise BadInput(
            "The file has no column of vectors and no numbered columns, only "
            f"{quoted(sample) or 'empty rows'}. "
            "Save a list of floats for each sample, or name the dimensions with --keep."
        )
    return chosen, notes


def read_records(
    records: Iterable[tuple[int, Mapping[str, Any]]],
    chosen: Candidate,
    notes: Sequence[str],
    label_key: str | None,
) -> Matrix:
    """The chosen values of (line, record) pairs, in memory."""
    labels: list[object] = []

    def values() -> Iterable[tuple[str, object]]:
        for line, record in records:
            if label_key is not None:
                labels.append(record.get(label_key))
            row = [record.get(part) for part in chosen.parts] or record.get(chosen.name)
            yield f"Line {line}", row

    matrix, gaps = vectors.stack(chosen.name, values())
    return Matrix(
        (len(matrix), matrix.shape[1]),
        matrix.__getitem__,
        (*notes, *vectors.gap_notes(chosen.name, gaps, len(matrix))),
        None if label_key is None else label_vector(label_key, labels),
        chosen.parts,
    )


def require_none_hidden(sample: Sample, width: int) -> None:
    """Refuse if a column seems to hold, in some unknown form, more than `width` dimensions."""
    for name, values in sample.items():
        filled = [value for value in values[:20] if not vectors.is_gap(value)]
        if filled and median_low(vectors.hidden_width(name, v) for v in filled) > width:
            error = vectors.unreadable(f"Column {name!r}", filled[0])
            raise BadInput(f"{error} If it is not the embedding, pass --drop {name!r}.")


def quoted(names: Iterable[str]) -> str:
    return listing([repr(name) for name in names])


def _only(lists: list[Candidate], runs: list[Candidate], sample: Sample) -> Candidate | None:
    """The one candidate that is left once those that are plainly something else are out."""
    widest = max((c.width or SHORT + 1 for c in lists + runs), default=0)
    rivals = [run for run in runs if not run.is_short or run.width == widest]
    is_wide = any(not run.is_short for run in runs)
    rivals += [c for c in lists if not (is_wide and c.is_short)]
    sure = any(not (c.parts or c.whole or c.is_short) for c in rivals)
    if sure or (len(rivals) > 1 and all(c.is_short and not c.parts for c in rivals)):
        rivals = [c for c in rivals if not c.whole] or rivals
    if not sure:
        listed = {c.name for c in lists}
        rest = {name: values for name, values in sample.items() if name not in listed}
        require_none_hidden(rest, max((c.width for c in rivals if c.parts), default=0))
    if len(rivals) > 1:
        raise BadInput(
            f"The file holds several sets of vectors. Choose one with --key: {listing(rivals)}."
        )
    floats = sum(any(isinstance(value, float) for value in values) for values in sample.values())
    if rivals and rivals[0].is_short and floats - len(rivals[0].parts) > rivals[0].width:
        raise BadInput(
            f"It is ambiguous whether {rivals[0]} or the other columns of numbers are the "
            f"embedding. Pass --key {rivals[0].name!r}, or name the dimensions with --keep."
        )
    return rivals[0] if rivals else None


def _list(name: str, values: Sequence[Any]) -> Candidate | None:
    if not values or values[0] is UNSEEN:
        return Candidate(name, 0) if values or vectors.EMBEDDING_NAME.fullmatch(name) else None
    values = [v.replace("...", "0") if isinstance(v, str) else v for v in values]
    found = [vector for vector in map(vectors.as_vector, values) if vector is not None]
    if 2 * len(found) < len(values):
        return None
    lengths = [len(vector) for vector in found]
    width, whole = median_low(lengths), all(vector.dtype.kind != "f" for vector in found)
    # Token ids and tags vary in length, as quantised vectors do not.
    varies = whole and 2 * lengths.count(width) <= len(found)
    return None if varies or width < 2 else Candidate(name, width, whole)


def _runs(sample: Sample) -> list[Candidate]:
    """Columns of numbers whose names differ only in a number, such as e0 to e767."""
    stems = defaultdict(list)
    for name, values in sample.items():
        numbered = re.fullmatch(r"(.*?)\d+(\W*)", name)
        if numbered and all(isinstance(value, int | float | np.number) for value in values):
            stems[numbered.groups()].append(name)
    return [_run(tuple(parts), sample) for parts in stems.values() if len(parts) > 1]


def _run(parts: tuple[str, ...], sample: Sample) -> Candidate:
    whole = all(isinstance(value, int) for part in parts for value in sample[part])
    return Candidate(f"{parts[0]}..{parts[-1]}", len(parts), whole, parts)


def _is_sparse(name: str, sample: Sample) -> bool:
    """Spark and vector stores save a sparse vector as `indices` beside `values`."""
    return name.endswith("values") and bool(sample.get(name.removesuffix("values") + "indices"))
