"""A text file is word vectors, a table with a vector in a cell, or a table of numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._formats.columns import (
    SAMPLE_ROWS,
    choose,
    read_records,
    require_none_hidden,
)
from uniformity_monitor.cli._formats.vectors import as_vector, is_gap
from uniformity_monitor.cli._formats.words import is_words, read_words
from uniformity_monitor.cli._matrix import LOADED_LIMIT, Matrix, Request, require_size
from uniformity_monitor.cli._tables import label_column, read_table
from uniformity_monitor.cli._tables.cells import (
    Dialect,
    Row,
    Table,
    encoding_of,
    head_lines,
    open_table,
    read_lines,
)
from uniformity_monitor.cli._tables.columns import Choice
from uniformity_monitor.cli._tables.layout import Layout, find_layout

_CELL_LIMIT = 2**24
_HEAD_CHARACTERS = 2**18
_FEWEST_ROWS = 12
_SEPARATOR = re.compile(r"[ ,;|]")


def read_text(path: Path, request: Request) -> Matrix:
    require_size(path.stat().st_size, LOADED_LIMIT, "The table")
    if request == Request() and is_words(_head(path)):
        return read_words(path, request)
    with _long_cells():
        if (table := _with_lists(path)) and (matrix := _read_lists(table, request)):
            return matrix
        _require_none_hidden_between_tabs(path, request)
    table = open_table(path)
    layout = find_layout(table, request.header)
    dropped = Choice.of(layout, (), request.drop).dropped
    texts = {
        name: layout.written(c)
        for c, name in enumerate(_names(layout))
        if c in layout.text - dropped
    }
    # Before the rows are read, so that the error is about the vectors and not their metadata.
    require_none_hidden(texts, layout.width - len(layout.text))
    return read_table(table, layout, request)


def has_lists(path: Path) -> bool:
    """Whether the file is a table with a column of vectors."""
    with _long_cells():
        return path.is_file() and not is_words(_head(path)) and _with_lists(path) is not None


def _require_none_hidden_between_tabs(path: Path, request: Request) -> None:
    """The commas inside a vector of unknown form would outvote the tabs between the cells."""
    head = _first_rows(Table(path, encoding_of(path), Dialect("\t", "."), [])).head
    if len(head) > 1 and len(names := head[0].cells) > 1 and not request.drop:
        columns = zip(*(row.cells for row in head[1:]), strict=False)
        require_none_hidden(dict(zip(names, columns, strict=False)), len(names))


def _head(path: Path) -> list[str]:
    return head_lines(read_lines(path, encoding_of(path)))


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's own limit is about 6,000 printed floats."""
    before = csv.field_size_limit(_CELL_LIMIT)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _with_lists(path: Path) -> Table | None:
    """The table under the separator that leaves the most vectors whole, if any does."""
    best, most = None, 0
    for separator in ",\t;| ":
        table = _first_rows(Table(path, encoding_of(path), Dialect(separator, "."), []))
        cells = [row.cells[places[-1]] for row in table.head if (places := _vector_places(row))]
        # Under the wrong separator, the rest of a plain row is a vector with no brackets.
        even = separator != " " and len({len(row.cells) for row in table.head[:-1]}) == 1
        count = len(cells) if even else sum(map(_has_brackets, cells))
        if count > most:
            best, most = table, count
    return best


def _first_rows(table: Table) -> Table:
    """Rows are counted and not lines, since NumPy prints one vector over many."""
    head: list[Row] = []
    size = 0
    with suppress(BadInput):  # A wrong separator, or a fault that the reader will report.
        for row in table.rows():
            if not (row.is_blank or row.is_comment):
                head.append(row)
                size += sum(map(len, row.cells))
            if len(head) >= (_FEWEST_ROWS if size > _HEAD_CHARACTERS else SAMPLE_ROWS):
                break
    return replace(table, head=head)


def _vector_places(row: Row) -> list[int]:
    # Alone on its line and with no brackets, a run of numbers is a row of a plain table.
    alone = _filled(row) == 1
    return [
        place
        for place, cell in enumerate(row.cells)
        if (_has_brackets(cell) or (not alone and _SEPARATOR.search(cell)))
        and (vector := as_vector(cell.replace("...", "0"))) is not None
        and len(vector) > 1
    ]


def _has_brackets(cell: str) -> bool:
    return cell.rstrip().endswith(("]", ")", "}"))


def _layout(table: Table, has_header: bool | None) -> tuple[Layout, int]:
    """The header is the row above the first vector that has a name in that vector's column."""
    with_vectors = [row for row in table.head if _vector_places(row)]
    width = Counter(len(row.cells) for row in with_vectors).most_common(1)[0][0]
    first, place = with_vectors[0], _vector_places(with_vectors[0])[-1]
    above = [row for row in table.head if row.line < first.line and len(row.cells) == width]
    named = [row for row in above if place < width and not is_gap(row.cells[place])]
    header = max(named, key=_filled) if named and has_header is not False else None
    start = header.line + 1 if header else [*above, first][0].line
    skipped = [row.line for row in table.head if row.line < start and row != header]
    notes = [f"Skipped above the table: line {listing(skipped)}."] if skipped else []
    sample = [row for row in table.head if row.line >= start]
    names = [cell.strip() for cell in header.cells] if header else None
    return Layout(width, names, header.cells if header else None, sample, frozenset(), notes), start


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _names(layout: Layout) -> list[str]:
    """A column with no name of its own goes by its place."""
    counts = Counter(layout.names or ())
    names = (layout.name(column) for column in range(layout.width))
    return [n if n and counts[n] == 1 else f"column {place}" for place, n in enumerate(names, 1)]


def _read_lists(table: Table, request: Request) -> Matrix | None:
    """The column of vectors, or None if the embedding has a column for each dimension."""
    layout, start = _layout(table, request.header)
    names = _names(layout)
    if request.labels is not None:
        request = replace(request, labels=names[label_column(request.labels, layout)])
    sample = {n: [_typed(cell) for cell in layout.written(c)] for c, n in enumerate(names)}
    chosen, notes = choose(sample, request)
    if chosen is None or (chosen.parts and request.key is None and not request.keep):
        return None

    def records() -> Iterator[tuple[int, dict[str, object]]]:
        for row in table.rows():
            is_comment = len(row.cells) not in (0, layout.width) and row.is_comment
            # With one column, pandas writes a missing vector as "", which is not a blank line.
            is_blank = row.is_blank and (layout.width > 1 or row.cells != [""])
            if row.line >= start and not (is_blank or is_comment or row.cells == layout.header):
                cells = dict(zip(names, _fitted(row, layout.width), strict=True))
                yield row.line, cells | {part: _typed(cells[part]) for part in chosen.parts}

    return read_records(records(), chosen, [*layout.notes, *notes], request.labels)


def _typed(cell: str) -> object:
    with suppress(ValueError):
        return int(cell)
    with suppress(ValueError):
        return float(cell)
    return cell or None


def _fitted(row: Row, width: int) -> Sequence[str]:
    if len(row.cells) < width or any(cell.strip() for cell in row.cells[width:]):
        raise BadInput(
            f"Line {row.line} has {len(row.cells)} where the other rows have {width} cells: it is "
            "truncated, or is not part of the table. Repair or remove it."
        )
    return [cell.strip() for cell in row.cells[:width]]
