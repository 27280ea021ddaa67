"""python -m benchmarks.finetune train | score"""

from dataclasses import replace
from pathlib import Path

import click

from benchmarks.finetune import released, store
from benchmarks.finetune.runs import RUNS
from benchmarks.finetune.score import Recording, summary
from benchmarks.records import record_option, require_all, start_training
from uniformity_monitor import analyze
from uniformity_monitor._measure.table import WEIGHT_SPIKE
from uniformity_monitor._measure.weights import weight_spike


@click.group()
def main() -> None:
    """The fine-tuning benchmark."""


@main.command("train")
@record_option(store.FIXTURE)
def train_command(record: Path) -> None:
    """Train the runs that the record lacks, and add them to it. This downloads five encoders."""
    from benchmarks.finetune.encoders import load
    from benchmarks.finetune.train import train

    for run in start_training(RUNS, store.read(record)):
        checks = list(train(run))
        reports = [
            replace(analyze(c.z, c.z2, labels=c.labels), epoch=0, step=c.step) for c in checks
        ]
        spike = {WEIGHT_SPIKE: weight_spike(load(run.encoder))}
        reports[0] = replace(reports[0], reference={**reports[0].reference, **spike})
        outcomes = [check.outcome for check in checks]
        store.append(record, run.name, Recording(reports, outcomes, released.verdict(reports[1:])))


@main.command("score")
@record_option(store.FIXTURE)
def score_command(record: Path) -> None:
    """Replay the default rules and two baselines on the record."""
    recorded = store.read(record)
    require_all(RUNS, recorded, record)
    for line in summary(recorded):
        click.echo(line)


if __name__ == "__main__":
    main()
