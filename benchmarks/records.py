"""What the two recorded benchmarks share."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import torch
from tqdm import tqdm


def run_name(run: Any) -> str:
    """A run's key in the record: its first two fields, then each that is not at its default."""
    first, second, *options = fields(run)
    changed = [f.name for f in options if getattr(run, f.name) != f.default]
    settings = (f"{name}={getattr(run, name)}" for name in changed)
    return " ".join([getattr(run, first.name), getattr(run, second.name), *settings])


def record_option(fixture: Path) -> Callable[..., Any]:
    return click.option(
        "--record",
        type=click.Path(dir_okay=False, path_type=Path),
        default=fixture,
        help="The file of recorded runs. By default, the one that the tests replay.",
    )


def start_training(runs: Sequence[Any], recorded: Container[str]) -> Iterable[Any]:
    """Set torch up for recording, and give the runs still to train, with a progress bar."""
    torch.set_num_threads(1)
    # Runs with heavy weight decay would otherwise crawl through denormal numbers.
    torch.set_flush_denormal(True)
    return tqdm([run for run in runs if run.name not in recorded], unit="run")


def require_all(runs: Sequence[Any], recorded: Container[str], record: Path) -> None:
    if missing := sum(run.name not in recorded for run in runs):
        raise click.ClickException(f"{record} lacks {missing} runs. Use the train command first.")
