"""What every reader of saved embeddings returns, and the limits that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from uniformity_monitor.cli._console import BadInput

GIB = 2**30

LOADED_LIMIT = GIB
"""The most bytes that are read into memory: a table, or an array once it is decompressed."""

MAPPED_LIMIT = 32 * GIB
"""The most bytes of an array that is read from the disk block by block."""


@dataclass(frozen=True)
class Matrix:
    """Saved embeddings, which may still be on the disk.

    Attributes:
        shape: The rows and the columns.
        source: Gives a NumPy array or a tensor for a slice of the rows.
        notes: Each choice that the reader made, such as a column that it left out.
    """

    shape: tuple[int, int]
    source: Callable[[slice], Any]
    notes: tuple[str, ...] = ()


def require_size(size: int, limit: int, what: str) -> None:
    """Refuse `size` bytes if they are past `limit`."""
    if size > limit:
        remedy = "Save a sample of the rows"
        if size <= MAPPED_LIMIT:
            remedy += ", or save them as .npy, which is read block by block"
        raise BadInput(
            f"{what} is too large: {size / GIB:,.2f} GiB, and the limit is {limit // GIB} GiB. "
            f"{remedy}."
        )
