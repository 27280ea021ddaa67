"""Parses a value that holds a whole vector, and stacks a column of them into a matrix."""

import re
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._matrix import LOADED_LIMIT, require_size

SAMPLE_ROWS = 200
"""How many rows are read to choose the columns."""

SHORT_LIST = 4
"""A list of up to this many numbers may be a box, a colour or a point on a plot."""

EMBEDDING_NAME = re.compile(r"(?:.*[ _.-])?(?:emb|embedding|vec|vector|feature)s?", re.IGNORECASE)

# [1, 2], [[1 2]], array([1, 2], dtype=int8), tensor([1, 2]), (1, 2) and PostgreSQL's {1,2}.
_BRACKETS = re.compile(r"(?:[\w.]+\()?\[\[?([^\[\]]*)\]\]?(?:,[^\[\]]*\)|\))?|[({]([^(){}]*)[)}]")
# How NumPy 2 and torch print the items of list(row).
_SCALAR = re.compile(r"\b(?:np\.\w+|tensor)\(([^()\[]*)\)")
# A vector has one kind of separator, so that a decimal comma is never taken for a separator.
_SEPARATORS = tuple(map(re.compile, (";", r"\|", r",\s+", ",", r"\s+")))
_FRACTION = re.compile(r"\d[.,]\d")
# How pandas, R, spreadsheets and databases write a missing value.
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null"})


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_gap(value: object) -> bool:
    """Return whether the value marks a row that has no vector."""
    if isinstance(value, str):
        return is_missing(value) or value.strip().lower() in ("nan", "none", "[]")
    return value is None or value == [] or value != value


def as_vector(value: object) -> NDArray[Any] | None:
    """Convert a list or its printed form to an array. Whole numbers keep an integer type."""
    if isinstance(value, str):
        return _parse(value.strip())
    if not isinstance(value, list):
        return None
    try:
        vector = np.array(value)
        if vector.dtype == object:  # JSON writes NaN as null.
            vector = vector.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        return None
    is_flat = vector.size == max(vector.shape)
    return vector.ravel() if is_flat and vector.dtype.kind in "biuf" else None


def is_abbreviated(value: object) -> bool:
    """Return whether NumPy or torch printed only the ends of a vector."""
    return (
        isinstance(value, str)
        and "..." in value
        and as_vector(value.replace("...", "0")) is not None
    )


def estimated_width(name: str, value: object) -> int:
    """Estimate how many dimensions a value holds, if it is a vector in an unknown form."""
    text = value if isinstance(value, str | bytes) else repr(value)
    fractions = len(_FRACTION.findall(text)) if isinstance(text, str) else 0
    # Bytes and base64 show nothing of what they hold, so only the name can tell.
    opaque = EMBEDDING_NAME.fullmatch(name) and (isinstance(text, bytes) or " " not in text)
    width = max(fractions, len(text) // 6 if opaque else 0)
    return width if width > SHORT_LIST else 0


def unreadable_error(where: str, value: object) -> BadInput:
    if is_abbreviated(value):
        return BadInput(
            f'{where} holds a vector that was abbreviated with "...", so most of its values are '
            "lost. Save the embeddings again as lists, with z.tolist(), or as .npy."
        )
    return BadInput(
        f"{where} cannot be read as one vector: {str(value)[:40]!r}. Save one flat list of "
        "numbers for each sample; decode, pool or split other forms first."
    )


def length_error(where: str, length: int, width: int) -> BadInput:
    return BadInput(
        f"{where} has {length:,} values where the rows above have {width:,}. "
        "Save vectors of one length."
    )


def stack(
    name: str, values: Iterable[tuple[str, object]], width: int = 0
) -> tuple[NDArray[np.float64], int]:
    """Stack (location, value) pairs. Return the matrix and how many gaps became rows of NaN."""
    numbers, filled = array("d"), bytearray()
    for place, value in values:
        filled.append(not is_gap(value))
        if filled[-1]:
            if (vector := as_vector(value)) is None:
                raise unreadable_error(f"{place}, column {name!r}", value)
            if len(vector) != (width := width or len(vector)):
                raise length_error(f"{place}, column {name!r}", len(vector), width)
            numbers.frombytes(vector.astype(np.float64).tobytes())
        require_size(len(filled) * width * 8, LOADED_LIMIT, "In memory, the table so far")
    gaps = filled.count(0)
    matrix = np.frombuffer(numbers, np.float64).reshape(len(filled) - gaps, width)
    return with_gaps(matrix, np.frombuffer(filled, bool)), gaps


def with_gaps(vectors: NDArray[Any], filled: NDArray[np.bool_]) -> NDArray[Any]:
    """Insert a row of NaN for each gap, so that labels and a second view stay aligned."""
    if filled.all():
        return vectors
    matrix = np.full((len(filled), vectors.shape[1]), np.nan, np.result_type(vectors, np.float32))
    matrix[filled] = vectors
    return matrix


def gap_notes(name: str, gaps: int, rows: int) -> tuple[str, ...]:
    # So many rows of NaN would be judged a collapse, though nothing diverged.
    if gaps >= rows - gaps:
        raise BadInput(
            f"Column {name!r} has no vector in {gaps:,} of {rows:,} rows. "
            "Save only the rows that have one."
        )
    text = f"Read {gaps:,} of {rows:,} rows as NaN, since they have no vector in {name!r}."
    return (text,) if gaps else ()


def _parse(text: str) -> NDArray[Any] | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if "(" in text:
        text = _SCALAR.sub(r"\1", text)
    if brackets := _BRACKETS.fullmatch(text):
        text = (brackets[1] or brackets[2] or "").strip()
    separator = next((s for s in _SEPARATORS if s.search(text)), _SEPARATORS[0])
    items = separator.split(text.replace("None", "nan").replace("null", "nan"))
    if "_" in text or (not brackets and len(items) <= SHORT_LIST):  # float() reads 1_000.
        return None
    try:
        return np.array(items, np.float64 if re.search("[.eEnN]", text) else np.int64)
    except (ValueError, OverflowError):
        return None
