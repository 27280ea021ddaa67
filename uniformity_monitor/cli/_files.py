"""Reads a file or a folder as a Matrix, with the checks that every format shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from uniformity_monitor._core.extras import MissingExtraError
from uniformity_monitor._measure.limits import LARGEST_SIDE
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._formats import FORMATS
from uniformity_monitor.cli._labels import require_label_key
from uniformity_monitor.cli._matrix import Matrix, Request
from uniformity_monitor.cli._shards import join_shards, shards_in


def read_matrix(path: Path, request: Request) -> Matrix:
    """Read the embeddings in a file, or in a folder of shards."""
    read = partial(_read_file, request=request)
    matrix = join_shards(shards_in(path), read) if path.is_dir() else read(path)
    with _errors_prefixed_with(path):
        _require_measurable(*matrix.shape)
    return matrix


def _read_file(path: Path, request: Request) -> Matrix:
    suffix = path.suffix.lower()
    with _errors_prefixed_with(path):
        if not path.is_file():
            raise BadInput("This is not a regular file. Save the embeddings to one first.")
        if not path.stat().st_size:
            raise BadInput("The file is empty. Save or copy it again.")
        if suffix not in FORMATS:
            raise BadInput(
                f"The extension {suffix!r} is not supported. "
                f"Use one of {listing(list(FORMATS), most=len(FORMATS))}."
            )
        matrix = FORMATS[suffix].read(path, request)
        if request.labels is not None and matrix.labels is None:
            require_label_key(request.labels, ())

    def source(block: slice) -> Any:
        with _errors_prefixed_with(path):
            return matrix.source(block)

    return replace(matrix, source=source)


def has_keys(path: Path) -> bool:
    """Return whether the file has arrays or columns of vectors that --key can name."""
    path = _first_file(path)
    form = FORMATS.get(path.suffix.lower())
    with _errors_prefixed_with(path):
        return form is not None and form.has_keys(path)


def is_table(path: Path) -> bool:
    """Return whether the file's format has columns."""
    form = FORMATS.get(_first_file(path).suffix.lower())
    return form is not None and form.has_columns


def _first_file(path: Path) -> Path:
    return shards_in(path)[0] if path.is_dir() else path


@contextmanager
def _errors_prefixed_with(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadInput, MissingExtraError) as error:
        raise BadInput(f"{path}: {error}") from error


def _require_measurable(rows: int, width: int) -> None:
    if rows < 2 or width < 1:
        raise BadInput(
            f"The matrix is {rows}×{width}. It needs a row for each sample: at least two rows "
            "and one column."
        )
    if min(rows, width) > LARGEST_SIDE:
        raise BadInput(
            f"The matrix is too large: {rows:,}×{width:,}, and the limit for its shorter side is "
            f"{LARGEST_SIDE:,}. Save a sample of the rows."
        )
