"""Undo what a forward pass writes to its model's NumPy arrays."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import numpy as np

MOST_COPIED_BYTES = 2**27


@contextmanager
def undone_array_writes(arrays: Iterable[np.ndarray]) -> Iterator[None]:
    """NumPy's writes cannot be observed, so arrays are copied beforehand, the smallest first.

    Those past the limit are read-only meanwhile: a write then costs the check, and not the run.
    """
    writable = sorted((a for a in arrays if a.flags.writeable), key=lambda array: array.nbytes)
    totals = list(accumulate(array.nbytes for array in writable))
    with ExitStack() as stack:
        locked = []
        for array, total in zip(writable, totals, strict=True):
            if total <= MOST_COPIED_BYTES:
                stack.callback(_put_back, np.asarray(array), np.array(array))
            elif _can_be_unlocked(array):
                locked.append(array)
        # A view can be unlocked only after the array that owns its memory.
        for array in sorted(locked, key=lambda array: not isinstance(array.base, np.ndarray)):
            stack.callback(array.setflags, write=True)
            array.setflags(write=False)
        yield


def _put_back(array: np.ndarray, before: np.ndarray) -> None:
    # An unchanged array is not written to, since it may be a mapped file.
    if array.shape == before.shape and (array.dtype.hasobject or not np.array_equal(array, before)):
        np.copyto(array, before)


def _can_be_unlocked(array: np.ndarray) -> bool:
    """NumPy refuses for memory that it has borrowed from a tensor."""
    try:
        array.setflags(write=True)
    except ValueError:
        return False
    return True
