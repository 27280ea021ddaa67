"""Choose the data that a check measures: held-out, validation or training batches."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from uniformity_monitor._adapters.held_out import held_out_sets, loader_set
from uniformity_monitor._adapters.lightning import _compat
from uniformity_monitor._adapters.lightning.environment import to_device
from uniformity_monitor._data.batch import Reader
from uniformity_monitor._data.loaders import can_be_read_independently, independent_copy
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._sets.loader_set import LoaderSet
from uniformity_monitor._sets.training_set import TrainingSet, samples_that_fit
from uniformity_monitor._sets.validation_set import ValidationSet
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch.containers import leaves, register_batch
from uniformity_monitor._torch.runtime import Runtime

_VALIDATION = "the validation loader"


def sets_for_fit(
    runner: Runner, trainer: Any, batch: Any, batches_per_check: float, *, by_step: bool
) -> list[EvalSet]:
    """Return a fit's sets. `batch` is the first training batch, optional with `held_out=`."""
    loader, n_batches = evaluation_loader(trainer)
    if runner.settings.held_out is not None:
        return held_out_sets(runner, batch)
    if by_step and _is_usable(loader, n_batches):
        return [loader_set(loader, _VALIDATION, runner)]
    if by_step or not validates(trainer):
        return [_training_set(runner, trainer, batch, batches_per_check)]
    if loader is None:
        return [_before_the_first_validation(runner, trainer, batch)]
    return sets_for_evaluation(runner, trainer)


def sets_for_evaluation(runner: Runner, trainer: Any) -> list[EvalSet]:
    if runner.settings.held_out is not None:
        return held_out_sets(runner)
    return [validation_set(trainer, runner.settings, runner.runtime)]


def validation_set(trainer: Any, settings: Settings, runtime: Runtime) -> ValidationSet:
    label = "the test loader" if trainer.testing else _VALIDATION
    loader, n_batches = evaluation_loader(trainer)
    return ValidationSet(loader, label, n_batches, settings, runtime)


def validates(trainer: Any) -> bool:
    """Return whether the fit has or will have a validation loader that the monitor can read."""
    loader, n_batches = evaluation_loader(trainer)
    return bool(trainer.enable_validation) and (loader is None or _is_usable(loader, n_batches))


def evaluation_loader(trainer: Any) -> tuple[Any, float]:
    """Return the first validation or test loader, and how many of its batches are run."""
    loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    return (_first_of(loader), counts[0]) if loader is not None and counts else (None, 0)


def _first_of(loaders: Any) -> Any:
    while type(loaders) in (list, tuple, dict, OrderedDict) and loaders:
        loaders = next(iter(loaders.values() if isinstance(loaders, Mapping) else loaders))
    return loaders


def _training_set(runner: Runner, trainer: Any, batch: Any, batches_per_check: float) -> EvalSet:
    settings, runtime = runner.settings, runner.runtime
    reader, preview = Reader.of(settings), None
    register_batch(batch)
    fitting = runtime.peers.all_gather(lambda: samples_that_fit(batch))
    most = min([settings.max_samples, *(each * runtime.peers.shards for each in fitting if each)])
    if (loader := independent_copy(trainer.train_dataloader)) is not None:
        # Take as many samples as a check will, since rank and retrieval depend on the count.
        rows = min((tensor.size(0) for tensor in leaves(batch) if tensor.ndim), default=math.inf)
        trained = batches_per_check * rows * runtime.peers.shards
        budget = max(int(min(most, trained)), 2)
        as_in_training = replace(runtime, transfer=lambda raw: to_device(trainer, raw))
        preview = LoaderSet(loader, "the training loader", budget, reader, as_in_training)
    return TrainingSet(batch, most, reader, runtime, preview)


class PlaceholderSet(ValidationSet):
    """One training batch, which is used until Lightning has made the validation loader."""


def _before_the_first_validation(runner: Runner, trainer: Any, batch: Any) -> ValidationSet:
    """Return a set for the baseline, which is due before Lightning asks for the loader."""
    loader = None
    with suppress(Exception), preserved_rng(runner.device):
        loader = _first_of(_compat.validation_loaders(trainer))
    is_usable = runner.peers.all_of(_is_usable(loader, 1))
    kind, data = (ValidationSet, loader) if is_usable else (PlaceholderSet, [batch])
    return kind(data, _VALIDATION, math.inf, runner.settings, runner.runtime)


def _is_usable(loader: Any, n_batches: float) -> bool:
    """Return whether a validation loader has batches and can be read without consuming it."""
    has_batches = loader is not None and n_batches > 0
    return has_batches and not isinstance(loader, Iterator) and can_be_read_independently(loader)
