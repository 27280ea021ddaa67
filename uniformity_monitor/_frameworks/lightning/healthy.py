"""The checkpoint of the last check that left no alert open."""

import os
from collections.abc import Callable
from typing import Any

from uniformity_monitor._capture.taps import LastingTaps
from uniformity_monitor._engine.record import Record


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


def after_the_models_hook(module: Any, hook: str, then: Callable[[], None]) -> LastingTaps:
    """Call `then` once, after the model's own hook, which Lightning runs after the callbacks'."""
    taps = LastingTaps()

    def around(method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        taps.remove()
        method(*args, **kwargs)
        then()

    taps.add(module, hook, around)
    return taps
