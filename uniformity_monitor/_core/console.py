"""Messages to the user, and the policy for errors in monitoring."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from uniformity_monitor._core.errors import SetupError, without_frames
from uniformity_monitor._core.message import wrapped


def say(message: str) -> None:
    """Print a message without tearing a progress bar. A closed or narrow stream is no error."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    line = wrapped(f"uniformity_monitor: {message}").encode(encoding, "replace").decode(encoding)
    with suppress(OSError, ValueError):
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()


class Console:
    """Prints messages, and turns an error into a warning once for each thing that failed.

    With `strict`, errors are raised instead. Ranks other than 0 set `prints` to False.
    """

    def __init__(self, *, strict: bool, prints: bool = True) -> None:
        self._strict, self._prints = strict, prints
        self._said: set[str] = set()
        self._warned: set[str] = set()
        self._notes: list[str] | None = None

    def say(self, message: str) -> None:
        """Print the message, unless it is empty."""
        if message and self._notes is not None:
            self._notes.append(message)
        else:
            self.say_now(message)

    def say_now(self, message: str) -> None:
        """Print a message that matters too much to be a note in the start-up message."""
        if message and self._prints:
            say(message)

    def collect_notes(self) -> None:
        """Print nothing until `take_notes`, so that the start-up message can hold it all."""
        self._notes = []

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes or [], None
        return notes

    def say_once(self, topic: str, message: str) -> None:
        if message and topic not in self._said:
            self._said.add(topic)
            self.say(message)

    @contextmanager
    def contained(self, doing: str, *, raises_setup_errors: bool = False) -> Iterator[None]:
        """Report an error in the block as a failure of `doing`, and go on."""
        try:
            yield
        except Exception as error:
            if raises_setup_errors and isinstance(error, SetupError):
                raise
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
