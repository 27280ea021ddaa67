"""A path in, a Matrix out: the choice of a reader."""

from collections.abc import Sequence
from pathlib import Path

from uniformity_monitor.cli import _arrays as arrays
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._matrix import Matrix
from uniformity_monitor.cli._tables import read_table

_CONTAINERS = {
    ".npz": arrays.read_npz,
    ".pt": arrays.read_torch,
    ".pth": arrays.read_torch,
    ".safetensors": arrays.read_safetensors,
}
_TABLES = (".csv", ".tsv", ".txt")

# An eigendecomposition takes the cube of the shorter side, and its matrices the square.
_SHORTER_SIDE_LIMIT = 16_384


def read_matrix(
    path: Path,
    key: str | None = None,
    *,
    header: bool | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
) -> Matrix:
    """The embeddings in `path`. `key` is for containers, and the other options for tables."""
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise BadInput("This is not a regular file. Save the embeddings to one first.")
        if not path.stat().st_size:
            raise BadInput("The file is empty. Save or copy it again.")
        if suffix in _CONTAINERS:
            matrix = _CONTAINERS[suffix](path, key)
        elif suffix == ".npy":
            matrix = arrays.read_npy(path)
        elif suffix in _TABLES:
            matrix = read_table(path, header=header, keep=keep, drop=drop)
        else:
            raise BadInput(
                f"The extension {suffix!r} is not supported. "
                f"Use one of {listing(['.npy', *_CONTAINERS, *_TABLES])}."
            )
        _require_measurable(*matrix.shape)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return matrix


def is_container(path: Path) -> bool:
    """Whether the file's arrays have keys."""
    return path.suffix.lower() in _CONTAINERS


def is_table(path: Path) -> bool:
    """Whether the file is read as text."""
    return path.suffix.lower() in _TABLES


def _require_measurable(rows: int, width: int) -> None:
    if rows < 2 or width < 1:
        raise BadInput(
            f"The matrix is {rows}×{width}. It needs a row for each sample: at least two rows "
            "and one column."
        )
    if min(rows, width) > _SHORTER_SIDE_LIMIT:
        raise BadInput(
            f"The matrix is too large: {rows:,}×{width:,}, and the limit for its shorter side is "
            f"{_SHORTER_SIDE_LIMIT:,}. Save a sample of the rows."
        )
