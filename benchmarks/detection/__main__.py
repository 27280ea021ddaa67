"""python -m benchmarks.detection train | score"""

from __future__ import annotations

from pathlib import Path

import click
import torch
from tqdm import tqdm

from benchmarks.detection import store
from benchmarks.detection.runs import RUNS
from benchmarks.detection.score import summary
from benchmarks.detection.train import train

record_option = click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    default=store.FIXTURE,
    help="The file of recorded runs. By default, the one that the tests replay.",
)


@click.group()
def main() -> None:
    """The collapse-detection benchmark."""


@main.command("train")
@record_option
def train_command(record: Path) -> None:
    """Train the runs that the record lacks, and add them to it."""
    torch.set_num_threads(1)
    # Runs with heavy weight decay would otherwise crawl through denormal numbers.
    torch.set_flush_denormal(True)
    done = store.read(record) if record.exists() else {}
    for run in tqdm([run for run in RUNS if run.name not in done], unit="run"):
        store.append(record, run.name, train(run))


@main.command("score")
@record_option
def score_command(record: Path) -> None:
    """Replay the default rules and the baselines on the record."""
    recorded = store.read(record) if record.exists() else {}
    if missing := sum(run.name not in recorded for run in RUNS):
        raise click.ClickException(f"{record} lacks {missing} runs. Use the train command first.")
    for line in summary(recorded):
        click.echo(line)


if __name__ == "__main__":
    main()
