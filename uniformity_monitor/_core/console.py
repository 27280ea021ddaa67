"""Messages to the user, and the policy for faults in monitoring."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from uniformity_monitor._core.errors import SetupError, without_frames


def say(message: str) -> None:
    """Print a line without tearing a progress bar. A closed or narrow stream is no error."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    line = f"uniformity_monitor: {message}".encode(encoding, "replace").decode(encoding)
    with suppress(OSError, ValueError):
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()


class Faults:
    """Turns a fault into a warning, once for each thing that failed, unless it is strict."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._warned: set[str] = set()

    @contextmanager
    def contained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(doing, error)

    @contextmanager
    def contained_unless_a_mistake(self, doing: str) -> Iterator[None]:
        """Before training, a SetupError gets through."""
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            self.report(doing, error)

    def report(self, doing: str, error: Exception) -> None:
        if self._strict:
            raise error
        without_frames(error)
        self.warn(
            doing,
            f"{doing} failed with {type(error).__name__}: {error}\n"
            "Training goes on, and this is not repeated. Set strict=True to raise instead.",
        )

    def warn(self, topic: str, message: str) -> None:
        if topic in self._warned:
            return
        self._warned.add(topic)
        try:
            warnings.warn(f"uniformity_monitor: {message}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning:
            # Warnings are set to be errors, which must not end the run either.
            say(message)
