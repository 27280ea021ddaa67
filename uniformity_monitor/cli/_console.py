"""Exit codes, errors and output, shared by the commands."""

import errno
import io
import mmap
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from uniformity_monitor._core.errors import is_out_of_memory

# Imported early, since no library can be loaded once the address space is full.
if sys.platform != "win32":
    import resource

COLLAPSE, BAD_INPUT, CRASH = 1, 2, 3
_INTERRUPTED, _PIPE_CLOSED = 130, 141

_LIBRARY_BYTES = 2**30
"""About the address space that loading torch's largest shared library takes."""


class BadInput(click.ClickException):
    """Input that cannot be used. The message names the cause and, where there is one, a remedy."""

    exit_code = BAD_INPUT


class Commands(click.Group):
    """Maps errors to exit codes, so that 1 means a collapse and not, as in click, any failure."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A Windows pipe cannot encode every symbol in a message.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except Exception as error:
            if is_short_of_memory(error, _LIBRARY_BYTES):
                raise BadInput(f"There is not enough memory. {_memory_remedy()}") from error
            if isinstance(error, OSError) and error.filename:
                raise BadInput(f"{error.filename}: {error.strerror}.") from error
            traceback.print_exc()
            ctx.exit(CRASH)


def is_short_of_memory(error: BaseException, needed: int = 0) -> bool:
    """Return whether an allocation or a memory map failed, which says nothing about the input.

    torch, Arrow, HDF5 and the loader of shared libraries have no exception type for that. After
    one of their general errors, test whether `needed` bytes can still be reserved.
    """
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if isinstance(error, Exception) and is_out_of_memory(error):
        return True
    is_general = type(error) in (RuntimeError, OSError, ImportError)
    if needed and is_general and not _can_reserve(needed):
        return True
    return error.__cause__ is not None and is_short_of_memory(error.__cause__, needed)


def _can_reserve(size: int) -> bool:
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


def _memory_remedy() -> str:
    if sys.platform != "win32":
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            return (
                f"The address space is limited to {limit / 2**30:,.1f} GiB, and a memory-mapped "
                "file counts in full. Raise `ulimit -v`, or save a sample of the rows."
            )
    return "Save a sample of the rows."


def note(text: str) -> None:
    """Print a note to stderr, so that stdout holds only the result."""
    click.echo(f"Note: {text}", err=True)


def listing(items: Sequence[object], most: int = 12) -> str:
    """Join the first `most` items with commas, and count the rest."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def print_table(rows: Sequence[Sequence[str]]) -> None:
    from uniformity_monitor._text.tables import aligned

    click.echo(aligned(rows))


def require_writable(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` cannot be written or is an input, so that no work is wasted."""
    if not output.parent.is_dir():
        raise BadInput(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise BadInput(f"{output} is also an input. Choose another name for the output.")
