"""Finds a table's width, its header and its first sample, from its first rows."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from uniformity_monitor.cli._columns import Column
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._tables.dialect import Dialect, Row
from uniformity_monitor.cli._vectors import is_gap, is_missing

# In a table of whole numbers, a shorter run of 0, 1, 2... could be a sample.
_SHORTEST_NUMBERED_HEADER = 6

# A cell such as "[0.5", "(0.5)", "0,5" or "tensor(0.5)" is a damaged value, and not a label.
_DAMAGED_NUMBER = re.compile(r"(?:[\w.]+\()?\W*\d*[.,]\d+(?:e[+-]?\d+)?\W*", re.IGNORECASE)
# The start of a vector, even a damaged one: a bracket and then a number, or a run of numbers.
_VECTOR_START = re.compile(
    r"\s*(?:[\w.]+\()?[\[({].*(?:\d|nan)|\W*(?:(?:\d[\d.e+-]*|nan)[\s,;|][\s−-]*){2}", re.DOTALL
)


@dataclass(frozen=True)
class Layout:
    """What the first rows show of a table.

    Attributes:
        header: The header as it is written, so that a repeat of it can be skipped.
        sample: The first rows of data.
    """

    dialect: Dialect
    columns: Sequence[Column]
    header: list[str] | None
    sample: Sequence[Row]
    notes: Sequence[str]


def find_layout(dialect: Dialect, head: Sequence[Row], has_header: bool | None) -> Layout:
    """Return the layout of the table that starts with `head`.

    The header is the nearest row above the data that names the data's columns, or else a first row
    that numbers them. `has_header` overrides the guess.
    """
    rows = [r for r in head if not r.is_comment and any(map(dialect.count_numbers, r.cells))]
    if not rows:
        raise BadInput(
            "The table has no rows of numbers. It needs a row for each sample, with each "
            "dimension in a cell of its own."
        )
    # The later rows are the likeliest to be data.
    later = rows[len(rows) // 4 :]
    width = Counter(len(row.cells) for row in later).most_common(1)[0][0]
    vectors = {c: n for c in range(width) if (n := _vector_length(cells_of(rows, c), dialect))}
    text = {c for c in range(width) if c in vectors or _holds_text(cells_of(later, c), dialect)}
    numeric = [c for c in range(width) if c not in text and any(cells_of(later, c))]
    has_vectors = sum(vectors.values()) > len(numeric)
    data = list(vectors) if has_vectors else numeric

    is_data = _has_vector if has_vectors else partial(_has_numbers, dialect=dialect)
    start = next((i for i, r in enumerate(head) if not r.is_comment and is_data(r, data)), None)
    if start is None:
        raise BadInput("The table has no columns of numbers. Save each dimension in its own cell.")
    while has_vectors and start and _lacks_vectors(head[start - 1], width, data):
        start -= 1
    candidates = [row for row in reversed(head[:start]) if _can_name(row, width, data)]
    header = max(candidates, key=lambda row: _looks_like_names(row, dialect), default=None)
    if has_vectors and header:
        start = head.index(header) + 1
    above, sample = head[:start], head[start:]
    if has_vectors:
        numbered = False
    elif has_header is None:
        numbered = _is_numbered_header(sample, data, dialect, header)
    else:
        numbered = has_header and header is None
    if numbered:
        header, sample = sample[0], sample[1:]
    if has_header is False and header and not header.is_comment:
        raise BadInput(f"Line {header.line} holds names, not numbers. Leave out --no-header.")
    if all(row.is_comment or (header and row.cells == header.cells) for row in sample):
        raise BadInput("The table has a header and no rows. Save a row for each sample.")
    names = _names(header, width, sample) if header else None
    if header and numbered and not names:
        raise BadInput(
            f"Line {header.line} has {len(header.cells)} where the other rows have {width} "
            "cells, so it is neither a header nor a sample. Repair or remove it."
        )
    whole = not any(dialect.is_fraction(cell) for row in sample for cell in row.cells)
    if whole and above and header is None and dialect.separator == ",":
        _require_no_split_numbers(above[-1], width)

    notes = []
    if skipped := [row.line for row in above if row != header or not names]:
        notes.append(f"Skipped above the table: line {listing(skipped)}.")
    if numbered and has_header is None:
        notes.append(
            f"Took line {head[start].line}, which numbers the columns, for a header. "
            "If it is a sample, pass --no-header."
        )
    if dialect.decimal == ",":
        notes.append("Read commas as decimal marks.")
    columns = [
        Column(c, name, _values(cells_of(sample, c), dialect), is_numeric=c not in text)
        for c, name in enumerate(names or [None] * width)
    ]
    # Among whole numbers, a later 0, 1, 2... may well be a sample.
    repeat = header.cells if header and not (numbered and whole) else None
    return Layout(dialect, columns, repeat, sample, notes)


def cells_of(rows: Sequence[Row], column: int) -> list[str]:
    return [row.cells[column].strip() for row in rows if column < len(row.cells)]


def _values(cells: Sequence[str], dialect: Dialect) -> list[object]:
    """Return the cells that are not gaps, with fractions as floats."""
    return [dialect.number(c) if dialect.is_fraction(c) else c for c in cells if not is_gap(c)]


def _vector_length(cells: Sequence[str], dialect: Dialect) -> int:
    """Return the length of the column's longest vector, or 0 if most of its cells hold none."""
    counts = [dialect.count_numbers(cell) for cell in cells if not is_gap(cell)]
    lengths = [count for count in counts if count > 1]
    return max(lengths, default=0) if 2 * len(lengths) >= len(counts) else 0


