"""What the commands of the two recorded benchmarks share."""

from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import click


def record_option(fixture: Path) -> Callable[..., Any]:
    return click.option(
        "--record",
        type=click.Path(dir_okay=False, path_type=Path),
        default=fixture,
        help="The file of recorded runs. By default, the one that the tests replay.",
    )


def require_all(runs: Sequence[Any], recorded: Container[str], record: Path) -> None:
    if missing := sum(run.name not in recorded for run in runs):
        raise click.ClickException(f"{record} lacks {missing} runs. Use the train command first.")
