"""Chooses the columns that hold the embedding, in a text table, JSON Lines, Parquet or Arrow."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low, mode
from typing import Any

import numpy as np

from uniformity_monitor.cli import _vectors as vectors
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._labels import require_label_key
from uniformity_monitor.cli._matrix import Request
from uniformity_monitor.cli._vectors import SHORT_LIST

UNSEEN = object()
"""Stands for the vectors of a column whose type promises them, if the first rows have none."""

_LABEL_NAME = re.compile(
    r"unnamed: 0(?:\.\d+)?|level_\d|(?:.*[ _.-])?"
    r"(?:id|idx|index|row|label|class|target|category|cluster|split|fold|epoch|step"
    r"|file|filename|name|path|timestamp)s?",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Column:
    """A column and its first values, without the gaps. `name` is None if there is no header."""

    index: int
    name: str | None
    values: Sequence[Any]
    is_numeric: bool

    @property
    def key(self) -> str:
        return self.name or f"column {self.index + 1}"

    @property
    def stem(self) -> tuple[str, ...] | None:
        """The parts of the key around its last number, if it has one as `e0` does."""
        numbered = re.fullmatch(r"(.*?)\d+(\W*)", self.key)
        return numbered.groups() if numbered and not _LABEL_NAME.fullmatch(self.key) else None

    @property
    def has_numbered_name(self) -> bool:
        return bool(self.name and self.stem)

    def __str__(self) -> str:
        return f"column {self.index + 1}" + (f" ({self.name[:40]!r})" if self.name else "")


@dataclass(frozen=True)
class Candidate:
    """A column of vectors, or a column for each dimension, that may be the embedding.

    Attributes:
        width: The usual length of its first vectors, or 0 if that is not known.
        whole: Whether its vectors hold integers, as token ids do.
    """

    columns: Sequence[Column]
    width: int = 0
    whole: bool = False

    @property
    def dimensions(self) -> Sequence[Column]:
        """The columns, if there is one for each dimension."""
        return self.columns if len(self.columns) > 1 else ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name or "" for column in self.columns)

    @property
    def key(self) -> str:
        first, last = self.columns[0], self.columns[-1]
        return f"{first.key}..{last.key}" if self.dimensions else first.key

    @property
    def is_short(self) -> bool:
        return 0 < self.width <= SHORT_LIST

    def __str__(self) -> str:
        kind = "columns" if self.dimensions else "integers" if self.whole else "floats"
        return f"{self.key!r} ({self.width:,} {kind})" if self.width else repr(self.key)


def choose_embedding(
    columns: Sequence[Column], label: Column | None, request: Request, *, is_text: bool
) -> tuple[Candidate, list[str]]:
    """Return the embedding and notes on the columns left out. Raise if the choice is ambiguous.

    The options decide first, then a column of vectors, and then the numbered columns. A text table
    often has no names, so there any numeric column that is not named as metadata is a dimension.
    """
    dropped = find_columns(request.drop, columns)
    usable = [column for column in columns if column not in dropped and column is not label]
    kept = sorted(find_columns(request.keep, columns).intersection(usable), key=lambda c: c.index)
    lists = [candidate for candidate in map(as_vector_column, usable) if candidate]
    if is_text and not any(candidate.width for candidate in lists):
        lists = []  # In text, an empty column has no type that could promise vectors.
    groups = _numbered_groups(usable)
    rivals = _plausible(lists, groups)
    if request.key is not None:
        named = [Candidate([column]) for column in usable]
        rivals = [candidate for candidate in groups + named if candidate.key == request.key]
        if not rivals:
            raise BadInput(f"The file has no key {request.key!r}. It holds {_quoted(usable)}.")
    elif kept and (lists or not is_text):
        rivals = [Candidate(kept, len(kept) if len(kept) > 1 else 0)]
    elif is_text and all(rival.dimensions for rival in rivals):
        _require_no_unreadable_vectors(usable, sum(column.is_numeric for column in columns))
        reasons = {c: why for c, why in _metadata(usable, set(kept)).items() if c not in kept}
        reasons |= dict.fromkeys(dropped, "named in an option")
        reasons |= {label: "the labels or groups"} if label else {}
        return leave_out(columns, reasons, [])
    else:
        _require_clear_choice(rivals, usable, columns)
    if len(rivals) > 1:
        raise BadInput(
            f"The file holds several sets of vectors. Choose one with --key: {listing(rivals)}."
        )
    (chosen,) = rivals
    # Spark and vector stores save a sparse vector as `indices` beside `values`.
    indices = chosen.key.removesuffix("values") + "indices"
    if chosen.key.endswith("values") and any(c.name == indices and c.values for c in usable):
        raise BadInput(f"Column {chosen.key!r} holds sparse vectors. Save them dense.")
    used = {*chosen.columns, label}
    others = _quoted(column for column in columns if column not in used)
    return chosen, [f"Took {chosen}, and left out {others}."] if others else []


def choose_field(
    sample: Mapping[str, Sequence[Any]], request: Request
) -> tuple[Candidate, list[str]]:
    """Call `choose_embedding` for a typed format, given the first values of each field."""
    columns = {}
    for index, (name, values) in enumerate(sample.items()):
        filled = [value for value in values if not vectors.is_gap(value)]
        is_numeric = all(isinstance(value, int | float | np.number) for value in filled)
        columns[name] = Column(index, name, filled, is_numeric)
    if request.labels is not None:
        require_label_key(request.labels, list(columns))
    label = None if request.labels is None else columns[request.labels]
    return choose_embedding(list(columns.values()), label, request, is_text=False)


def leave_out(
    columns: Sequence[Column], reasons: Mapping[Column, str], notes: Sequence[str]
) -> tuple[Candidate, list[str]]:
    """Return the columns that have no reason to be left out, and `notes` plus one per reason."""
    by_reason = defaultdict(list)
    for column in filter(reasons.__contains__, columns):
        by_reason[reasons[column]].append(column)
    notes = [*notes, *(f"Left out {listing(each)}: {why}." for why, each in by_reason.items())]
    dimensions = [column for column in columns if column not in reasons]
    if len(dimensions) < 2:
        raise BadInput(
            "The table has fewer than two columns of embedding values. It needs each "
            "dimension in a cell of its own, between commas, semicolons, tabs or spaces. "
            + " ".join(notes)
        )
    return Candidate(dimensions, len(dimensions)), notes


def find_columns(options: Iterable[str], columns: Sequence[Column]) -> set[Column]:
    """Return the columns that `options` name: by number from 1, by a range, or by name."""
    found: set[Column] = set()
    for text in options:
        if span := re.fullmatch(r"(\d+)(?:-(\d+))?", text):
            first, last = int(span[1]), int(span[2] or span[1])
            matches = columns[first - 1 : last] if first >= 1 and last <= len(columns) else []
        else:
            matches = [column for column in columns if column.key.lower() == text.lower()]
        if not matches:
            words = _quoted(c for c in columns if c.name and not c.name.isdigit())
            names = f", or one of {words}" if words else ""
            raise BadInput(
                f"There is no column {text!r}. Give its place from 1 to {len(columns)}{names}."
            )
        found.update(matches)
    return found


def as_vector_column(column: Column) -> Candidate | None:
    """Return the column as a candidate if most of its values are vectors."""
    if not column.values:
        return Candidate([column]) if vectors.EMBEDDING_NAME.fullmatch(column.key) else None
    if column.values[0] is UNSEEN:
        return Candidate([column])
    if column.is_numeric:
        return None
    values = [v.replace("...", "0") if isinstance(v, str) else v for v in column.values]
    found = [vector for vector in map(vectors.as_vector, values) if vector is not None]
    if 2 * len(found) < len(values):
        return None
    lengths = [len(vector) for vector in found]
    width, whole = median_low(lengths), all(vector.dtype.kind != "f" for vector in found)
    # Token ids and tags vary in length, and quantised vectors do not.
    varies = whole and 2 * lengths.count(width) <= len(found)
    return None if varies or width < 2 else Candidate([column], width, whole)


def _numbered_groups(columns: Iterable[Column]) -> list[Candidate]:
    """Return each group of numeric columns whose names differ only in a number, as e0 to e767."""
    stems = defaultdict(list)
    for column in columns:
        if column.is_numeric and column.stem:
            stems[column.stem].append(column)
    return [
        Candidate(group, len(group), not any(map(_has_floats, group)))
        for group in stems.values()
        if len(group) > 1
    ]


def _plausible(lists: list[Candidate], groups: list[Candidate]) -> list[Candidate]:
    """Return the candidates that are not plainly something else, such as a box or token ids."""
    widest = max((c.width or SHORT_LIST + 1 for c in lists + groups), default=0)
    rivals = [group for group in groups if not group.is_short or group.width == widest]
    has_wide_group = any(not group.is_short for group in groups)
    rivals += [c for c in lists if not (has_wide_group and c.is_short)]
    only_short_lists = all(c.is_short and not c.dimensions for c in rivals)
    if only_short_lists or any(map(_is_convincing, rivals)):
        return [c for c in rivals if not c.whole] or rivals
    return rivals


def _is_convincing(candidate: Candidate) -> bool:
    return not (candidate.dimensions or candidate.whole or candidate.is_short)


def _has_floats(column: Column) -> bool:
    return any(isinstance(value, float | np.floating) for value in column.values)


def _require_clear_choice(
    rivals: Sequence[Candidate], usable: Sequence[Column], columns: Sequence[Column]
) -> None:
    """Raise if the embedding may be in columns that are not among `rivals`."""
    if not any(map(_is_convincing, rivals)):
        _require_no_unreadable_vectors(usable, max((len(c.dimensions) for c in rivals), default=0))
    if not rivals:
        raise BadInput(
            "The file has no column of vectors and no numbered columns, only "
            f"{_quoted(columns) or 'empty rows'}. "
            "Save a list of floats for each sample, or name the dimensions with --keep."
        )
    other_floats = sum(map(_has_floats, usable)) - len(rivals[0].dimensions)
    if len(rivals) == 1 and rivals[0].is_short and other_floats > rivals[0].width:
        raise BadInput(
            f"It is ambiguous whether {rivals[0]} or the other columns of numbers are the "
            f"embedding. Pass --key {rivals[0].key!r}, or name the dimensions with --keep."
        )


def _require_no_unreadable_vectors(columns: Iterable[Column], width: int) -> None:
    """Raise if a column seems to hold more than `width` dimensions in a form that is not read."""
    for column in columns:
        if column.is_numeric or not column.values or as_vector_column(column):
            continue
        if median_low(vectors.estimated_width(column.key, v) for v in column.values[:20]) > width:
            error = vectors.unreadable_error(f"Column {column.key!r}", column.values[0])
            raise BadInput(f"{error} If it is not the embedding, pass --drop {column.key!r}.")


def _metadata(columns: Sequence[Column], kept: set[Column]) -> dict[Column, str]:
    """Return the reason for each column of a text table whose name or text rules it out."""
    reasons = {}
    for column in columns:
        if not column.is_numeric:
            reasons[column] = "text"
        elif _LABEL_NAME.fullmatch(column.key):
            reasons[column] = "named like an index or a label"
        elif column.index == 0 and column.name == "":
            reasons[column] = "an index with no name"
    named = [column for column in columns if column.name and column not in reasons]
    numbered = [column for column in named if column.stem]
    unlike = [column for column in named if not column.stem]
    if len(numbered) <= max(len(unlike), 1):
        unlike = []
    unlike += _outside_main_group(numbered, kept)
    return reasons | dict.fromkeys(unlike, "not named like the numbered columns")


def _outside_main_group(numbered: Sequence[Column], kept: set[Column]) -> list[Column]:
    """Return the columns whose names have other letters than most, as umap0 beside e0 to e7."""
    letters = {c: re.sub(r"[\d\W_]", "", c.key.lower()) for c in numbered if c not in kept}
    usual = mode(letters.values()) if letters else None
    main = [column for column in letters if letters[column] == usual]
    others = [column for column in letters if letters[column] != usual]
    if 1 < len(main) < 2 * len(others):
        raise BadInput(
            f"It is ambiguous whether {main[0]} and {others[0]} belong to one embedding: their "
            "names are numbered apart. Pass --keep or --drop with a range of columns, such as "
            f"{others[0].index + 1}-{others[-1].index + 1}."
        )
    return others if len(main) > 1 else []


def _quoted(columns: Iterable[Column]) -> str:
    return listing([repr(column.key) for column in columns])
