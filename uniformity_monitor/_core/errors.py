"""The errors for a monitor that is set up wrongly, and errors that are kept for later."""

import copy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class SetupError(ValueError):
    """The arguments do not fit the model or the data. The message names the remedy.

    If the error is `about` some arguments and the user gave none of them, it is the monitor's
    failure.
    """

    def __init__(self, message: str, *, about: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.about = tuple(about)

    def with_message(self, message: str) -> "SetupError":
        """Return the same kind of error with another message and without a traceback."""
        error = copy.copy(self)
        error.args = (message,)
        return error


class LayerError(SetupError):
    """Another `layers=` may fix this error. `likely` lists the first layers to try."""

    def __init__(self, message: str, likely: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.likely = list(likely)


class NeedsTraceError(LayerError):
    """Module names alone do not show what to run, but a traced training step may."""


class NoRouteError(NeedsTraceError):
    """No way was found to run a layer on a view."""


class UnclearViewsError(NeedsTraceError):
    """A batch's layout does not show the model's input, but `views=` or a traced step may."""


@contextmanager
def blamed_on(argument: str) -> Iterator[None]:
    """Turn an error in the function that the user gave as `argument` into a SetupError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SetupError) or is_out_of_memory(error):
            raise
        raise SetupError(f"{argument}= raised {type(error).__name__}: {error}") from error


def without_frames(error: Exception) -> Exception:
    """Return the error with its traceback, after freeing the tensors that its frames held."""
    chain: list[BaseException] = [error]
    for each in chain:
        traceback.clear_frames(each.__traceback__)
        chain += [
            e for e in (each.__cause__, each.__context__) if e and not any(e is c for c in chain)
        ]
    return error


def is_out_of_memory(error: Exception) -> bool:
    """Return whether memory ran out. Only CUDA's allocator has an error class for that."""
    words = "out of memory", "can't allocate memory", "ALLOC_FAILED"
    by_class = "OutOfMemoryError" in (type(error).__name__, type(error.__cause__).__name__)
    return by_class or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