def _holds_text(cells: Sequence[str], dialect: Dialect) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    features = sum(dialect.is_fraction(c) or bool(_DAMAGED_NUMBER.fullmatch(c)) for c in filled)
    return features < len(filled) / 4 and sum(map(dialect.is_text, filled)) >= len(filled) / 2


def _has_numbers(row: Row, data: Sequence[int], dialect: Dialect) -> bool:
    """Return whether the row is meant as a sample, even a damaged one."""
    cells = [row.cells[c] for c in data if c < len(row.cells)]
    numbers = sum(dialect.number(cell) is not None for cell in cells)
    if not data or not any(map(dialect.is_text, row.cells)):
        return numbers > 0
    return numbers > len(data) / 2 or sum(map(dialect.is_fraction, cells)) >= len(data) / 2


def _has_vector(row: Row, data: Sequence[int]) -> bool:
    return any(_VECTOR_START.match(row.cells[c]) for c in data if c < len(row.cells))


def _lacks_vectors(row: Row, width: int, data: Sequence[int]) -> bool:
    return len(row.cells) == width and all(is_gap(row.cells[column]) for column in data)


def _uncommented(row: Row) -> list[str]:
    """Return the cells without the "# " that np.savetxt puts before a header."""
    cells = [cell.strip() for cell in row.cells]
    return [cells[0][1:].strip(), *cells[1:]] if row.is_comment else cells


def _can_name(row: Row, width: int, data: Sequence[int]) -> bool:
    names = _uncommented(row)
    fits = len(names) == width or (abs(len(names) - width) == 1 and len(names) > 1)
    return fits and sum(map(bool, names)) > len(data) / 2


def _looks_like_names(row: Row, dialect: Dialect) -> bool:
    """Tell a header from a row of dashes or a damaged sample below it."""
    has_words = any(character.isalnum() for cell in row.cells for character in cell)
    return has_words and not any(map(dialect.is_fraction, row.cells))


def _names(header: Row, width: int, sample: Sequence[Row]) -> list[str] | None:
    names = _uncommented(header)
    if len(names) == width + 1 and not (names[0] and names[-1]):
        return names[:-1] if names[0] else names[1:]
    if len(names) == width - 1:
        # The rows end with a separator, or else the header has no cell above R's row names.
        return ["", *names] if any(cells_of(sample, width - 1)) else [*names, ""]
    return names if len(names) == width else None


def _require_no_split_numbers(row: Row, width: int) -> None:
    if len(row.cells) > 1 and all(row.cells) and 2 * len(row.cells) == width:
        raise BadInput(
            f"Line {row.line} has {len(row.cells)} cells and the rows below have twice as many. "
            "If commas are both separators and decimal marks, save the table with semicolons."
        )


def _is_numbered_header(
    sample: Sequence[Row], numeric: Sequence[int], dialect: Dialect, header_above: Row | None
) -> bool:
    """Return whether the first row of numbers is a header such as pandas' 0, 1, 2."""
    first = sample[0]
    numbers = [n for n in map(dialect.number, first.cells) if n is not None and math.isfinite(n)]
    if len(numbers) < 2 or not all(n.is_integer() and n >= 0 for n in numbers):
        return False
    consecutive = all(n == numbers[0] + i for i, n in enumerate(numbers))
    counts_up = consecutive and numbers[0] in (0, 1)
    others = [row for row in sample[1:] if row.cells != first.cells]
    fractional = [any(map(dialect.is_fraction, row.cells)) for row in others]
    # A name or a gap above a column of numbers, as in ",0,1" or "0,1,label".
    has_names = not first.cells[0].strip() or any(
        dialect.number(cell) is None for c in numeric for cell in cells_of([first], c)
    )
    stands_out = bool(others) and all(fractional)
    varied = consecutive or len(set(numbers)) > max(len(numbers) / 2, 2)
    if counts_up and (any(fractional) or has_names or len(numbers) >= _SHORTEST_NUMBERED_HEADER):
        # If every row is the same, they are collapsed samples.
        is_repeated = len(sample) > 1 and not others
        return not is_repeated and (stands_out or not header_above)
    if has_names and stands_out:
        return True
    if not header_above and others and (counts_up or (stands_out and varied)):
        raise BadInput(
            f"Line {first.line} ({listing(first.cells, most=6)}) is ambiguous: it could be a "
            "header of column numbers, or a sample. Pass --header or --no-header."
        )
    return False
