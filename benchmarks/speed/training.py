"""What the monitor costs in a run."""

from __future__ import annotations

import statistics
import tempfile
import threading
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.speed.tools import gaussian, now, table, used_megabytes
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor.losses import AlignmentUniformityLoss


class ConvNet(L.LightningModule):
    """Three convolutions on 32×32 images. A larger network makes the monitor's share smaller."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, stride in [(3, 32, 1), (32, 64, 2), (64, 128, 2)]
        ]
        self.backbone = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.projector = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128))
        self.loss = AlignmentUniformityLoss()

    def training_step(self, views: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(*(self.projector(self.backbone(view)) for view in views))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class TimedMonitor(UniformityMonitor):
    """Times its own hooks, since two whole epochs differ by more than the monitor costs.

    It also waits for the background threads, so that drawing and writing count in full.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.checks: list[float] = []
        self.epochs: list[float] = []
        self.steps: list[float] = []

    def on_train_epoch_start(self, *args: Any) -> None:
        self.epochs.append(now())

    def on_train_batch_start(self, *args: Any) -> None:
        start = now()
        super().on_train_batch_start(*args)
        self.steps.append(now() - start)

    def on_train_batch_end(self, *args: Any) -> None:
        start = now()
        super().on_train_batch_end(*args)
        self.steps[-1] += now() - start

    def on_train_epoch_end(self, *args: Any) -> None:
        start = now()
        self.epochs[-1] = start - self.epochs[-1]
        super().on_train_epoch_end(*args)
        _finish_background_work()
        self.checks.append(now() - start)


def epoch(device: torch.device) -> None:
    def two_views(images: list[Tensor]) -> list[Tensor]:
        x = torch.stack(images)
        return [x + 0.1 * torch.randn_like(x), x.flip(3)]

    images = gaussian(55_000, 3 * 32 * 32, torch.device("cpu")).view(-1, 3, 32, 32)
    training, held_out = (DataLoader(x, 256, collate_fn=two_views) for x in images.split(50_000))
    monitor = TimedMonitor(held_out=held_out, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            max_epochs=2,
            accelerator=device.type,
            devices=1,
            callbacks=[monitor],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(ConvNet(), training)
    names = "First, with imports and all four pictures", "Later"
    rows = [
        [name, f"{check:.2f} s", f"{length:.0f} s", f"**{check / length:.2%}**", "2%"]
        for name, check, length in zip(names, monitor.checks, monitor.epochs, strict=True)
    ]
    table("A 50,000-sample two-view epoch", "Check | Monitor | Epoch | Share | Target", rows)
    print(
        f"\nBetween checks, its hooks take {statistics.median(monitor.steps) * 1e6:.0f} µs a step."
    )


def many_checks(device: torch.device) -> None:
    model = nn.Sequential()
    model.backbone, model.projector = nn.Linear(64, 512), nn.Linear(512, 256)
    held_out, times, memory = gaussian(512, 64, device), [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        RepresentationMonitor(
            model.to(device), held_out=held_out, tensorboard=folder, jsonl=f"{folder}/log.jsonl"
        ) as monitor,
    ):
        for _ in range(1000):
            start = now()
            monitor.check()
            _finish_background_work()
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
    table("1,000 checks of 512×256 (target: flat)", "Checks | Median time | Process memory", rows)


def _finish_background_work() -> None:
    while threads := [t for t in threading.enumerate() if t.name == "uniformity_monitor"]:
        threads[0].join()
