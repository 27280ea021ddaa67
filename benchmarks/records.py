"""What the recorded benchmarks share."""

import gzip
import json
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
import torch
from tqdm import tqdm

from uniformity_monitor import Report

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"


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


def append_line(path: Path, line: Mapping[str, Any]) -> None:
    """Add one run to a record, which is gzipped JSON lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        text = json.dumps(line, separators=(",", ":")) + "\n"
        file.write(gzip.compress(text.encode(), mtime=0))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The runs of a record. One that is not there yet has none."""
    if not path.exists():
        return []
    with gzip.open(path, "rt") as file:
        return [json.loads(line) for line in file]


def bare(report: Report) -> dict[str, Any]:
    """The report without its spectra, and with five significant digits of each value."""
    metrics, reference = (
        {name: float(f"{value:.5g}") for name, value in values.items()}
        for values in (report.metrics, report.reference)
    )
    no_spectra = {"spectrum": (), "centred_spectrum": (), "spectrum_ranks": ()}
    return replace(report, metrics=metrics, reference=reference, **no_spectra).to_dict()
