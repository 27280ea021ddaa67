"""From a table's first rows: its width, its header, and where its data starts."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._tables.cells import Dialect, Row, Table, is_missing

# In a table of whole numbers, a shorter run of 0, 1, 2... could be a sample.
_CONVINCING_RUN = 6

# Such as "[0.5", "(0.5)", "0,5" or "tensor(0.5)": a damaged feature, not a label.
_DRESSED_NUMBER = re.compile(r"(?:[\w.]+\()?\W*\d*[.,]\d+(?:e[+-]?\d+)?\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """The shape of a table.

    Attributes:
        names: A name for each column, if there is a header.
        header: The header as it is written, so that a repeat of it can be recognised.
        sample: The first rows of data.
        text: The columns that hold words.
    """

    width: int
    names: Sequence[str] | None
    header: list[str] | None
    sample: Sequence[Row]
    text: frozenset[int]
    notes: Sequence[str]

    def name(self, column: int) -> str:
        return self.names[column] if self.names else ""

    def describe(self, column: int) -> str:
        """The column as messages and options count it, from 1."""
        name = self.name(column)
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")

    def written(self, column: int) -> list[str]:
        """The column's cells in the sample."""
        return _cells(self.sample, column)


def find_layout(table: Table, has_header: bool | None) -> Layout:
    """The layout of `table`. If `has_header` is None, the first rows decide."""
    dialect = table.dialect
    rows = [row for row in table.head if not row.is_comment and _count_numbers(row, dialect)]
    if not rows:
        raise BadInput(
            "The table has no rows of numbers. It needs a row for each sample, with each "
            "dimension in a cell of its own."
        )
    # The later rows are the likeliest to be data.
    later = rows[len(rows) // 4 :]
    width = Counter(len(row.cells) for row in later).most_common(1)[0][0]
    text = frozenset(c for c in range(width) if _holds_words(_cells(later, c), dialect))
    numeric = [c for c in range(width) if c not in text and any(_cells(later, c))]

    start = next((i for i, row in enumerate(table.head) if _is_data(row, numeric, dialect)), None)
    if start is None:
        raise BadInput("The table has no columns of numbers. Save each dimension in its own cell.")
    above, sample = table.head[:start], table.head[start:]
    candidates = [row for row in reversed(above) if _can_name(row, width, numeric)]
    header = max(candidates, key=lambda row: _reads_as_names(row, dialect), default=None)
    if has_header is None:
        numbered = _is_numbered_header(sample, numeric, dialect, named=header is not None)
    else:
        numbered = has_header and header is None
    if numbered:
        header, sample = sample[0], sample[1:]
    if has_header is False and header and not header.is_comment:
        raise BadInput(f"Line {header.line} holds names, not numbers. Leave out --no-header.")
    if all(row.is_comment or (header and row.cells == header.cells) for row in sample):
        raise BadInput("The table has a header and no rows. Save a row for each sample.")

    notes = []
    if skipped := [row.line for row in above if row != header]:
        notes.append(f"Skipped above the table: line {listing(skipped)}.")
    if numbered and has_header is None:
        notes.append(
            f"Took line {table.head[start].line}, which numbers the columns, for a header. "
            "If it is a sample, pass --no-header."
        )
    if dialect.decimal == ",":
        notes.append("Read commas as decimal marks.")
    whole = not any(dialect.is_fraction(cell) for row in sample for cell in row.cells)
    if whole and above and header is None and dialect.separator == ",":
        _require_no_split_numbers(above[-1], width)
    names = _names(header, width, sample) if header else None
    if header and not names:
        if numbered:
            raise BadInput(
                f"Line {header.line} has {len(header.cells)} where the other rows have {width} "
                "cells, so it is neither a header nor a sample. Repair or remove it."
            )
        notes.append(f"Skipped above the table: line {header.line}.")
    # Among whole numbers, a later 0, 1, 2... may well be a sample.
    repeat = header.cells if header and not (numbered and whole) else None
    return Layout(width, names, repeat, sample, text, notes)


def _cells(rows: Sequence[Row], column: int) -> list[str]:
    return [row.cells[column].strip() for row in rows if column < len(row.cells)]


def _count_numbers(row: Row, dialect: Dialect) -> int:
    return sum(dialect.number(cell) is not None for cell in row.cells)


def _holds_words(cells: Sequence[str], dialect: Dialect) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    if all(dialect.number(cell) is not None for cell in filled):
        return False
    features = sum(dialect.is_fraction(c) or bool(_DRESSED_NUMBER.fullmatch(c)) for c in filled)
    return features < len(filled) / 4 and sum(map(dialect.is_text, filled)) >= len(filled) / 2


def _is_data(row: Row, numeric: Sequence[int], dialect: Dialect) -> bool:
    """Whether the row is meant as a sample. It may still be damaged."""
    if row.is_comment or not numeric:
        return False
    cells = [row.cells[c] for c in numeric if c < len(row.cells)]
    numbers = sum(dialect.number(cell) is not None for cell in cells)
    if not any(map(dialect.is_text, row.cells)):
        return numbers > 0
    return numbers > len(numeric) / 2 or sum(map(dialect.is_fraction, cells)) >= len(numeric) / 2


def _uncommented(row: Row) -> list[str]:
    """The cells, without the "# " that np.savetxt puts before a header."""
    cells = [cell.strip() for cell in row.cells]
    return [cells[0][1:].strip(), *cells[1:]] if row.is_comment else cells


def _can_name(row: Row, width: int, numeric: Sequence[int]) -> bool:
    names = _uncommented(row)
    fits = abs(len(names) - width) <= 1 and len(names) > 1
    return fits and sum(map(bool, names)) >= max(len(numeric) / 2 + 0.5, 2)


def _reads_as_names(row: Row, dialect: Dialect) -> bool:
    """A rule of dashes below the header does not, and neither does a damaged sample."""
    has_words = any(character.isalnum() for cell in row.cells for character in cell)
    return has_words and not any(map(dialect.is_fraction, row.cells))


def _names(header: Row, width: int, sample: Sequence[Row]) -> list[str] | None:
    names = _uncommented(header)
    if len(names) == width + 1 and not (names[0] and names[-1]):
        return names[:-1] if names[0] else names[1:]
    if len(names) == width - 1:
        # The rows end with a separator, or else the header has no cell above the row names.
        return ["", *names] if any(_cells(sample, width - 1)) else [*names, ""]
    return names if len(names) == width else None


def _require_no_split_numbers(row: Row, width: int) -> None:
    if len(row.cells) > 1 and all(row.cells) and 2 * len(row.cells) == width:
        raise BadInput(
            f"Line {row.line} has {len(row.cells)} cells and the rows below have twice as many. "
            "If commas are both separators and decimal marks, save the table with semicolons."
        )


def _is_numbered_header(
    sample: Sequence[Row], numeric: Sequence[int], dialect: Dialect, *, named: bool
) -> bool:
    """Whether the first row of numbers is pandas' header 0, 1, 2..."""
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
        dialect.number(cell) is None for c in numeric for cell in _cells([first], c)
    )
    stands_out = bool(others) and all(fractional)
    varied = consecutive or len(set(numbers)) > max(len(numbers) / 2, 2)
    if counts_up and (any(fractional) or has_names or len(numbers) >= _CONVINCING_RUN):
        # If every row is the same, they are collapsed samples.
        is_repeated = len(sample) > 1 and not others
        return not is_repeated and (stands_out or not named)
    if has_names and stands_out:
        return True
    if not named and others and (counts_up or (stands_out and varied)):
        raise BadInput(
            f"Line {first.line} ({listing(first.cells, most=6)}) is ambiguous: it could be a "
            "header of column numbers, or a sample. Pass --header or --no-header."
        )
    return False
