"""Reads a text file: word vectors, a table with a vector in a cell, or a table of numbers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor.cli._columns import (
    Column,
    as_vector_column,
    choose_embedding,
    find_columns,
    leave_out,
)
from uniformity_monitor.cli._formats.words import holds_words, read_words
from uniformity_monitor.cli._labels import as_label_list, require_label_key
from uniformity_monitor.cli._matrix import LOADED_LIMIT, Matrix, Request, require_size
from uniformity_monitor.cli._tables.body import Body, require_no_totals
from uniformity_monitor.cli._tables.dialect import guess_dialect
from uniformity_monitor.cli._tables.layout import find_layout
from uniformity_monitor.cli._tables.whole_numbers import find_labels
from uniformity_monitor.cli._vectors import gap_notes, stack


def read_text(path: Path, request: Request) -> Matrix:
    require_size(path.stat().st_size, LOADED_LIMIT, "The table")
    if request == Request() and holds_words(path):
        return read_words(path, request)
    layout = find_layout(*guess_dialect(path), request.header)
    label = None if request.labels is None else _label_column(request.labels, layout.columns)
    chosen, notes = choose_embedding(layout.columns, label, request, is_text=True)
    body = Body(path, layout, label)
    if dimensions := chosen.dimensions:
        kept = set(dimensions) if request.key else find_columns(request.keep, layout.columns)
        values, dimensions, notes = _read_dimensions(body, dimensions, kept, notes)
    else:
        cells = (row[chosen.columns[0].index].strip() for row in body.rows())
        values, gaps = stack(chosen.key, ((f"Line {body.last_row.line}", cell) for cell in cells))
        notes += gap_notes(chosen.key, gaps, len(values))
    return Matrix(
        (len(values), values.shape[1]),
        values.__getitem__,
        (*layout.notes, *notes, *body.notes(dimensions)),
        None if request.labels is None else as_label_list(request.labels, body.labels),
        tuple(column.name or "" for column in dimensions),
    )


def has_vector_column(path: Path) -> bool:
    if not path.is_file() or holds_words(path):
        return False
    # The header cannot be ambiguous once it is given, and it does not matter here.
    layout = find_layout(*guess_dialect(path), has_header=True)
    return any(found and found.width for found in map(as_vector_column, layout.columns))


def _read_dimensions(
    body: Body, columns: Sequence[Column], kept: set[Column], notes: Sequence[str]
) -> tuple[NDArray[np.float64], Sequence[Column], list[str]]:
    """Read `columns`, and leave out those that prove to be empty, labels or row numbers."""
    values = body.numbers(columns)
    by_column = dict(zip(columns, values.T, strict=True))
    # pandas writes NaN as an empty cell, so an empty column with a dimension's name is all NaN.
    spare = [column for column in columns if not column.has_numbered_name and column not in kept]
    reasons = {column: "empty" for column in spare if body.missing[column.index] == len(values)}
    labels, doubts = find_labels({c: v for c, v in by_column.items() if c not in reasons}, kept)
    reasons |= labels
    chosen, notes = leave_out(columns, reasons, notes)
    if reasons:
        values = values[:, [column not in reasons for column in columns]]
    require_no_totals(values, body.last_row)
    return values, chosen.columns, [*notes, *doubts]


def _label_column(name: str, columns: Sequence[Column]) -> Column:
    """Return the column that --labels names, by its number from 1 or else by its name."""
    named = {(column.name or "").lower(): column for column in columns}
    named |= {str(column.index + 1): column for column in columns}
    if name.lower() not in named:
        require_label_key(name, [column.name for column in columns if column.name is not None])
    return named[name.lower()]
