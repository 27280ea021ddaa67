"""Every use of Lightning's private names. tests/frameworks/lightning/test_compat.py tests each."""

from typing import Any


def logger_step(trainer: Any) -> int:
    """The loggers' step, which is not `global_step` when there are several optimisers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def logger_prefix(logger: Any) -> str:
    """What the logger puts before every key."""
    prefix = getattr(logger, "_prefix", "")
    return prefix and prefix + getattr(logger, "LOGGER_JOIN_CHAR", "-")


def skipped_epoch_end(trainer: Any) -> bool:
    """Whether the fit resumes from a checkpoint that was saved after an epoch's last batch."""
    loop = trainer.fit_loop
    after_a_batch = loop.restarted_mid_epoch and loop.epoch_loop.restarted_on_train_batch_end
    return bool(after_a_batch and trainer.is_last_batch)


def before_batch_transfer(module: Any, batch: Any) -> Any:
    """Run `on_before_batch_transfer` of the model or of the data module, as Lightning chooses."""
    return module._on_before_batch_transfer(batch, dataloader_idx=0)


def validation_loaders(trainer: Any) -> Any:
    """Those that were given to `fit`, or that `val_dataloader()` returns, with nothing set up."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()


def own_sampler(sampler: Any) -> Any:
    """The user's sampler, if Lightning has wrapped it to distribute it."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def logs_hyperparameters(module: Any) -> bool:
    """False after `save_hyperparameters(logger=False)`, and wherever that cannot be told."""
    return bool(getattr(module, "_log_hyperparams", False))
