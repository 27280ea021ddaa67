"""Timing, memory and tables."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

_MB = 2**20


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], budget: float = 2.0, most: int = 30) -> float:
    """The best of as many runs as fit the budget, and at least one."""
    best, started = math.inf, now()
    for _ in range(most):
        start = now()
        work()
        best = min(best, now() - start)
        if now() - started > budget:
            break
    return best


def ratio(work: Callable[[], object], baseline: Callable[[], object], budget: float = 5.0) -> float:
    ours, theirs = in_turns([work, baseline], budget)
    return ours / theirs


def in_turns(works: Sequence[Callable[[], object]], budget: float, least: int = 3) -> list[float]:
    """The best time of each. They take turns, so that a drift in speed meets them all."""
    times, started = [], now()
    while len(times) < least or now() - started < budget:
        times.append([seconds(each, most=1) for each in works])
    return list(map(min, zip(*times, strict=True)))


def used_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) / _MB
    return psutil.Process().memory_info().rss / _MB


@contextmanager
def peak_megabytes(device: torch.device) -> Iterator[list[float]]:
    """A list that ends up holding the peak above the level at the start."""
    before, result, done = used_megabytes(device), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            result[0] = max(result[0], used_megabytes(device) - before)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield result
    finally:
        done.set()
        watcher.join()
    if device.type == "cuda":
        result[0] = torch.cuda.max_memory_allocated(device) / _MB - before


def finish_background_work() -> None:
    while threads := [t for t in threading.enumerate() if t.name == "uniformity_monitor"]:
        threads[0].join()


def gaussian(n: int, d: int, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(n, d, generator=torch.Generator().manual_seed(seed)).to(device)


def table(title: str, header: str, rows: Iterable[Iterable[str]]) -> None:
    """Print a Markdown table, row by row as it is measured."""
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
