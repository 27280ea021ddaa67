"""What a check hands back to Lightning: its scalars, and a checkpoint if it was healthy."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from uniformity_monitor.console import Faults
from uniformity_monitor.record import Record


@dataclass(frozen=True)
class Reporter:
    trainer: Any
    faults: Faults

    def log(self, scalars: Mapping[str, float], *, to_loggers: bool = True) -> None:
        with self.faults.contained("Logging"):
            for key, value in scalars.items():
                # All ranks hold the same value, so `max` changes nothing, where a mean would round.
                self.trainer.lightning_module.log(
                    key,
                    value,
                    logger=None if to_loggers else False,
                    sync_dist=self.trainer.world_size > 1,
                    reduce_fx="max",
                    batch_size=1,
                )

    def log_between_epochs(self, scalars: Mapping[str, float], step: int) -> None:
        """`self.log` alone would wait for a multiple of log_every_n_steps, and miss the check."""
        self.log(scalars, to_loggers=False)
        self.log_directly(scalars, step)

    def log_directly(self, scalars: Mapping[str, float], step: int) -> None:
        for logger in self.trainer.loggers:
            with self.faults.contained(f"Logging to {type(logger).__name__}"):
                logger.log_metrics(dict(scalars), step=step)

    def supply(self, scalars: Mapping[str, float]) -> None:
        """Fill in keys that other callbacks would end the fit for, after a resume or a fault."""
        metrics, device = self.trainer.callback_metrics, self.trainer.strategy.root_device
        for key in scalars.keys() - metrics.keys():
            metrics[key] = torch.tensor(scalars[key], device=device)


def save_healthy(trainer: Any, record: Record, suffix: str) -> None:
    """Save beside the Trainer's other checkpoints, and note it for the stop's message."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir
    # Without "last" in the name, which `ckpt_path="last"` would pick up.
    path = os.path.join(folder or trainer.default_root_dir, f"healthy{suffix}.ckpt")
    earlier = record.healthy_checkpoint
    record.healthy_checkpoint = trainer.current_epoch, trainer.global_step, path
    try:
        trainer.save_checkpoint(path)
    except Exception:
        record.healthy_checkpoint = earlier
        # The other ranks are waiting at the barrier that ends save_checkpoint.
        trainer.strategy.barrier()
        raise
