"""Every row of a table, parsed strictly: a cell is a number, is missing, or is an error."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._matrix import LOADED_LIMIT, require_size
from uniformity_monitor.cli._tables.cells import Dialect, Row, Table, is_missing
from uniformity_monitor.cli._tables.layout import Layout

_SUMMARY_WORDS = re.compile(r"(?:grand )?(?:totals?|sum|mean|average|avg):?", re.IGNORECASE)
_ENOUGH_ROWS = 8
_IF_NAN = "pandas writes a row of NaN that way, unless it is given na_rep='nan'."


@dataclass(frozen=True)
class Body:
    """The numbers of a table.

    Attributes:
        columns: For each parsed column of the table, its place in `values`.
        gaps: For each column with missing cells, the line of the first and their count.
        skipped: The lines between rows that are comments or repeated headers.
        hollow: The lines with a whole row of empty cells.
        unended: Whether the file stops inside the last row's last number or right after it.
        labels: The cells of the column of labels, if one was named.
    """

    values: NDArray[np.float64]
    columns: dict[int, int]
    gaps: dict[int, tuple[int, int]]
    skipped: Sequence[int]
    hollow: Sequence[int]
    last_row: Row
    unended: bool
    labels: Sequence[str]

    def of(self, columns: Sequence[int]) -> NDArray[np.float64]:
        if len(columns) == len(self.columns):
            return self.values
        return self.values[:, [self.columns[column] for column in columns]]

    def is_empty(self, column: int) -> bool:
        return column in self.gaps and self.gaps[column][1] == len(self.values)

    def notes(self, features: Sequence[int]) -> list[str]:
        notes = []
        if self.skipped:
            notes.append(f"Skipped, since it is no sample: line {listing(self.skipped)}.")
        if self.hollow:
            notes.append(f"Skipped, with every cell empty: line {listing(self.hollow)}. {_IF_NAN}")
        if gaps := [self.gaps[column] for column in features if column in self.gaps]:
            notes.append(
                f"Read missing cells as NaN, so their rows are left out: "
                f"{sum(count for _, count in gaps):,}, the first on line {min(gaps)[0]}."
            )
        if self.unended:
            notes.append(unended_note(self.last_row))
        return notes


def read_body(table: Table, layout: Layout, columns: Sequence[int], label: int | None) -> Body:
    """The values of `columns` in every row from the first sample on."""
    values = array("d")
    gaps: dict[int, tuple[int, int]] = {}
    skipped, hollow, labels = [], [], []
    count, last_row, last_line = 0, layout.sample[0], 0
    # Rows may differ in the separators that trail after the last filled column.
    needed = max((c + 1 for c in range(layout.width) if any(layout.written(c))), default=0)
    for row in table.rows():
        last_line = row.line
        if row.is_blank and len(row.cells) == layout.width > 1:
            hollow.append(row.line)
            continue
        if row.line < layout.sample[0].line or (len(row.cells) < 2 and row.is_blank):
            continue
        # In a vocabulary, "#" is a word like any other.
        is_comment = row.is_comment and not (0 in layout.text and len(row.cells) == layout.width)
        if row.is_blank or is_comment or row.cells == layout.header:
            skipped.append(row.line)
            continue
        cells = row.cells if len(row.cells) == layout.width else _fitted(row, layout, needed)
        picked = [cells[column] for column in columns]
        numbers = _plain_numbers(picked, table.dialect)
        if numbers is None:
            numbers = [_parse(cells[c], row.line, c, table.dialect, layout) for c in columns]
            for column in (c for c in columns if is_missing(cells[c])):
                line, missing = gaps.get(column, (row.line, 0))
                gaps[column] = line, missing + 1
        values.extend(numbers)
        if label is not None:
            labels.append(cells[label].strip())
        count, last_row = count + 1, row
        require_size(len(values) * values.itemsize, LOADED_LIMIT, "In memory, the table so far")

    if len(hollow) > count + 1:
        raise BadInput(
            f"It is ambiguous whether the {len(hollow):,} rows of empty cells, from line "
            f"{hollow[0]}, are samples. {_IF_NAN} Save it so, or remove those rows."
        )
    final = len(last_row.cells) - 1
    unended = last_row.line == last_line and not table.ends_with_line_end()
    unended = unended and final in columns and final < needed
    if unended:
        require_uncut(last_row, layout)
    matrix = np.frombuffer(values, np.float64).reshape(count, len(columns))
    places = {column: place for place, column in enumerate(columns)}
    return Body(matrix, places, gaps, skipped, hollow, last_row, unended, labels)


def require_no_totals(values: NDArray[np.float64], last_row: Row) -> None:
    """Refuse a spreadsheet's row of totals, which would pass for a sample."""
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


def _fitted(row: Row, layout: Layout, needed: int) -> list[str]:
    if len(row.cells) < needed or any(cell.strip() for cell in row.cells[layout.width :]):
        cause = "truncated" if len(row.cells) < needed else "split at a separator inside a cell"
        raise BadInput(
            f"Line {row.line} has {len(row.cells)} where the other rows have {layout.width} "
            f"cells: it is {cause}, or is not part of the table. Repair or remove it."
        )
    return (row.cells + [""] * layout.width)[: layout.width]


def _plain_numbers(cells: Sequence[str], dialect: Dialect) -> list[float] | None:
    """The fast path, for a row in which every cell is a number."""
    text = "\0".join(cells)
    if "_" in text:  # float() reads 1_000.
        return None
    if dialect.decimal == ",":
        if "." in text:
            return None
        cells = text.replace(",", ".").split("\0")
    try:
        return list(map(float, cells))
    except ValueError:
        return None


def _parse(cell: str, line: int, column: int, dialect: Dialect, layout: Layout) -> float:
    number = math.nan if is_missing(cell) else dialect.number(cell)
    if number is None:
        mark = "point" if dialect.decimal == "." else "comma"
        raise BadInput(
            f"Line {line}, {layout.describe(column)}: {cell[:40]!r} is not a number with a "
            f"decimal {mark}. Repair it, or pass --drop {column + 1} if the column is not part "
            "of the embedding."
        )
    return number


def unended_note(last_row: Row) -> str:
    return (
        f"Line {last_row.line} has no line end. If the file is truncated, "
        "its last number is cut short."
    )


def require_uncut(last_row: Row, layout: Layout) -> None:
    """With no line end, only the length of the last number can show that it was cut."""

    def decimals(cell: str) -> int:
        return len(re.sub(r"^[^.,]*", "", cell.strip()))

    column = len(last_row.cells) - 1
    cell = last_row.cells[column].strip()
    earlier = [r.cells[column] for r in layout.sample if r != last_row and column < len(r.cells)]
    lengths = {decimals(text) for text in earlier}
    if len(earlier) < _ENOUGH_ROWS or cell.isalpha():
        return
    # Numbers in a fixed format all have one length; the shortest exact ones vary by a few digits.
    margin = 0 if len(lengths) == 1 else 3
    if decimals(cell) < min(lengths) - margin or (not cell and all(earlier)):
        raise BadInput(
            f"The file looks truncated: line {last_row.line} has no line end, and its last cell "
            f"{cell!r} is shorter than those above. Copy the file again, or end the line."
        )
