"""What `recover=` adds to a run that never needs it, beside the healthy checkpoint."""

import statistics
import tempfile
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.tools import gaussian, now, table
from benchmarks.speed.training import ResNet, Times
from uniformity_monitor import UniformityMonitor

_BATCH, _STEPS = 64, 16


def cost(device: torch.device) -> None:
    rows = [_row("keep_healthy_checkpoint", device), _row("recover", device)]
    header = "Setting | The hooks of a step | Saving and copying after a check"
    table(f"ResNet-18 in batches of {_BATCH}, as ratios to a training step", header, rows)


def _row(setting: str, device: torch.device) -> list[str]:
    times = Times(list)
    images = gaussian(_BATCH * _STEPS, 3 * 32 * 32, torch.device("cpu")).view(-1, 3, 32, 32)
    data = TensorDataset(images, images.flip(3))

    class Timed(UniformityMonitor):
        def on_train_epoch_start(self, *args: Any) -> None:
            super().on_train_epoch_start(*args)
            if self.history:
                times["keeping"].append(now() - self.checked)

        def on_train_batch_start(self, *args: Any) -> None:
            with times.of("start"):
                super().on_train_batch_start(*args)
            self.started = now()

        def on_train_batch_end(self, *args: Any) -> None:
            times["step"].append(now() - self.started)
            with times.of("end"):
                super().on_train_batch_end(*args)

        def on_train_epoch_end(self, *args: Any) -> None:
            super().on_train_epoch_end(*args)
            self.checked = now()

    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            default_root_dir=folder,
            max_epochs=3,
            accelerator=device.type,
            devices=1,
            callbacks=[Timed(held_out=images[:128], rules=[], strict=True, **{setting: True})],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(ResNet(), DataLoader(data, _BATCH))
    step = statistics.median(times["step"])
    hooks = sum(statistics.mean(times[name][_STEPS:]) for name in ("start", "end"))
    return [f"`{setting}=True`", f"{hooks / step:.2%}", f"{max(times['keeping']) / step:.2f}×"]
