"""The checkpoint of the last check that left no alert open."""

import os
from typing import Any

from lightning_utilities import is_overridden

from uniformity_monitor._engine.record import Record
from uniformity_monitor._frameworks.lightning.environment import is_a


def save_healthy(trainer: Any, record: Record, epoch: int, suffix: str) -> None:
    """Save beside the Trainer's other checkpoints, and note it for the stop's message."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir
    # Without "last" in the name, which `ckpt_path="last"` would pick up.
    path = os.path.join(folder or trainer.default_root_dir, f"healthy{suffix}.ckpt")
    earlier = record.healthy_checkpoint
    record.healthy_checkpoint = epoch, trainer.global_step, path
    try:
        trainer.save_checkpoint(path)
    except Exception:
        record.healthy_checkpoint = earlier
        # The other ranks are waiting at the barrier that ends save_checkpoint.
        trainer.strategy.barrier()
        raise


def epoch_ends_after(trainer: Any, callback: Any) -> bool:
    """Whether the model or a later callback has yet to end the epoch, and may change the model."""
    later = trainer.callbacks[trainer.callbacks.index(callback) + 1 :]
    return any(
        is_overridden("on_train_epoch_end", owner, base)
        for owner in [trainer.lightning_module, *later]
        if not is_a(owner, "Checkpoint", "EarlyStopping", "ProgressBar")
        for base in type(owner).__mro__
        if base.__name__ in ("LightningModule", "Callback") and "lightning" in base.__module__
    )
