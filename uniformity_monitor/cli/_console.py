"""Exit codes, errors and output, shared by the commands."""

import io
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from uniformity_monitor._base.errors import is_out_of_memory

COLLAPSE, BAD_INPUT, CRASH = 1, 2, 3
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class BadInput(click.ClickException):
    """Input that cannot be used. The message names the cause and, where there is one, a remedy."""

    exit_code = BAD_INPUT


class Commands(click.Group):
    """Python and click exit with 1 for any failure. Here 1 means collapse and nothing else."""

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
            if isinstance(error, OSError) and error.filename:
                raise BadInput(f"{error.filename}: {error.strerror}.") from error
            if isinstance(error, MemoryError) or is_out_of_memory(error):
                raise BadInput("There is not enough memory. Save a sample of the rows.") from error
            traceback.print_exc()
            ctx.exit(CRASH)


def note(text: str) -> None:
    """Say something on stderr, which leaves stdout to the result."""
    click.echo(f"Note: {text}", err=True)


def listing(items: Sequence[object], most: int = 12) -> str:
    """The first few `items`, for a message."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def print_table(rows: Sequence[Sequence[str]]) -> None:
    from uniformity_monitor._text.tables import aligned

    click.echo(aligned(rows))


def require_writable(output: Path, inputs: Iterable[Path]) -> None:
    """Fail before the work, not after it."""
    if not output.parent.is_dir():
        raise BadInput(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise BadInput(f"{output} is also an input. Choose another name for the output.")
