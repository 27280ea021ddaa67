"""Bytes to rows of cells: the encoding, the separator and the decimal mark."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from uniformity_monitor.cli._console import BadInput

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEPARATORS = ("\t", ";", ",", "|", " ")
_UTF_8 = "utf-8-sig"
_START_BYTES = 4096
_LINE_LIMIT = 2**24
_HEAD_LINES = 200
_HEAD_CHARACTERS = 2**17
_FEWEST_HEAD_LINES = 12

_NUMBER = r"[+-]?(?:(?:\d+(?:{0}\d+)?|{0}\d+|\d+\.)(?:e[+-]?\d+)?|\d+\.e[+-]?\d+|nan|inf|infinity)"
_NUMBERS = {
    ".": re.compile(_NUMBER.format(r"\."), re.IGNORECASE),
    ",": re.compile(_NUMBER.format(","), re.IGNORECASE),
}
# How pandas, R, spreadsheets and databases write a missing value.
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null"})


class Row(NamedTuple):
    """The cells of one row, and the line that it ends on."""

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
    """How a table separates its cells and writes its numbers."""

    separator: str
    decimal: str

    def split(self, lines: Iterable[str], *, strict: bool) -> Iterator[Row]:
        if self.separator == " ":
            lines = (line.strip() for line in lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                yield Row(reader.line_num, cells)
                start = reader.line_num + 1
        except csv.Error as error:
            raise BadInput(
                f"Line {start} cannot be split into cells ({error}). Check its quotes, and "
                "whether the file is truncated."
            ) from error

    def number(self, cell: str) -> float | None:
        """The number in `cell`, if that is all it holds."""
        text = cell.strip().replace("\N{MINUS SIGN}", "-")
        return float(text.replace(",", ".")) if _NUMBERS[self.decimal].fullmatch(text) else None

    def is_text(self, cell: str) -> bool:
        return not is_missing(cell) and self.number(cell) is None

    def is_fraction(self, cell: str) -> bool:
        value = self.number(cell)
        return value is not None and math.isfinite(value) and not value.is_integer()


@dataclass(frozen=True)
class Table:
    """A text file whose encoding and dialect are known."""

    path: Path
    encoding: str
    dialect: Dialect
    head: list[Row]
    """The first rows that are not blank."""

    def rows(self) -> Iterator[Row]:
        return self.dialect.split(read_lines(self.path, self.encoding), strict=True)

    def ends_with_line_end(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - 4, 0))
            return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def open_table(path: Path) -> Table:
    """The table, under the dialect in which its first lines hold the most numbers."""
    encoding = encoding_of(path)
    lines = head_lines(read_lines(path, encoding))
    # csv.Sniffer is misled by decimal commas and title rows, since it ignores what cells hold.
    tables = []
    for separator in _SEPARATORS:
        try:
            rows = Dialect(separator, ".").split(lines, strict=False)
            head = [row for row in rows if not row.is_blank]
        except BadInput:  # Under the wrong separator, a wide line is one overlong cell.
            continue
        tables += [Table(path, encoding, Dialect(separator, mark), head) for mark in _NUMBERS]
    if not any(table.head for table in tables):
        raise BadInput("The file holds no table. Save a row of numbers for each sample.")
    return max(tables, key=_fit)


def _fit(table: Table) -> tuple[int, int]:
    """More numbers are better, and then fewer words."""
    cells = [cell for row in table.head[-_FEWEST_HEAD_LINES:] for cell in row.cells]
    numbers = sum(table.dialect.number(cell) is not None for cell in cells)
    return numbers, numbers + sum(map(is_missing, cells)) - len(cells)


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return _encoding(file.read(_START_BYTES))


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open("rb") as file:
        yield from _lines(file, encoding)


def lines_in(data: bytes) -> Iterator[str]:
    return _lines(io.BytesIO(data), _encoding(data[:_START_BYTES]))


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    return _UTF_8


def _lines(stream: BinaryIO, encoding: str) -> Iterator[str]:
    # Numbers are the same in every 8-bit encoding, and escaped bytes keep its labels distinct.
    errors = "surrogateescape" if encoding == _UTF_8 else "replace"
    with io.TextIOWrapper(stream, encoding, errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LINE_LIMIT), ""), 1):
            if "\0" in line:
                raise BadInput(
                    f"Line {number} holds binary data, so the file is damaged or not a text "
                    "table. If it is compressed or a workbook, save it as plain CSV."
                )
            if len(line) == _LINE_LIMIT:
                raise BadInput(
                    f"Line {number} is past the limit of {_LINE_LIMIT:,} characters. "
                    "Save one sample on each line."
                )
            # Files that were joined keep their byte-order marks.
            yield line.lstrip("\ufeff")


def head_lines(lines: Iterator[str]) -> list[str]:
    head: list[str] = []
    characters = filled = 0
    for line in islice(lines, 50 * _HEAD_LINES):
        head.append(line)
        characters += len(line)
        filled += bool(line.strip())
        if filled >= (_FEWEST_HEAD_LINES if characters > _HEAD_CHARACTERS else _HEAD_LINES):
            break
    return head
