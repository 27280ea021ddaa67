"""Train the runs that a split's file lacks, and add each to it as it ends."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.detection import store, train
from benchmarks.detection.run import Run


def missing(runs: Sequence[Run], recorded: store.Recorded) -> list[Run]:
    return [run for run in runs if run.name not in recorded]


def record_all(runs: Sequence[Run], split: str | Path, jobs: int) -> Iterator[Run]:
    """Yield each run once it is stored. The order is kept, so a twin is stored before its fault."""
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), prepare_process)
    try:
        for run, line in zip(runs, pool.map(_line, runs), strict=True):
            store.append(split, line)
            yield run
    finally:
        pool.shutdown(cancel_futures=True)


def _line(run: Run) -> str:
    return store.encode(train.record(run))


def prepare_process() -> None:
    torch.set_num_threads(1)
    # Runs with heavy weight decay would otherwise crawl through denormal numbers.
    torch.set_flush_denormal(True)
