"""python -m benchmarks.detection record SPLIT | score [SPLIT]"""

import click
from tqdm import tqdm

from benchmarks.detection import report, store
from benchmarks.detection.record import missing, record_all
from benchmarks.detection.score import judge_all
from benchmarks.detection.splits import SPLITS


@click.group()
def main() -> None:
    """Measure how often the default rules stop a good run or miss a lost one."""


@main.command()
@click.argument("split", type=click.Choice(list(SPLITS)))
@click.option("--jobs", type=click.IntRange(1), default=1, help="The runs to train at once.")
def record(split: str, jobs: int) -> None:
    """Train and record the runs that the split's file lacks. Fine-tunes download encoders."""
    runs = missing(SPLITS[split], store.read(split))
    for _ in tqdm(record_all(runs, split, jobs), total=len(runs), unit="run"):
        pass


@main.command()
@click.argument("split", type=click.Choice(list(SPLITS)), default="test")
@click.option("--misjudged", is_flag=True, help="Also list the runs that the rules got wrong.")
def score(split: str, misjudged: bool) -> None:
    """Replay the default rules on the recorded runs of a split, by default "test"."""
    recorded = store.read(split)
    if lacking := missing(SPLITS[split], recorded):
        click.echo(f"{len(lacking)} runs are left out. Run `record {split}` for them.", err=True)
    judgements = judge_all(recorded)
    click.echo(report.table(judgements))
    if misjudged:
        click.echo(f"\n{report.errors(judgements)}")


if __name__ == "__main__":
    main()
