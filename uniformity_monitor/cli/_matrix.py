"""The input and output types of every reader of embeddings, and their shared size limits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from uniformity_monitor.cli._console import BadInput, is_short_of_memory

if TYPE_CHECKING:
    from torch import Tensor

GIB = 2**30

LOADED_LIMIT = GIB
"""The most bytes that are read into memory: a table, or an array once it is decompressed."""

MAPPED_LIMIT = 32 * GIB
"""The most bytes of an array that is read from the disk block by block."""

_BUFFER_BYTES = 2**26


@dataclass(frozen=True)
class Request:
    """The options for reading a file. `key` and `labels` each name an array or a column."""

    key: str | None = None
    labels: str | None = None
    header: bool | None = None
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()

    @property
    def has_table_options(self) -> bool:
        return self.header is not None or bool(self.keep or self.drop)


@dataclass(frozen=True)
class Matrix:
    """Saved embeddings, which may still be on the disk.

    Attributes:
        shape: The rows and the columns.
        source: Returns a NumPy array or a tensor for a slice of the rows.
        notes: Each choice that the reader made, such as a column that it left out.
        labels: One for each row, if the request named a column or a key for them.
        dimensions: The names of the columns that were read, if the file is a table.
    """

    shape: tuple[int, int]
    source: Callable[[slice], Any]
    notes: tuple[str, ...] = ()
    labels: Sequence[object] | None = None
    dimensions: tuple[str, ...] = ()

    def floats(self, block: slice) -> "Tensor":
        """Return a block of rows as bfloat16 or float32, or as float64 if those would round."""
        import torch

        values = self.source(block)
        if isinstance(values, np.ndarray):
            narrow = np.can_cast(values.dtype, np.float32)
            return torch.from_numpy(
                np.array(values, np.float32 if narrow else np.float64, order="C")
            )
        if values.dtype == torch.bfloat16:
            # `active_dims` needs the dtype to tell this much rounding from a direction.
            return cast("Tensor", values)
        narrow = values.element_size() < 4 or values.dtype == torch.float32
        z: Tensor = values.to(torch.float32 if narrow else torch.float64)
        return z


def require_same_order(files: str, first: Sequence[str], second: Sequence[str]) -> None:
    """Raise if the same names are in another order, since dimensions are matched by position."""
    if first != second and sorted(first) == sorted(second):
        raise BadInput(f"{files} have the same columns in different orders. Save them in one.")


def require_size(size: int, limit: int, what: str) -> None:
    """Raise if `size` bytes exceed `limit`."""
    if size > limit:
        remedy = "Save a sample of the rows"
        if size <= MAPPED_LIMIT:
            remedy += ", or save them as .npy, which is read block by block"
        raise BadInput(
            f"{what} is too large: {size / GIB:,.2f} GiB, and the limit is {limit // GIB} GiB. "
            f"{remedy}."
        )


@contextmanager
def reading(kind: str, *, mapped: int = 0) -> Iterator[None]:
    """Report a library's error as a damaged file, unless memory ran short.

    No library lists the exceptions that it raises for damage. `mapped` is the number of bytes
    that the library memory-maps.
    """
    try:
        yield
    except (BadInput, ImportError):
        raise
    except Exception as error:
        if is_short_of_memory(error, mapped + _BUFFER_BYTES):
            raise
        reason = str(error).split("\n")[0].split(". ")[0][:160] or type(error).__name__
        raise BadInput(
            f"The file is truncated, damaged or not a {kind} file ({reason}). "
            "Save or copy it again."
        ) from error
