"""What the monitor needs to know of a Trainer, from either of Lightning's two packages."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from uniformity_monitor.capture.runtime import Runtime, root_if_sharded
from uniformity_monitor.capture.taps import replaced_method
from uniformity_monitor.errors import SetupError
from uniformity_monitor.peers import Peers
from uniformity_monitor.settings import is_loggable
from uniformity_monitor.sinks.base import Sink
from uniformity_monitor.sinks.tensorboard import TensorBoardSink

_HUGE = 1e30


def runtime_of(trainer: Any) -> Runtime:
    """The Trainer's own device, batch hooks and precision."""
    module, precision = trainer.lightning_module, trainer.precision_plugin

    def transfer(batch: Any) -> Any:
        # Hooks often augment only `if self.trainer.training`, and every check must see the same.
        stage = trainer.state.stage
        if trainer.training:
            trainer.validating = True
        try:
            batch = precision.convert_input(batch)
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        finally:
            trainer.state.stage = stage

    @contextmanager
    def context() -> Iterator[None]:
        # What `forward` logs is the user's own curve, which the monitor's pass must not feed.
        with replaced_method(module, "log", lambda *_, **__: None), precision.forward_context():
            yield

    bar = trainer.progress_bar_callback
    return Runtime(
        device=trainer.strategy.root_device,
        peers=Peers.of_this_process() if trainer.world_size > 1 else Peers(),
        transfer=transfer,
        context=context,
        sharded_root=root_if_sharded(trainer.strategy.model),
        progress_bar=trainer.is_global_zero and getattr(bar, "is_enabled", bar is not None),
    )


def sinks_of(trainer: Any, names: Iterable[str]) -> dict[str, Sink]:
    """A sink for each logger that can show pictures."""
    sinks: dict[str, Sink] = {}
    for index, logger in enumerate(trainer.loggers):
        prefix = getattr(logger, "_prefix", "")
        prefix = prefix and prefix + getattr(logger, "LOGGER_JOIN_CHAR", "-")
        label = f"{type(logger).__name__} (logger {index})"
        if _is_a(logger, "MLFlowLogger"):
            _require_mlflow_names(names)
        if not trainer.is_global_zero:
            continue
        if _is_a(logger, "TensorBoardLogger"):
            sinks[label] = TensorBoardSink(logger.experiment, prefix)
        elif _is_a(logger, "MLFlowLogger"):
            from uniformity_monitor.sinks.mlflow import MLflowSink

            sinks[label] = MLflowSink(logger.experiment, logger.run_id, prefix)
    return sinks


def log_path(trainer: Any, jsonl: bool | str | os.PathLike[str]) -> Path | None:
    """By default beside a logger's own files, or else a file for this run under the root."""
    if not isinstance(jsonl, bool):
        return Path(jsonl)
    if not jsonl or trainer.fast_dev_run or not trainer.is_global_zero:
        return None
    for logger in trainer.loggers:
        if _is_a(logger, "TensorBoardLogger", "CSVLogger") and "://" not in str(logger.log_dir):
            return Path(logger.log_dir, "uniformity_monitor.jsonl")
    root = "." if "://" in trainer.default_root_dir else trainer.default_root_dir
    run_ids = (logger.run_id for logger in trainer.loggers if _is_a(logger, "MLFlowLogger"))
    name = next(run_ids, None) or f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9}"
    return Path(root, "uniformity_monitor_logs", f"{name}.jsonl")


def logger_step(trainer: Any) -> int:
    """The loggers' step, which is not `global_step` when there are several optimisers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def skipped_epoch_end(trainer: Any) -> bool:
    """Whether the fit resumes from a checkpoint that was saved after an epoch's last batch."""
    loop = trainer.fit_loop
    after_a_batch = loop.restarted_mid_epoch and loop.epoch_loop.restarted_on_train_batch_end
    return bool(after_a_batch and trainer.is_last_batch)


def watched_keys(trainer: Any, names: Iterable[str], epoch: int | None = None) -> dict[str, float]:
    """The layers' keys that a ModelCheckpoint, an EarlyStopping or a scheduler reads.

    With `epoch`, only those read in it. Each comes with a value that its reader will
    never take for an improvement.
    """
    prefixes = tuple(f"{name}/" for name in names)
    return {
        key: -_HUGE if getattr(getattr(reader, "scheduler", reader), "mode", "") == "max" else _HUGE
        for reader in [*trainer.callbacks, *trainer.lr_scheduler_configs]
        if isinstance(key := getattr(reader, "monitor", None), str)
        and key.startswith(prefixes)
        and (epoch is None or _reads_in(reader, epoch))
    }


def _reads_in(reader: Any, epoch: int) -> bool:
    # It is 0 for a ModelCheckpoint that saves by step or by time.
    every = getattr(reader, "every_n_epochs", 1)
    return bool(every) and (epoch + 1) % every == 0


def evaluation_loader(trainer: Any) -> tuple[Any, float]:
    """The first validation or test loader, and how many of its batches are run."""
    loop = trainer._active_loop if not trainer.training else trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None:
        return None, 0
    return loop._combined_loader.flattened[0], loop._max_batches[0]


def _is_a(logger: object, *class_names: str) -> bool:
    # By name, since the two packages have separate classes.
    return any(base.__name__ in class_names for base in type(logger).__mro__)


def _require_mlflow_names(names: Iterable[str]) -> None:
    for name in names:
        # Lightning removes these characters, and MLflow raises on what may be left.
        if not is_loggable(re.sub(r"[^a-zA-Z0-9_/. -]", "", name)):
            raise SetupError(
                f"MLflow cannot log under the name {name!r}. Use ASCII letters in layers=."
            )
