"""What a later check asks of the device, and the limits that it is held to."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gpu.strict import Counts, StrictDevice
from uniformity_monitor import RepresentationMonitor

ROWS, WIDTH = 2048, 768
MOST_FOR_A_BATCH, MOST_BESIDES, MOST_WAITS, MOST_OF_THE_WEIGHTS = 10, 1000, 10, 0.1


@dataclass(frozen=True)
class Cost:
    for_a_batch: float
    besides: float
    waits: int
    share_of_the_weights: float

    @staticmethod
    def between(few: tuple[int, Counts], many: tuple[int, Counts], weights: int) -> "Cost":
        """From two checks of the same rows, each after its number of batches."""
        fewer, more = (counts.operations.total() for _, counts in (few, many))
        each = (more - fewer) / (many[0] - few[0])
        return Cost(
            each,
            fewer - each * few[0],
            max(counts.waits.total() for _, counts in (few, many)),
            max(counts.bytes_of_weights for _, counts in (few, many)) / weights,
        )

    def is_within_limits(self) -> bool:
        return (
            self.for_a_batch <= MOST_FOR_A_BATCH
            and self.besides <= MOST_BESIDES
            and self.waits <= MOST_WAITS
            and self.share_of_the_weights < MOST_OF_THE_WEIGHTS
        )

    def __str__(self) -> str:
        return (
            f"{self.for_a_batch:.0f} operations a batch and {self.besides:.0f} besides; "
            f"{self.waits} waits; {self.share_of_the_weights:.0%} of the weights read"
        )


def samples(rank: int = WIDTH) -> TensorDataset:
    """Two views and labels."""
    draw = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, rank, generator=draw) @ torch.randn(rank, WIDTH, generator=draw)
    return TensorDataset(x, 1.1 * x, torch.arange(ROWS) % 10)


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))


def size_of(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def cost_in_a_plain_loop(device: torch.device, rank: int = WIDTH) -> Cost:
    checks = []
    for size in (256, 8):
        model, loader = network().to(device), DataLoader(samples(rank), size)
        with StrictDevice(device).enforced() as strict:
            monitor = RepresentationMonitor(model, held_out=loader, strict=True)
            torch.pdist(model(next(iter(loader))[0].to(device))).mean().backward()
            checks.append((len(loader), strict.count(model)))
            monitor.check()
    return Cost.between(*checks, size_of(model))
