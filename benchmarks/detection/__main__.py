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
from benchmarks.records import record_option, require_all


@click.group()
def main() -> None:
    """The collapse-detection benchmark."""


@main.command("train")
@record_option(store.FIXTURE)
def train_command(record: Path) -> None:
    """Train the runs that the record lacks, and add them to it."""
    torch.set_num_threads(1)
    # Runs with heavy weight decay would otherwise crawl through denormal numbers.
    torch.set_flush_denormal(True)
    done = store.read(record) if record.exists() else {}
    for run in tqdm([run for run in RUNS if run.name not in done], unit="run"):
        store.append(record, run.name, train(run))


@main.command("score")
@record_option(store.FIXTURE)
def score_command(record: Path) -> None:
    """Replay the default rules and the baselines on the record."""
    recorded = store.read(record) if record.exists() else {}
    require_all(RUNS, recorded, record)
    for line in summary(recorded):
        click.echo(line)


if __name__ == "__main__":
    main()
