"""python -m benchmarks.detection train | score"""

from __future__ import annotations

from pathlib import Path

import click

from benchmarks.detection import store
from benchmarks.detection.runs import RUNS
from benchmarks.detection.score import summary
from benchmarks.detection.train import train
from benchmarks.records import record_option, require_all, start_training


@click.group()
def main() -> None:
    """The collapse-detection benchmark."""


@main.command("train")
@record_option(store.FIXTURE)
def train_command(record: Path) -> None:
    """Train the runs that the record lacks, and add them to it."""
    for run in start_training(RUNS, store.read(record)):
        store.append(record, run.name, train(run))


@main.command("score")
@record_option(store.FIXTURE)
def score_command(record: Path) -> None:
    """Replay the default rules and the baselines on the record."""
    recorded = store.read(record)
    require_all(RUNS, recorded, record)
    for line in summary(recorded):
        click.echo(line)


if __name__ == "__main__":
    main()
