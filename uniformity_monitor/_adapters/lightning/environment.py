"""Read what the monitor needs from a Trainer of either of Lightning's two packages."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from uniformity_monitor._adapters.lightning import _compat
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.private_names import warn_of_missing
from uniformity_monitor._record.log import RUN_NAME
from uniformity_monitor._session.learning_rates import LearningRates
from uniformity_monitor._sinks import mlflow, tensorboard
from uniformity_monitor._sinks.names import safe_key, survives_mlflow_logger
from uniformity_monitor._sinks.registry import DASHBOARDS, Sinks
from uniformity_monitor._torch._compat import is_compiled
from uniformity_monitor._torch.hooks import replaced_method
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.sharding import is_a, root_if_sharded


def runtime_of(trainer: Any) -> Runtime:
    """Return a Runtime with the Trainer's device, batch hooks and precision."""
    module, precision = trainer.lightning_module, trainer.precision_plugin
    if trainer.is_global_zero:
        warn_of_missing("Lightning", _compat.missing_names(trainer))

    def transfer(batch: Any) -> Any:
        # Hooks often augment only `if self.trainer.training`, and every check must see the same.
        stage = trainer.state.stage
        if trainer.training:
            trainer.validating = True
        try:
            return to_device(trainer, batch)
        finally:
            trainer.state.stage = stage

    @contextmanager
    def context() -> Iterator[None]:
        # The monitor's forward pass must not add points to the curves that `forward` logs.
        with replaced_method(module, "log", lambda *_, **__: None), precision.forward_context():
            yield

    bar = trainer.progress_bar_callback
    return Runtime(
        device=trainer.strategy.root_device,
        peers=_peers_of(trainer),
        transfer=transfer,
        forward_context=context,
        sharded_root=root_if_sharded(trainer.strategy.model),
        is_traceable=not is_compiled(module),
        other_state=partial(_other_state, trainer),
        own_sampler=_compat.own_sampler,
        progress_bar=trainer.is_global_zero and getattr(bar, "is_enabled", bar is not None),
    )


def _other_state(trainer: Any) -> list[Any]:
    """Leave out the callbacks that remember what has happened, such as a best score."""
    skipped = "Checkpoint", "EarlyStopping", "MonitorBase"
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return [
        *(each for each in trainer.callbacks if not is_a(each, *skipped)),
        *filter(None, [scaler]),
    ]


def to_device(trainer: Any, batch: Any) -> Any:
    """Move a batch to the device through the user's hooks, in the Trainer's current stage."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = _compat.before_batch_transfer(trainer.lightning_module, batch)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def total_steps(trainer: Any) -> float:
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else float(steps)


def learning_rates_of(trainer: Any, given: Sequence[float]) -> LearningRates:
    steps = total_steps(trainer)
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
    configs = trainer.lr_scheduler_configs
    # Under manual optimisation the interval says nothing, and a scheduler may step at each batch.
    is_manual = not trainer.lightning_module.automatic_optimization
    lengths = [steps if is_manual or each.interval == "step" else epochs for each in configs]
    schedulers = [(c.scheduler, n / c.frequency) for c, n in zip(configs, lengths, strict=True)]
    return LearningRates(trainer.optimizers, schedulers, given)


def next_free_step(trainer: Any) -> int:
    """Return the first step that no monitor's curve in TensorBoard or MLflow has reached."""
    last = [-1]
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if is_a(logger, "TensorBoardLogger"):
            last.append(tensorboard.last_step_in(logger.log_dir))
        elif is_a(logger, "MLFlowLogger"):
            last.append(mlflow.last_step_in(logger.experiment, logger.run_id))
    return max(last) + 1


def key_for(logger: Any, key: str) -> str:
    """Return the name of `key` in this logger. MLflow's would merge or reject some keys."""
    if not is_a(logger, "MLFlowLogger"):
        return key
    return key if survives_mlflow_logger(key, _compat.logger_prefix(logger)) else safe_key(key)


def _peers_of(trainer: Any) -> Peers:
    if trainer.world_size == 1:
        return Peers()
    peers = Peers.of_this_process(trainer.strategy.root_device)
    split = trainer.distributed_sampler_kwargs or {}
    shares_samples = split.get("num_replicas", peers.size) < peers.size
    return peers.grouped(split["rank"]) if shares_samples else peers


def sinks_of(trainer: Any, jsonl: bool | str | os.PathLike[str]) -> Sinks:
    """Return the JSONL log and a sink for each logger that can show images."""
    if not trainer.is_global_zero:
        return Sinks()
    dashboards = {
        f"{type(logger).__name__} (logger {index})": dashboard.module.from_logger(
            logger, _compat.logger_prefix(logger)
        )
        for index, logger in enumerate(trainer.loggers)
        for dashboard in DASHBOARDS.values()
        if is_a(logger, dashboard.logger_class)
    }
    log, chosen = _log_path(trainer, jsonl), _hyperparameters(trainer)
    for tracker in (each for each in trainer.loggers if is_a(each, "MLFlowLogger")):
        # The log's file is named by the run's id, which tells a reader nothing.
        with suppress(Exception):
            chosen[RUN_NAME] = tracker.experiment.get_run(tracker.run_id).info.run_name
    folders = (logger.log_dir for logger in trainer.loggers if is_a(logger, "CSVLogger"))
    name = next(folders, type(trainer.lightning_module).__name__)
    return Sinks(dashboards, log, take_scalars=False, hyperparameters=chosen, default_name=name)


def _hyperparameters(trainer: Any) -> dict[str, object]:
    """Return the model's logged hyperparameters, or two of the optimiser's if it has none."""
    module = trainer.lightning_module
    if trainer.state.fn != "fit":
        return {}
    if module.hparams_initial:
        is_logged = trainer.loggers and _compat.logs_hyperparameters(module)
        return dict(module.hparams_initial) if is_logged else {}
    defaults = next((getattr(each, "defaults", {}) for each in trainer.optimizers), {})
    return {name: defaults.get(name) for name in ("lr", "weight_decay")}


def _log_path(trainer: Any, jsonl: bool | str | os.PathLike[str]) -> str | None:
    """Return the log's path. The default is beside a logger's files, or else under the root."""
    if not isinstance(jsonl, bool):
        return os.fspath(jsonl)
    if not jsonl or trainer.fast_dev_run:
        return None
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger", "CSVLogger"):
            return os.path.join(logger.log_dir, "uniformity_monitor.jsonl")
    run_ids = (logger.run_id for logger in trainer.loggers if is_a(logger, "MLFlowLogger"))
    name = next(run_ids, None) or f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9}"
    return os.path.join(trainer.default_root_dir, "uniformity_monitor_logs", f"{name}.jsonl")
