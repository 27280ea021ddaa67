"""Hand a check's scalars to Lightning's loggers, and to the callbacks that read them."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from uniformity_monitor._adapters.lightning.environment import key_for
from uniformity_monitor._adapters.lightning.rollbacks import early_stoppers
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor._session.messages import wrong_direction_note
from uniformity_monitor._session.step_limit import StepLimit
from uniformity_monitor._torch.hooks import replaced_method
from uniformity_monitor._torch.sharding import is_a

_WORST = 1e30
_NEVER = 2**62


def log(
    trainer: Any, values: Mapping[str, float], step: int, console: Console, *, at_once: bool = False
) -> None:
    """Log through `self.log`. With `at_once`, do not wait for log_every_n_steps."""
    # `self.log` gives every logger the same key, so keys that need renaming are sent directly.
    direct = {
        key: value
        for key, value in values.items()
        if at_once or any(key_for(logger, key) != key for logger in trainer.loggers)
    }
    with console.contained("Logging"):
        for key, value in values.items():
            # All ranks hold the same value, so `max` changes nothing, where a mean would round.
            trainer.lightning_module.log(
                key,
                value,
                logger=False if key in direct else None,
                sync_dist=trainer.world_size > 1,
                reduce_fx="max",
                batch_size=1,
            )
    if direct:
        log_directly(trainer, direct, step, console)


def log_directly(trainer: Any, values: Mapping[str, float], step: int, console: Console) -> None:
    """Call the loggers directly. Between epochs, `self.log` waits for log_every_n_steps."""
    for logger in trainer.loggers if values else ():
        with console.contained(f"Logging to {type(logger).__name__}"):
            named = {key_for(logger, key): v for key, v in values.items()}
            logger.log_metrics(named, step=step)


@contextmanager
def log_at_step(step: int, trainer: Any, own: Container[str]) -> Iterator[None]:
    """Make TensorBoard and MLflow log the `own` keys at `step`.

    A new Trainer evaluates at step 0, and TensorBoard drops a curve's points after a new one.
    """

    def log_metrics(log: Any, metrics: Mapping[str, float], *args: Any, **kwargs: Any) -> None:
        log({key: value for key, value in metrics.items() if key not in own}, *args, **kwargs)
        log({key: value for key, value in metrics.items() if key in own}, step)

    with ExitStack() as stack:
        for logger in (
            each for each in trainer.loggers if is_a(each, "TensorBoardLogger", "MLFlowLogger")
        ):
            split_by_step = partial(log_metrics, logger.log_metrics)
            stack.enter_context(replaced_method(logger, "log_metrics", split_by_step))
        yield


def log_learning_rate(trainer: Any, rate: float, console: Console) -> None:
    with console.contained("Logging"):
        trainer.lightning_module.log("learning_rate_in_force", rate, on_step=True, batch_size=1)


@contextmanager
def logging_limited_lr(trainer: Any, limit: StepLimit) -> Iterator[None]:
    """Make a LearningRateMonitor log the limited learning rates, not the schedule's own."""
    with ExitStack() as stack:
        for reader in (each for each in trainer.callbacks if is_a(each, "LearningRateMonitor")):
            for hook in ("on_train_batch_start", "on_train_epoch_start"):
                shown = partial(_call_with_limited_lr, limit, getattr(reader, hook))
                stack.enter_context(replaced_method(reader, hook, shown))
        yield


@contextmanager
def skipping_stale_schedulers(
    trainer: Any, names: Iterable[str], fresh: Iterable[str]
) -> Iterator[None]:
    """Have Lightning skip a ReduceLROnPlateau whose key the latest check has not measured."""
    stale = watched_keys(trainer, names).keys() - fresh
    with ExitStack() as stack:
        for config in trainer.lr_scheduler_configs:
            if config.monitor in stale:
                stack.callback(setattr, config, "frequency", config.frequency)
                config.frequency = _NEVER
        yield


def fill_missing_metrics(trainer: Any, scalars: Mapping[str, float]) -> None:
    """Fill in keys missing after a resume or an error, so that no reader ends the fit."""
    metrics, device = trainer.callback_metrics, trainer.strategy.root_device
    for key in scalars.keys() - metrics.keys():
        metrics[key] = torch.tensor(scalars[key], device=device)


def watched_keys(trainer: Any, names: Iterable[str], epoch: int | None = None) -> dict[str, float]:
    """Return the layers' keys that a ModelCheckpoint, an EarlyStopping or a scheduler reads.

    With `epoch`, return only the keys that are read in that epoch. Each key maps to a value that
    its reader will never take for an improvement.
    """
    keys = {f"{name}/{metric}" for name in names for metric in (*METRICS, "collapsed")}
    return {
        reader.monitor: _worst_for(reader)
        for reader in _readers(trainer, keys)
        if epoch is None or _reads_in(reader, epoch)
    }


def report_wrong_modes(trainer: Any, keys: Container[str], console: Console) -> None:
    """Say if a reader's `mode` is wrong. The default is "min", but most metrics should rise."""
    for reader in _readers(trainer, keys):
        owner = _mode_owner(reader)
        if other := {"min": "max", "max": "min"}.get(getattr(owner, "mode", "")):
            name, remedy = type(owner).__name__, f'mode="{other}"'
            if note := wrong_direction_note(
                reader.monitor, name, remedy, seeks_highest=other == "min"
            ):
                console.say_once(note, note)


def hold_patience(trainer: Any, keys: Container[str], held: dict[int, int], *, blind: bool) -> None:
    """Keep an EarlyStopping from counting a failed check as one without improvement.

    EarlyStopping cannot skip a value, so its count is lowered by one first. `held` keeps the
    counts.
    """
    for reader in early_stoppers(trainer):
        if reader.monitor not in keys:
            continue
        if blind:
            reader.wait_count = held.setdefault(id(reader), reader.wait_count) - 1
        else:
            reader.wait_count = held.pop(id(reader), reader.wait_count)


def _call_with_limited_lr(limit: StepLimit, hook: Any, *args: Any, **kwargs: Any) -> None:
    with limit.shown():
        hook(*args, **kwargs)


def _readers(trainer: Any, keys: Container[str]) -> list[Any]:
    return [
        reader
        for reader in [*trainer.callbacks, *trainer.lr_scheduler_configs]
        if isinstance(key := getattr(reader, "monitor", None), str) and key in keys
    ]


def _mode_owner(reader: Any) -> Any:
    """Return the callback or scheduler that has the reader's `mode`."""
    return getattr(reader, "scheduler", reader)


def _worst_for(reader: Any) -> float:
    """Return the worst value that does not make the reader end the fit at once."""
    if (limit := getattr(reader, "divergence_threshold", None)) is not None:
        # Stay just inside the threshold, since the value is rounded to float32.
        return float(limit + math.copysign(1e-6 * abs(limit), 1 if reader.mode == "max" else -1))
    return -_WORST if getattr(_mode_owner(reader), "mode", "") == "max" else _WORST


def _reads_in(reader: Any, epoch: int) -> bool:
    # It is 0 for a ModelCheckpoint that saves by step or by time.
    every = getattr(reader, "every_n_epochs", 1)
    return bool(every) and (epoch + 1) % every == 0
