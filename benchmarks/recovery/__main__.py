"""python -m benchmarks.recovery faults [tune|test] [WORD...] | good"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import click

from benchmarks.detection import store
from benchmarks.detection.record import prepare_process
from benchmarks.detection.score import judge_all
from benchmarks.recovery.cases import MODELS, cases_of
from benchmarks.recovery.outcomes import outcome_of, table, with_recovery

_JOBS = click.option("--jobs", type=click.IntRange(1), default=2, help="The runs to train at once.")


@click.group()
def main() -> None:
    """Measure what recover=True does to runs that blow up, and to good ones."""


@main.command()
@click.argument("half", type=click.Choice(list(MODELS)), default="test")
@click.argument("words", nargs=-1)
@_JOBS
def faults(half: str, words: tuple[str, ...], jobs: int) -> None:
    """Train the cases whose names hold one of the words, or all. Fine-tunes download encoders."""
    cases = [each for each in cases_of(half) if not words or any(w in str(each) for w in words)]
    outcomes = []
    with _pool(jobs) as pool:
        for outcome in pool.map(outcome_of, cases):
            click.echo(outcome)
            outcomes.append(outcome)
    click.echo(table(outcomes))


@main.command()
@_JOBS
def good(jobs: int) -> None:
    """Train the detection benchmark's good runs again, if they have an alert that could matter."""
    recorded = store.read("test")
    judged = [each for each in judge_all(recorded) if each.label == "good"]
    runs, count = [each.run for each in judged if each.alerts], 0
    with _pool(jobs) as pool:
        for run, ending in zip(runs, pool.map(with_recovery, runs), strict=True):
            count += bool(ending.retries)
            if ending.note:
                share = ending.score / recorded[run.name].score_after
                click.echo(f"{run.name}: {share:.0%} of its score without a monitor. {ending.note}")
    click.echo(f"Good runs that were rolled back: {count} of {len(judged)}.")


def _pool(jobs: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(jobs, get_context("spawn"), prepare_process)


if __name__ == "__main__":
    main()
