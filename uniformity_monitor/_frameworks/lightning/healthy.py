"""The checkpoint of the last check that left no alert open."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from uniformity_monitor._capture.taps import Taps


@dataclass(frozen=True)
class HealthyFile:
    """It lies beside the Trainer's other checkpoints."""

    trainer: Any
    suffix: str

    @property
    def path(self) -> str:
        trainer = self.trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir
        # Without "last" in the name, which `ckpt_path="last"` would pick up.
        return os.path.join(folder or trainer.default_root_dir, f"healthy{self.suffix}.ckpt")

    @property
    def optimisers(self) -> list[Any]:
        return list(self.trainer.optimizers)

    def save(self) -> None:
        try:
            self.trainer.save_checkpoint(self.path)
        except Exception:
            # The other ranks are waiting at the barrier that ends save_checkpoint.
            self.trainer.strategy.barrier()
            raise

    def remove(self) -> None:
        self.trainer.strategy.remove_checkpoint(self.path)


def after_the_models_hook(module: Any, hook: str, then: Callable[[], None]) -> Taps:
    """Call `then` once, after the model's own hook, which Lightning runs after the callbacks'."""
    taps = Taps()

    def around(method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        taps.remove()
        method(*args, **kwargs)
        then()

    taps.add(module, hook, around)
    return taps
