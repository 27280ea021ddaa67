"""The healthy checkpoint as Lightning saves it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs

from uniformity_monitor._base.peers import Peers
from uniformity_monitor._capture.sharding import is_a
from uniformity_monitor._capture.taps import Taps
from uniformity_monitor._engine.healthy import draft_of, put_in_place, remove


@dataclass(frozen=True)
class HealthyFile:
    """It lies beside the Trainer's other checkpoints."""

    trainer: Any
    suffix: str
    peers: Peers

    @property
    def path(self) -> str:
        """A collective, since `log_dir` is."""
        trainer = self.trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir
        # Without "last" in the name, which `ckpt_path="last"` would pick up.
        return os.path.join(folder or trainer.default_root_dir, f"healthy{self.suffix}.ckpt")

    @property
    def optimisers(self) -> list[Any]:
        return list(self.trainer.optimizers)

    def save(self) -> None:
        path = self.path
        draft = draft_of(path)
        try:
            self._write(draft)
            # A plugin may keep its checkpoints where no file shows, and so none can be renamed.
            has_a_draft = self.peers.from_rank_zero(lambda: url_to_fs(draft)[0].exists(draft))
            if has_a_draft:
                self.peers.from_rank_zero(lambda: put_in_place(draft, path))
            else:
                self._write(path)
                self.trainer.strategy.remove_checkpoint(draft)
        finally:
            if self.peers.rank == 0:
                remove(draft)

    def remove(self) -> None:
        self.trainer.strategy.remove_checkpoint(self.path)

    def _write(self, path: str) -> None:
        """A collective. It fails on all ranks if it does on one, and returns once it is whole."""
        strategy, plugin = self.trainer.strategy, self.trainer.strategy.checkpoint_io

        def write() -> None:
            if is_a(plugin, "AsyncCheckpointIO"):
                strategy.checkpoint_io = plugin.checkpoint_io
            try:
                self.trainer.save_checkpoint(path)
            except Exception:
                # The other ranks are waiting at the barrier that ends save_checkpoint.
                strategy.barrier()
                raise
            finally:
                if is_a(plugin, "AsyncCheckpointIO"):
                    strategy.checkpoint_io = plugin

        self.peers.each(write)


def line_to_go_on(path: str | None, rate: float | None) -> str:
    if path is None:
        return "UniformityMonitor(..., keep_healthy_checkpoint=True)"
    monitor = f", callbacks=[UniformityMonitor(..., resume_lr={rate:g})]" if rate else ""
    return f"Trainer(...{monitor}).fit(model, ..., ckpt_path={path!r})"


def after_the_models_hook(module: Any, hook: str, then: Callable[[], None]) -> Taps:
    """Call `then` once, after the model's own hook, which Lightning runs after the callbacks'."""
    taps = Taps()

    def around(method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        taps.remove()
        method(*args, **kwargs)
        then()

    taps.add(module, hook, around)
    return taps
