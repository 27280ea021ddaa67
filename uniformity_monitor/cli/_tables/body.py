"""Parses a table's rows strictly: a cell is a number, is missing, or is an error."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor.cli._columns import Column
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._lines import ends_with_newline
from uniformity_monitor.cli._matrix import LOADED_LIMIT, require_size
from uniformity_monitor.cli._tables.dialect import Dialect, Row
from uniformity_monitor.cli._tables.layout import Layout, cells_of
from uniformity_monitor.cli._vectors import is_missing

_SUMMARY_WORDS = re.compile(r"(?:grand )?(?:totals?|sum|mean|average|avg):?", re.IGNORECASE)
_ENOUGH_ROWS = 8
_IF_NAN = "pandas writes a row of NaN that way, unless it is given na_rep='nan'."


class Body:
    """Reads the samples of a table once, and keeps their labels and what it skipped."""

    def __init__(self, path: Path, layout: Layout, label: Column | None) -> None:
        self._path, self._layout, self._label = path, layout, label
        self._skipped: list[int] = []
        self._empty_rows: list[int] = []
        self._first_missing: dict[int, int] = {}
        self._last_line = 0
        self._parsed: list[int] = []
        self.labels: list[str] = []
        self.missing: Counter[int] = Counter()
        self.last_row = layout.sample[0]

    def rows(self) -> Iterator[list[str]]:
        """Yield the cells of each sample, and raise if a row has the wrong length."""
        layout, count = self._layout, 0
        width = len(layout.columns)
        # Rows may differ in the separators that follow the last filled column.
        needed = max((c + 1 for c in range(width) if any(cells_of(layout.sample, c))), default=0)
        start = layout.sample[0].line
        for row in layout.dialect.rows(self._path):
            self._last_line = row.line
            fits = len(row.cells) == width
            # With one column, pandas writes a missing vector as "", which is not a blank line.
            if row.is_blank and not (fits and row.cells == [""]):
                if fits and width > 1:
                    self._empty_rows.append(row.line)
                elif len(row.cells) > 1 and row.line > start:
                    self._skipped.append(row.line)
            elif row.line < start and not row.is_blank:
                continue
            elif row.cells == layout.header or self._is_comment(row):
                self._skipped.append(row.line)
            else:
                cells = row.cells if fits else _padded(row, width, needed)
                if self._label:
                    self.labels.append(cells[self._label.index])
                count, self.last_row = count + 1, row
                yield cells
        if len(self._empty_rows) > count + 1:
            raise BadInput(
                f"It is ambiguous whether the {len(self._empty_rows):,} rows of empty cells, from "
                f"line {self._empty_rows[0]}, are samples. {_IF_NAN} Save it so, or remove those "
                "rows."
            )

    def numbers(self, columns: Sequence[Column]) -> NDArray[np.float64]:
        """Return the values of `columns` in every sample."""
        values = array("d")
        dialect = self._layout.dialect
        self._parsed = [column.index for column in columns]
        for cells in self.rows():
            numbers = dialect.numbers([cells[index] for index in self._parsed])
            values.extend(numbers or [self._number(cells[c.index], c, dialect) for c in columns])
            require_size(len(values) * values.itemsize, LOADED_LIMIT, "In memory, the table so far")
        return np.frombuffer(values, np.float64).reshape(-1, len(columns))

    def notes(self, dimensions: Sequence[Column]) -> list[str]:
        """Return notes on what was skipped or missing, and raise if the last number is cut."""
        notes, indices = [], [column.index for column in dimensions]
        if self._skipped:
            notes.append(f"Skipped, since it is no sample: line {listing(self._skipped)}.")
        if lines := listing(self._empty_rows):
            notes.append(f"Skipped, with every cell empty: line {lines}. {_IF_NAN}")
        if firsts := [self._first_missing[index] for index in indices if self.missing[index]]:
            notes.append(
                f"Read missing cells as NaN, so their rows are left out: "
                f"{sum(self.missing[index] for index in indices):,}, the first on line "
                f"{min(firsts)}."
            )
        last = len(self.last_row.cells) - 1
        ends_in_number = last in self._parsed and any(cells_of(self._layout.sample, last))
        if ends_in_number and self.last_row.line == self._last_line:
            notes += check_last_number(self._path, self.last_row, self._layout.sample)
        return notes

    def _is_comment(self, row: Row) -> bool:
        columns = self._layout.columns
        # In a vocabulary, "#" is a word like any other.
        is_word = not columns[0].is_numeric and len(row.cells) == len(columns) > 1
        return row.is_comment and not is_word

    def _number(self, cell: str, column: Column, dialect: Dialect) -> float:
        if is_missing(cell):
            self._first_missing.setdefault(column.index, self.last_row.line)
            self.missing[column.index] += 1
            return math.nan
        if (number := dialect.number(cell)) is None:
            mark = "point" if dialect.decimal == "." else "comma"
            raise BadInput(
                f"Line {self.last_row.line}, {column}: {cell[:40]!r} is not a number with a "
                f"decimal {mark}. Repair it, or pass --drop {column.index + 1} if the column is "
                "not part of the embedding."
            )
        return number


def _padded(row: Row, width: int, needed: int) -> list[str]:
    if len(row.cells) < needed or any(cell.strip() for cell in row.cells[width:]):
        cause = "truncated" if len(row.cells) < needed else "split at a separator inside a cell"
        raise BadInput(
            f"Line {row.line} has {len(row.cells)} where the other rows have {width} "
            f"cells: it is {cause}, or is not part of the table. Repair or remove it."
        )
    return (row.cells + [""] * width)[:width]


def require_no_totals(values: NDArray[np.float64], last_row: Row) -> None:
    """Raise if the last row holds totals or means, which would pass for a sample."""
    others, last = values[:-1], values[-1]
    labelled = any(_SUMMARY_WORDS.fullmatch(cell.strip()) for cell in last_row.cells)
    if len(others) < (2 if labelled else _ENOUGH_ROWS) or not last.any():
        return
    with np.errstate(all="ignore"):
        sums = others.sum(0)
        summaries = (sums, sums / len(others)) if labelled else (sums,)
        tolerance = np.abs(last).max() * (1e-2 if labelled else 1e-6)
        if any((np.abs(summary - last) < tolerance).all() for summary in summaries):
            raise BadInput(
                f"Line {last_row.line} is a row of totals or means of the rows above, "
                "not a sample. Remove it."
            )


def check_last_number(path: Path, last_row: Row, sample: Sequence[Row]) -> list[str]:
    """Return a note if the file has no final newline, and raise if its last number looks cut."""

    def decimals(cell: str) -> int:
        return len(re.sub(r"^[^.,]*", "", cell))

    if ends_with_newline(path):
        return []
    cell = last_row.cells[-1].strip()
    earlier = cells_of([row for row in sample if row != last_row], len(last_row.cells) - 1)
    if len(earlier) >= _ENOUGH_ROWS and not cell.isalpha():
        lengths = set(map(decimals, earlier))
        # Numbers in a fixed format have one length; the shortest exact ones vary by a few digits.
        margin = 0 if len(lengths) == 1 else 3
        if decimals(cell) < min(lengths) - margin or (not cell and all(earlier)):
            raise BadInput(
                f"The file looks truncated: line {last_row.line} has no line end, and its last "
                f"cell {cell!r} is shorter than those above. Copy the file again, or end the line."
            )
    return [
        f"Line {last_row.line} has no line end. If the file is truncated, "
        "its last number is cut short."
    ]
