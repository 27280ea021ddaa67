"""word2vec and GloVe text: a word and its numbers on each line, with no quoting."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._formats.vectors import stack
from uniformity_monitor.cli._matrix import LOADED_LIMIT, Matrix, Request, require_size
from uniformity_monitor.cli._tables.body import require_no_totals, require_uncut, unended_note
from uniformity_monitor.cli._tables.cells import (
    Dialect,
    Row,
    Table,
    encoding_of,
    head_lines,
    is_missing,
    read_lines,
)
from uniformity_monitor.cli._tables.layout import Layout

_HEADER = re.compile(r"\s*(\d{1,18})[ \t]+(\d{1,18})\s*")
_SPACES = Dialect(" ", ".")


def is_words(head: Sequence[str]) -> bool:
    """Whether these first lines are word vectors, and not a table that needs more care."""
    lines = [line for line in head if line.strip()]
    header = _HEADER.fullmatch(lines[0]) if lines else None
    rows = [_fields(line) for line in lines[bool(header) :]]
    if not rows or (width := len(rows[0]) - 1) < 2:
        return False
    if header and int(header[2]) == width and int(header[1]) > 1:
        return True
    # The last line may be cut short, which the reader reports.
    rows = rows[:-1] or rows
    if 2 * sum(_SPACES.is_text(row[0]) for row in rows) <= len(rows):
        return False
    if any(len(row) <= width or None in map(_SPACES.number, row[-width:]) for row in rows):
        return False
    # A row of varying whole numbers may be a header, and such a column a label.
    columns = [{float(row[place]) for row in rows} for place in range(-width, 0)]
    doubtful = [{float(cell) for cell in rows[0][-width:]}, *columns]
    return bool(header) or not any(len(d) > 1 and all(map(float.is_integer, d)) for d in doubtful)


def read_words(path: Path, request: Request) -> Matrix:
    """The vectors, in memory. A header must agree with the lines below it."""
    require_size(path.stat().st_size, LOADED_LIMIT, "The file")
    encoding = encoding_of(path)
    head = [line for line in head_lines(read_lines(path, encoding)) if line.strip()]
    header = _HEADER.fullmatch(head[0]) if head else None
    sample = [Row(0, _fields(line)) for line in head[bool(header) :]]
    if not sample or (width := len(sample[0].cells) - 1) < 1:
        raise BadInput("The file holds no word vectors. Save a word and its numbers on each line.")
    last = sample[0]

    def vectors() -> Iterator[tuple[str, object]]:
        nonlocal last
        for number, line in enumerate(read_lines(path, encoding), 1):
            row = Row(number, _fields(line))
            if not line.strip() or (header and last is sample[0] and line == head[0]):
                continue
            if not (row.is_comment and len(row.cells) != width + 1):
                last = row
                yield f"Line {number}", _numbers(row, width)

    matrix, _ = stack("vector", vectors())
    if header and (promised := (int(header[1]), int(header[2]))) != matrix.shape:
        raise BadInput(
            f"The header promises {promised[0]:,} words of {promised[1]:,} values, and the file "
            f"holds {len(matrix):,} of {width:,}. If it is truncated, copy it again; if you kept "
            "a part, correct or remove the header."
        )
    require_no_totals(matrix, last)
    notes = ["Left out column 1: text."]
    if not Table(path, encoding, _SPACES, sample).ends_with_line_end():
        require_uncut(last, Layout(width + 1, None, None, sample[:-1], frozenset(), ()))
        notes.append(unended_note(last))
    return Matrix((len(matrix), width), matrix.__getitem__, tuple(notes))


def _fields(line: str) -> list[str]:
    """The word, which may be empty or a Unicode space, and what follows it."""
    text = line.rstrip()
    word, *rest = text.replace("\t", " ").split(" ")
    return [word, *filter(None, rest)]


def _numbers(row: Row, width: int) -> list[float]:
    word, cells = row.cells[:-width], row.cells[-width:]
    # GloVe has words with spaces, such as ". . .". One more number is a longer vector.
    if not word or (len(word) > 1 and _SPACES.is_fraction(word[-1])):
        raise BadInput(
            f"Line {row.line} has {len(row.cells) - 1:,} values where the first has {width:,}: "
            "it is truncated, or is not a word and its vector. Repair or remove it."
        )
    try:
        return list(map(float, cells))
    except ValueError:
        numbers = [float("nan") if is_missing(cell) else _SPACES.number(cell) for cell in cells]
    if None in numbers:
        cell = cells[numbers.index(None)]
        raise BadInput(f"Line {row.line}: {cell[:40]!r} is not a number. Repair or remove it.")
    return [number for number in numbers if number is not None]
