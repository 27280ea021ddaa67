"""The healthy checkpoint as Lightning saves it."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import fsspec
from fsspec.core import url_to_fs

from uniformity_monitor._adapters.lightning.checked_weights import (
    add_weights,
    copy_weights,
    load_checked_weights,
)
from uniformity_monitor._checkpoints import files
from uniformity_monitor._checkpoints.reading import read_checkpoint
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import to_state
from uniformity_monitor._torch.hooks import Hook, Hooks, replaced_method
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.sharding import is_a

_STATE_IN_A_FOLDER = "uniformity_monitor.json"


class LightningStore:
    """Saves the healthy checkpoint beside the Trainer's others. A sharded one is a folder."""

    move_to_new_name = staticmethod(files.move_to_new_name)
    load_weights = staticmethod(load_checked_weights)

    def __init__(self, trainer: Any, suffix: str, runtime: Runtime) -> None:
        self._trainer, self._suffix = trainer, suffix
        self._peers, self._is_sharded = runtime.peers, runtime.is_sharded
        self._checked: dict[str, Any] = {}
        self._name_in_the_plugin: str | None = None

    @property
    def default_path(self) -> str:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir
        # The name must not contain "last", or `ckpt_path="last"` would pick it up.
        return os.path.join(folder or trainer.default_root_dir, f"healthy{self._suffix}.ckpt")

    @property
    def optimisers(self) -> list[Any]:
        return list(self._trainer.optimizers)

    @property
    def has_checked_weights(self) -> bool:
        return bool(self._checked)

    def note_checked_weights(self) -> None:
        """Copy the weights being measured, since a callback may swap them before the save."""
        if self._peers.rank == 0 and not self._is_sharded:
            self._checked = copy_weights(self._trainer.lightning_module)

    def forget_checked_weights(self) -> None:
        self._checked = {}

    def write(self, draft: str, record: Record) -> str | None:
        if self._name_in_the_plugin is None:
            self._save(draft)
            if self._peers.from_rank_zero(lambda: self._finish(draft, record)):
                return None
            names = files.versions_of(self.default_path)
            self._name_in_the_plugin = self._peers.from_rank_zero(
                lambda: next(name for name in names if not self._plugin_has(name))
            )
            self._trainer.strategy.remove_checkpoint(draft)
        self._save(self._name_in_the_plugin)
        return self._name_in_the_plugin

    @staticmethod
    def read_states(path: str) -> list[Mapping[str, Any]]:
        file_system, place = url_to_fs(path)
        if file_system.isdir(place):
            return [json.loads(file_system.cat_file(f"{place}/{_STATE_IN_A_FOLDER}"))]
        states = read_checkpoint(path)["callbacks"]
        return [state for key, state in states.items() if str(key).startswith("UniformityMonitor")]

    @staticmethod
    def resume_command(path: str | None, learning_rate: float | None) -> str:
        if path is None:
            return "UniformityMonitor(..., keep_healthy_checkpoint=True)"
        monitor = (
            f", callbacks=[UniformityMonitor(..., resume_lr={learning_rate:g})]"
            if learning_rate
            else ""
        )
        return f"Trainer(...{monitor}).fit(model, ..., ckpt_path={path!r})"

    def _finish(self, draft: str, record: Record) -> bool:
        """Complete the draft. Return False if it is in a plugin's own storage, not on disk."""
        file_system, place = url_to_fs(draft)
        if file_system.isdir(place):
            with fsspec.open(os.path.join(draft, _STATE_IN_A_FOLDER), "w") as file:
                json.dump(to_state(record), file)
        if file_system.exists(place):
            return True
        if self._plugin_has(draft):
            return False
        # Lightning swallows a PermissionError.
        raise OSError(f"No file was written to {os.path.dirname(draft)}. Is it read-only?")

    def _plugin_has(self, path: str) -> bool:
        with suppress(Exception):
            return self._trainer.strategy.checkpoint_io.load_checkpoint(path) is not None
        return False

    def _save(self, path: str) -> None:
        """Save a complete checkpoint, or raise on all ranks. Call on every rank."""
        strategy, plugin = self._trainer.strategy, self._trainer.strategy.checkpoint_io
        save_checkpoint = strategy.save_checkpoint

        # The model and other callbacks edit the weights in their hooks, and no hook runs later.
        def with_checked_weights(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if self._checked:
                add_weights(checkpoint, self._checked, self._trainer.lightning_module)
            save_checkpoint(checkpoint, *args, **kwargs)

        def write() -> None:
            if is_a(plugin, "AsyncCheckpointIO"):
                strategy.checkpoint_io = plugin.checkpoint_io
            try:
                if not self._checked:
                    # The first weights are saved before any check.
                    self.note_checked_weights()
                with (
                    replaced_method(strategy, "save_checkpoint", with_checked_weights),
                    preserved_rng(strategy.root_device),
                ):
                    self._trainer.save_checkpoint(path, weights_only=False)
            except Exception:
                # The other ranks are waiting at the barrier that ends save_checkpoint.
                strategy.barrier()
                raise
            finally:
                if is_a(plugin, "AsyncCheckpointIO"):
                    strategy.checkpoint_io = plugin

        self._peers.run_on_all(write)


def after_the_models_hook(module: Any, hook: str, then: Callable[[], None]) -> Hooks:
    """Call `then` once, after the model's own hook, which Lightning runs after the callbacks'."""

    def around(method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        hooks.remove()
        method(*args, **kwargs)
        then()

    hooks = Hooks([Hook(module, hook, around)])
    return hooks
