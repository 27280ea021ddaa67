"""One label for each row of the embeddings: from a file of their own, a column or a key."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._matrix import LOADED_LIMIT

_REMEDY = "Give a .npy vector, or text with one label a line."


def read_labels(path: Path, rows: int, of: Path) -> list[object]:
    """One for each of the `rows` of the embeddings in `of`."""
    if path.stat().st_size > LOADED_LIMIT:
        raise BadInput(f"{path} is too large for labels: the limit is 1 GiB.")
    labels = _from_array(path) if path.suffix.lower() == ".npy" else _from_text(path)
    if len(labels) != rows:
        header = " If its first line is a header, remove it." * (len(labels) == rows + 1)
        raise BadInput(f"{path} has {len(labels):,} values for the {rows:,} rows of {of}.{header}")
    return labels


def require_label_key(key: str, names: Sequence[str]) -> None:
    if key not in names:
        known = f" It holds {listing([repr(name) for name in names], most=40)}." if names else ""
        raise BadInput(
            f"{key!r} does not exist as a file, nor as a column or key of this one. Correct "
            f"--labels or --groups.{known}"
        )


def label_vector(key: str, values: Sequence[object]) -> list[object]:
    """The values of a column or key as labels. Gaps would pass for a class of their own."""
    for row, value in enumerate(values, 1):
        if value is None or value == "" or value != value:
            raise BadInput(f"{key!r} has no label in row {row:,}. Fill it in, or remove the row.")
        if isinstance(value, list | tuple | dict):
            raise BadInput(
                f"{key!r} holds more than a number or a word in row {row:,}. Give one label a "
                "row; for one-hot labels, their argmax."
            )
    return list(values)


def _from_array(path: Path) -> list[object]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy's parser of headers raises many kinds.
        raise BadInput(f"{path} could not be read as labels: {error} {_REMEDY}") from error
    is_vector = isinstance(array, np.ndarray) and array.ndim > 0 and array.shape[1:] in ((), (1,))
    if not is_vector or array.dtype.kind not in "biufUS" or not array.itemsize:
        raise BadInput(f"{path} does not hold one number or word a row. {_REMEDY}")
    return list(array.ravel().tolist())


def _from_text(path: Path) -> list[object]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. {_REMEDY}") from error
    return [label for line in text.split("\n") if (label := line.strip())]
