"""What drawing, logging and storing cost."""

import io
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from benchmarks.speed.tools import finish_background_work, gaussian, now, table, used_megabytes
from uniformity_monitor import RepresentationMonitor, analyze
from uniformity_monitor._record.log import append, log_lines
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import to_state

_BETWEEN_CHECKS = 3.0


def drawing(device: torch.device) -> None:
    """The time that a Python loop spends off its core, as when another thread holds the GIL."""

    def waiting(folder: str | None) -> float:
        shares = []
        with _monitor(device, tensorboard=folder) as monitor:
            for _ in range(11):
                monitor.check()
                start, own = time.perf_counter(), time.thread_time()
                while time.perf_counter() - start < _BETWEEN_CHECKS:
                    sum(range(10_000))
                shares.append(1 - (time.thread_time() - own) / (time.perf_counter() - start))
        return statistics.mean(shares)

    with tempfile.TemporaryDirectory() as folder:
        rows = [[f"{waiting(None):.2%}", f"**{waiting(folder):.2%}**"]]
    header = "With no dashboard | With TensorBoard and its pictures"
    table(
        f"Time that a Python-bound loop waits, with a check each {_BETWEEN_CHECKS:g} s",
        header,
        rows,
    )


def many_checks(device: torch.device) -> None:
    times, memory = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        _monitor(device, tensorboard=folder, jsonl=f"{folder}/log.jsonl") as monitor,
    ):
        for _ in range(1000):
            start = now()
            monitor.check()
            finish_background_work()
            times.append(now() - start)
            memory.append(used_megabytes(torch.device("cpu")))
    rows = (
        [
            f"{start + 1} to {start + 100}",
            f"{statistics.median(times[start : start + 100]) * 1e3:.0f} ms",
            f"{statistics.median(memory[start : start + 100]):.0f} MB",
        ]
        for start in (100, 500, 900)
    )
    table("1,000 checks of 512×256", "Checks | Median time | Process memory", rows)


def stored(device: torch.device) -> None:
    def rows() -> Iterator[list[str]]:
        for width in (32, 128, 2048):
            yield [f"State after 3,000 checks, d={width:,}", f"{_state_bytes(width) / 1e6:.1f} MB"]
        with tempfile.TemporaryDirectory() as folder:
            yield ["Closing twenty layers with TensorBoard", f"{_closing(device, folder):.1f} s"]
            spent, size = _page(Path(folder))
            yield ["`report` on 100 runs of 100 checks", f"{spent:.1f} s, {size / 1e6:.1f} MB"]

    table("Storing and closing", "What | Cost", rows())


def _monitor(device: torch.device, **options: str | None) -> RepresentationMonitor:
    model = nn.Sequential()
    model.backbone, model.projector = nn.Linear(64, 512), nn.Linear(512, 256)
    return RepresentationMonitor(model.to(device), held_out=gaussian(512, 64, device), **options)


def _state_bytes(width: int) -> int:
    z, record = torch.randn(2048, width), Record()
    report = analyze(z, z, labels=torch.arange(2048) % 10)
    for step in range(3000):
        record.add({"projector": replace(report, epoch=step, step=step)})
    torch.save(to_state(record), file := io.BytesIO())
    return file.tell()


def _closing(device: torch.device, folder: str) -> float:
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(20))).to(device)
    layers, rows = [str(index) for index in range(20)], gaussian(512, 128, device)
    with RepresentationMonitor(model, layers, held_out=rows, tensorboard=folder) as monitor:
        for _ in range(5):
            monitor.check()
            finish_background_work()
        monitor.check()
        start = now()
    return now() - start


def _page(folder: Path) -> tuple[float, int]:
    z = torch.randn(512, 128)
    falling = [analyze(z * torch.logspace(0, -index / 50, 128), z) for index in range(200)]
    logs = [folder / f"run_{run}.jsonl" for run in range(100)]
    for run, log in enumerate(logs):
        reports = [replace(falling[run + i], epoch=i, step=10 * i + 10) for i in range(100)]
        append(log, log_lines({"projector": reports}, [], None))
    page, start = folder / "report.html", now()
    command = [sys.executable, "-m", "uniformity_monitor", "report", *logs, "-o", page]
    subprocess.run(command, check=True, capture_output=True)
    return now() - start, page.stat().st_size
