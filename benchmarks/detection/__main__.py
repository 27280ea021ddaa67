"""python -m benchmarks.detection train SUITE | score [SUITE]"""

from importlib import import_module
from pathlib import Path

import click
import torch
from tqdm import tqdm

from benchmarks.detection import store, tables

# Each suite is a package beside this one, with `runs.RUNS` and `train.record(run)`.
TABLES = {
    "scratch": tables.scratch_table,
    "finetune": tables.finetune_table,
    "wide": tables.wide_table,
    "parts": tables.parts_table,
    "backbones": tables.backbones_table,
}

_record_option = click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The suite's file of recorded runs. By default, the one that the tests replay.",
)


@click.group()
def main() -> None:
    """Measure how often the default rules stop a healthy run or miss a collapsing one."""


@main.command()
@click.argument("suite", type=click.Choice(list(TABLES)))
@_record_option
def train(suite: str, record: Path | None) -> None:
    """Train and record the missing runs. All but scratch and backbones download encoders."""
    torch.set_num_threads(1)
    # Runs with heavy weight decay would otherwise crawl through denormal numbers.
    torch.set_flush_denormal(True)
    # Imported late, since scoring must work without the libraries that training needs.
    training = import_module(f"benchmarks.{suite}.train")
    path = record or store.FILES[suite]
    encode = store.as_row if suite == "scratch" else store.as_dict
    for run in tqdm(_missing_runs(suite, store.read(path)), unit="run"):
        store.append(path, run.name, training.record(run), encode)


@main.command()
@click.argument("suite", type=click.Choice(list(TABLES)), required=False)
@_record_option
def score(suite: str | None, record: Path | None) -> None:
    """Replay the default rules on the recorded runs of one suite, or of all."""
    if record and not suite:
        raise click.UsageError("--record is the file of one suite. Name that suite.")
    for name in [suite] if suite else TABLES:
        path = record or store.FILES[name]
        recorded = store.read(path)
        if missing := _missing_runs(name, recorded):
            raise click.ClickException(f"{path} lacks {len(missing)} runs. Train them first.")
        click.echo(f"\n## {name}\n", err=True)
        for line in TABLES[name](recorded):
            click.echo(line)


def _missing_runs(suite: str, recorded: store.Recorded) -> list:
    return [
        run for run in import_module(f"benchmarks.{suite}.runs").RUNS if run.name not in recorded
    ]


if __name__ == "__main__":
    main()
