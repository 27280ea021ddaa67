"""Reads word2vec and GloVe text: a word and its numbers on each line, with no quoting."""

from collections.abc import Iterator
from pathlib import Path

from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._lines import read_lines
from uniformity_monitor.cli._matrix import LOADED_LIMIT, Matrix, Request, require_size
from uniformity_monitor.cli._tables.body import check_last_number, require_no_totals
from uniformity_monitor.cli._tables.dialect import Dialect, Row, first_rows
from uniformity_monitor.cli._vectors import is_missing, stack

_SPACES = Dialect(" ", ".")


def holds_words(path: Path) -> bool:
    """Return whether the first lines are word vectors, and not a table that needs more care."""
    promised, sample = _head(path)
    if not sample or (width := len(sample[0].cells) - 1) < 2:
        return False
    if promised and promised[0] > 1 and promised[1] == width:
        return True
    # The last line may be cut short, which the reader reports.
    rows = [row.cells for row in sample[:-1] or sample]
    if 2 * sum(_SPACES.is_text(row[0]) for row in rows) <= len(rows):
        return False
    numbers = [_SPACES.numbers(row[1:][-width:]) or [] for row in rows]
    if any(len(row) != width for row in numbers):
        return False
    # A row of varying whole numbers may be a header, and such a column may be a label.
    doubtful = map(set, [numbers[0], *zip(*numbers, strict=True)])
    return bool(promised) or not any(len(d) > 1 and all(map(float.is_integer, d)) for d in doubtful)


def read_words(path: Path, request: Request) -> Matrix:
    """Load the vectors, and raise if a header disagrees with the lines below it."""
    require_size(path.stat().st_size, LOADED_LIMIT, "The file")
    promised, sample = _head(path)
    if not sample or (width := len(sample[0].cells) - 1) < 1:
        raise BadInput("The file holds no word vectors. Save a word and its numbers on each line.")
    last = sample[0]

    def vectors() -> Iterator[tuple[str, object]]:
        nonlocal last
        for row in _rows(path):
            is_comment = row.is_comment and len(row.cells) != width + 1
            if row.line >= sample[0].line and not (row.is_blank or is_comment):
                last = row
                yield f"Line {row.line}", _numbers(row, width)

    matrix, _ = stack("vector", vectors())
    if promised and promised != matrix.shape:
        raise BadInput(
            f"The header promises {promised[0]:,} words of {promised[1]:,} values, and the file "
            f"holds {len(matrix):,} of {width:,}. If it is truncated, copy it again; if you kept "
            "a part, correct or remove the header."
        )
    require_no_totals(matrix, last)
    notes = "Left out column 1: text.", *check_last_number(path, last, sample)
    return Matrix((len(matrix), width), matrix.__getitem__, notes)


def _rows(path: Path) -> Iterator[Row]:
    """Yield each line's word, which may be empty or a Unicode space, and the cells after it."""
    for number, line in enumerate(read_lines(path), 1):
        word, *rest = line.rstrip().replace("\t", " ").split(" ")
        yield Row(number, [word, *filter(None, rest)])


def _head(path: Path) -> tuple[tuple[int, ...], list[Row]]:
    """Return the shape that the header gives, if there is a header, and the first other rows."""
    head = first_rows(_rows(path))
    cells = [cell for row in head[:1] for cell in row.cells if cell]
    if len(cells) == 2 and all(cell.isdecimal() and len(cell) <= 18 for cell in cells):
        return tuple(map(int, cells)), head[1:]
    return (), head


def _numbers(row: Row, width: int) -> list[float]:
    word, cells = row.cells[:-width], row.cells[-width:]
    # GloVe has words with spaces, such as ". . .", but one more number is a longer vector.
    if not word or (len(word) > 1 and _SPACES.is_fraction(word[-1])):
        raise BadInput(
            f"Line {row.line} has {len(row.cells) - 1:,} values where the first has {width:,}: "
            "it is truncated, or is not a word and its vector. Repair or remove it."
        )
    numbers = _SPACES.numbers(cells)
    numbers = numbers or _SPACES.numbers(["nan" if is_missing(c) else c for c in cells])
    if numbers is None:
        cell = next(filter(_SPACES.is_text, cells))
        raise BadInput(f"Line {row.line}: {cell[:40]!r} is not a number. Repair or remove it.")
    return numbers
