"""Guesses a table's separator and decimal mark, and splits its lines into cells."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._lines import LINE_LIMIT, read_lines
from uniformity_monitor.cli._vectors import SAMPLE_ROWS, as_vector, is_missing

_HEAD_CHARACTERS = 2**17
_FEWEST_HEAD_ROWS = 12

_BRACKETED = re.compile(r"\s*(?:[\w.]+\()?[\[({].*[\])}]\s*", re.DOTALL)
_NUMBER = re.compile(r"\b(?:\d[\d.]*(?:e[+-]?\d+)?|nan|inf)", re.IGNORECASE)


class Row(NamedTuple):
    """The cells of one row, and the number of the line that the row ends on."""

    line: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip() for cell in self.cells)

    @property
    def is_comment(self) -> bool:
        return self.cells[0] == "#" or self.cells[0].startswith("# ")


@dataclass(frozen=True)
class Dialect:
    """A table's separator and decimal mark."""

    separator: str
    decimal: str

    def rows(self, path: Path, *, strict: bool = True) -> Iterator[Row]:
        lines: Iterable[str] = read_lines(path)
        if self.separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        # The default limit is about 6,000 printed floats, which one vector can exceed.
        csv.field_size_limit(LINE_LIMIT)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                yield Row(reader.line_num, cells)
                start = reader.line_num + 1
        except csv.Error as error:
            raise UnsplittableLine(
                f"Line {start} cannot be split into cells ({error}). Check its quotes, and "
                "whether the file is truncated."
            ) from error

    def numbers(self, cells: Sequence[str]) -> list[float] | None:
        """Return the number in each cell, or None if any cell holds something else."""
        text = "\0".join(cells)
        # float() would read 1_000, and 1.234 is ambiguous in a table with decimal commas.
        if "_" in text or (self.decimal == "," and "." in text):
            return None
        if self.decimal == "," or not text.isascii():
            cells = text.replace(self.decimal, ".").replace("\N{MINUS SIGN}", "-").split("\0")
        try:
            return list(map(float, cells))
        except ValueError:
            return None

    def number(self, cell: str) -> float | None:
        numbers = self.numbers([cell])
        return numbers[0] if numbers else None

    def is_text(self, cell: str) -> bool:
        return not is_missing(cell) and self.number(cell) is None

    def is_fraction(self, cell: str) -> bool:
        value = self.number(cell)
        return value is not None and math.isfinite(value) and not value.is_integer()

    def count_numbers(self, cell: str, *, needs_brackets: bool = False) -> int:
        """Return how many numbers a cell holds: 1 for a number, more for a vector, 0 for text."""
        if self.number(cell) is not None:
            return 1
        if _BRACKETED.fullmatch(cell):
            count = len(_NUMBER.findall(cell))
            return count if count > 1 else 0
        vector = None if needs_brackets else as_vector(cell)
        return 0 if vector is None else len(vector)


class UnsplittableLine(BadInput):
    """The csv module could not split a line."""


def guess_dialect(path: Path) -> tuple[Dialect, list[Row]]:
    """Return the dialect in which the first rows hold the most numbers, and those rows."""
    # csv.Sniffer is misled by decimal commas and title rows, since it ignores what cells hold.
    guesses = []
    for separator in "\t;,| ":
        with suppress(UnsplittableLine):  # With the wrong separator, a quote may never close.
            if head := first_rows(Dialect(separator, ".").rows(path, strict=False)):
                guesses += [(Dialect(separator, decimal), head) for decimal in ".,"]
    if not guesses:
        raise BadInput("The file holds no table. Save a row of numbers for each sample.")
    return max(guesses, key=lambda guess: _score(*guess))


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the first rows that are not blank, and fewer of them if they are long."""
    head, characters = [], 0
    for row in rows:
        if not row.is_blank:
            head.append(row)
            characters += sum(map(len, row.cells))
        if len(head) >= (_FEWEST_HEAD_ROWS if characters > _HEAD_CHARACTERS else SAMPLE_ROWS):
            break
    return head


def _score(dialect: Dialect, head: Sequence[Row]) -> tuple[int, int, int]:
    """Prefer more digits read as numbers, then more cells of numbers, then fewer of text."""
    # With the wrong separator, the rest of a plain row looks like a vector without brackets.
    widths = {len(row.cells) for row in head[:-1] if not row.is_comment}
    is_one_column = all(not any(row.cells[1:]) for row in head)
    needs_brackets = dialect.separator == " " or len(widths) != 1 or is_one_column
    cells = [cell for row in head for cell in row.cells if not is_missing(cell)]
    numeric = [cell for cell in cells if dialect.count_numbers(cell, needs_brackets=needs_brackets)]
    return sum(map(str.isdigit, "".join(numeric))), len(numeric), len(numeric) - len(cells)
