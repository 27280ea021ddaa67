"""Every use of Lightning's private names. tests/adapters/lightning/test_compat.py tests each.

Each has a fallback, so that a release of Lightning without the name does not end a fit.
"""

from typing import Any

from uniformity_monitor._core.private_names import attribute, missing

_LOGGER_STEP = "fit_loop.epoch_loop._batches_that_stepped"
_RESTART = "fit_loop.restarted_mid_epoch", "fit_loop.epoch_loop.restarted_on_train_batch_end"
_VALIDATION_LOADERS = "fit_loop.epoch_loop.val_loop._data_source.dataloader"


def missing_names(trainer: Any) -> list[str]:
    transfer = "lightning_module._on_before_batch_transfer"
    return missing(trainer, (_LOGGER_STEP, *_RESTART, _VALIDATION_LOADERS, transfer))


def logger_step(trainer: Any) -> int:
    """Return the loggers' step, which differs from `global_step` with several optimisers."""
    step = attribute(trainer, _LOGGER_STEP)
    return int(trainer.global_step if step is None else step)


def logger_prefix(logger: Any) -> str:
    """Return the prefix that the logger puts before every key."""
    prefix = getattr(logger, "_prefix", "")
    return prefix and prefix + getattr(logger, "LOGGER_JOIN_CHAR", "-")


def skipped_epoch_end(trainer: Any) -> bool:
    """Return whether the fit resumes from a checkpoint saved after an epoch's last batch."""
    after_a_batch = all(attribute(trainer, flag) for flag in _RESTART)
    return bool(after_a_batch and trainer.is_last_batch)


def before_batch_transfer(module: Any, batch: Any) -> Any:
    """Run `on_before_batch_transfer` of the model or of the data module, as Lightning chooses."""
    if hasattr(module, "_on_before_batch_transfer"):
        return module._on_before_batch_transfer(batch, dataloader_idx=0)
    data, hook = module.trainer.datamodule, "on_before_batch_transfer"
    # Both inherit the hook from DataHooks, and that of a data module that overrides it wins.
    is_overridden = sum(hook in vars(base) for base in type(data).__mro__) > 1
    return (data if is_overridden else module).on_before_batch_transfer(batch, 0)


def validation_loaders(trainer: Any) -> Any:
    """Return the loaders from `fit` or `val_dataloader()`, without setting up validation."""
    loaders = attribute(trainer, _VALIDATION_LOADERS)
    return None if loaders is None else loaders()


def saves_at_this_step(checkpoint_callback: Any, step: int) -> bool:
    interval = getattr(checkpoint_callback, "_every_n_train_steps", 0)
    return bool(interval) and step % interval == 0


def own_sampler(sampler: Any) -> Any:
    """Return the user's sampler, unwrapped if Lightning has wrapped it to distribute it."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def logs_hyperparameters(module: Any) -> bool:
    """Return False after `save_hyperparameters(logger=False)`, or if the setting is unknown."""
    return bool(getattr(module, "_log_hyperparams", False))
