"""A check's peak memory, each in a process of its own."""

import ctypes
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.tools import peak_megabytes, table
from uniformity_monitor import RepresentationMonitor

_BATCH, _MB = 16, 2**20
_MMAP_THRESHOLD = -3
_CASES = [
    (2048, (197, 384), "cls"),
    (2048, (197, 384), "mean"),
    (16_384, (768,), "mean"),
    (2048, (2048,), "mean"),
    (2048, (512, 7, 7), "flatten"),
    (512, (64, 56, 56), "flatten"),
]


class Noise(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), *self.shape).uniform_()


def peaks(device: torch.device) -> None:
    def rows() -> Iterator[list[str]]:
        for n, shape, pool in _CASES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, d = process.submit(_peak, n, shape, pool, device).result()
            own, gram = 4 * n * d / _MB, 8 * min(n, d) ** 2 / _MB
            batch = 4 * _BATCH * torch.Size(shape).numel() / _MB
            sizes = (f"{size:.0f} MB" for size in (own, 3 * own + batch + gram))
            name = f"{n:,} × {'×'.join(map(str, shape))}" + f", `{pool}`" * (len(shape) > 1)
            yield [name, f"{d:,}", *sizes, f"**{peak:.0f} MB**"]

    header = "Samples × output | d | Rows | 3 × rows + batch + Gram matrix | Peak"
    table("Memory of a check with labels", header, rows())


def _peak(n: int, shape: tuple[int, ...], pool: str, device: torch.device) -> tuple[float, int]:
    with suppress(AttributeError):
        # So that freed blocks leave the process, and the baseline's do not hide the check's.
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)
    model = nn.ModuleDict({"encoder": Noise(shape), "unused": nn.Linear(1, 1)}).to(device)
    loader = DataLoader(TensorDataset(torch.rand(n, 4), torch.arange(n) % 10), _BATCH)
    options = {"held_out": loader, "pool": pool, "max_samples": n, "strict": True}
    with RepresentationMonitor(model, "encoder", **options) as monitor:
        with peak_megabytes(device) as peak:
            report = monitor.check()["encoder"]
        return peak[0], report.dim
