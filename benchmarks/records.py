"""What the recorded benchmarks share."""

import gzip
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, fields, replace
from itertools import repeat
from pathlib import Path
from types import ModuleType
from typing import Any

import click
import torch
from tqdm import tqdm

from uniformity_monitor import Report
from uniformity_monitor._core.metric_table import WEIGHT_SPIKE
from uniformity_monitor._core.parts import Group
from uniformity_monitor._measure.weights import weight_spike

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"


def run_name(run: Any) -> str:
    """A run's key in the record: its first two fields, then each that is not at its default."""
    first, second, *options = fields(run)
    changed = [f.name for f in options if getattr(run, f.name) != f.default]
    settings = (f"{name}={getattr(run, name)}" for name in changed)
    return " ".join([getattr(run, first.name), getattr(run, second.name), *settings])


def commands(
    about: str,
    runs: Sequence[Any],
    store: ModuleType,
    record_one: Callable[[Path, Any], None],
    summary: Callable[[Any], Iterable[str]],
) -> click.Group:
    """A benchmark's `train` and `score`. Its `store` has a `FIXTURE`, and can `read` one."""
    main = click.Group(help=about)
    record_option = click.option(
        "--record",
        type=click.Path(dir_okay=False, path_type=Path),
        default=store.FIXTURE,
        help="The file of recorded runs. By default, the one that the tests replay.",
    )

    @main.command()
    @record_option
    def train(record: Path) -> None:
        """Train the runs that the record lacks, and add them to it."""
        torch.set_num_threads(1)
        # Runs with heavy weight decay would otherwise crawl through denormal numbers.
        torch.set_flush_denormal(True)
        recorded = store.read(record)
        for run in tqdm([run for run in runs if run.name not in recorded], unit="run"):
            record_one(record, run)

    @main.command()
    @record_option
    def score(record: Path) -> None:
        """Replay the default rules on the record."""
        recorded = store.read(record)
        if missing := sum(run.name not in recorded for run in runs):
            raise click.ClickException(f"{record} lacks {missing} runs. Train them first.")
        for line in summary(recorded):
            click.echo(line)

    return main


def with_weight_spike(baseline: Report, model: torch.nn.Module) -> Report:
    """As a monitor would record it."""
    return replace(baseline, reference={**baseline.reference, WEIGHT_SPIKE: weight_spike(model)})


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
        {name: _rounded(value, 5) for name, value in values.items()}
        for values in (report.metrics, report.reference)
    )
    groups = tuple(Group(*map(_rounded, astuple(group), repeat(3))) for group in report.groups)
    classes = tuple(replace(each, value=_rounded(each.value, 3)) for each in report.classes)
    report = replace(report, groups=groups, classes=classes)
    no_spectra = {"spectrum": (), "centred_spectrum": (), "spectrum_ranks": ()}
    return replace(report, metrics=metrics, reference=reference, **no_spectra).to_dict()


def _rounded(value: Any, digits: int) -> Any:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
