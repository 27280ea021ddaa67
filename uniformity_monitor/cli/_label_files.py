"""Reads labels or groups from a .npy vector, or from text with one on each line."""

from pathlib import Path

import numpy as np

from uniformity_monitor.cli._console import BadInput, is_short_of_memory
from uniformity_monitor.cli._labels import normalised
from uniformity_monitor.cli._lines import read_lines
from uniformity_monitor.cli._matrix import LOADED_LIMIT

_REMEDY = "Give a .npy vector, or text with one label a line."


def read_labels(path: Path, rows: int, embeddings: Path) -> list[object]:
    """Read the labels, and raise unless there is one for each row of the embeddings."""
    if path.stat().st_size > LOADED_LIMIT:
        raise BadInput(f"{path} is too large for labels: the limit is 1 GiB.")
    labels = _from_array(path) if path.suffix.lower() == ".npy" else _from_text(path)
    if len(labels) != rows:
        header = " If its first line is a header, remove it." * (len(labels) == rows + 1)
        raise BadInput(
            f"{path} has {len(labels):,} values for the {rows:,} rows of {embeddings}.{header}"
        )
    return labels


def _from_array(path: Path) -> list[object]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy's parser of headers raises many exception types.
        if is_short_of_memory(error):
            raise
        raise BadInput(f"{path} could not be read as labels: {error} {_REMEDY}") from error
    is_vector = isinstance(array, np.ndarray) and array.ndim > 0 and array.shape[1:] in ((), (1,))
    if not is_vector or array.dtype.kind not in "biufUS" or not array.itemsize:
        raise BadInput(f"{path} does not hold one number or word a row. {_REMEDY}")
    return normalised(array.ravel().tolist())


def _from_text(path: Path) -> list[object]:
    try:
        return [label for label in normalised(read_lines(path)) if label]
    except BadInput as error:
        raise BadInput(f"{path} is not text. {_REMEDY}") from error
