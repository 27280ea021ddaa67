"""Which batches a Trainer has for a check: held-out, validation or training ones."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from uniformity_monitor._adapters.lightning import _compat
from uniformity_monitor._adapters.lightning.environment import to_device
from uniformity_monitor._data.loaders import apart_from_training, can_be_read_apart
from uniformity_monitor._data.parking import samples_that_fit
from uniformity_monitor._data.sources import LoaderSource, TrainingSource
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._session.held_out import held_out_sets
from uniformity_monitor._session.lifecycle import Lifecycle
from uniformity_monitor._torch.containers import leaves

_VALIDATION = "the validation loader"


def choose_for_fit(lifecycle: Lifecycle, trainer: Any, batch: Any, *, by_step: bool) -> None:
    """`batch` is the first training batch, which `held_out=` makes unnecessary."""
    collector = lifecycle.collector
    loader, n_batches = evaluation_loader(trainer)
    if collector.settings.held_out is not None:
        lifecycle.use(held_out_sets(collector.embedder, collector.settings, batch))
    elif by_step and _is_usable(loader, n_batches):
        lifecycle.use(collector.loader_source(loader, _VALIDATION))
    elif by_step or not validates(trainer):
        lifecycle.use(_training_source(lifecycle, trainer, batch))
    elif loader is None:
        lifecycle.use(_before_the_first_validation(lifecycle, trainer, batch), math.inf)
    else:
        choose_for_evaluation(lifecycle, trainer)


def choose_for_evaluation(lifecycle: Lifecycle, trainer: Any) -> None:
    collector = lifecycle.collector
    if collector.settings.held_out is not None:
        lifecycle.use(held_out_sets(collector.embedder, collector.settings))
        return
    name = "the test loader" if trainer.testing else _VALIDATION
    loader, n_batches = evaluation_loader(trainer)
    lifecycle.use(collector.loader_source(loader, name), n_batches)


def validates(trainer: Any) -> bool:
    """Whether the fit has a validation loader that the monitor can read, or will have one."""
    loader, n_batches = evaluation_loader(trainer)
    return bool(trainer.enable_validation) and (loader is None or _is_usable(loader, n_batches))


def evaluation_loader(trainer: Any) -> tuple[Any, float]:
    """The first validation or test loader, and how many of its batches are run."""
    loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    return (_first_of(loader), counts[0]) if loader is not None and counts else (None, 0)


def _first_of(loaders: Any) -> Any:
    while type(loaders) in (list, tuple, dict, OrderedDict) and loaders:
        loaders = next(iter(loaders.values() if isinstance(loaders, Mapping) else loaders))
    return loaders


def _training_source(lifecycle: Lifecycle, trainer: Any, batch: Any) -> TrainingSource:
    settings, runtime = lifecycle.collector.settings, lifecycle.collector.runtime
    reader, preview = settings.reader(), None
    fitting = runtime.peers.everyone(lambda: samples_that_fit(batch))
    most = min([settings.max_samples, *(each * runtime.peers.shards for each in fitting if each)])
    if (loader := apart_from_training(trainer.train_dataloader)) is not None:
        # As many samples as a check will have, since ranks and retrieval depend on that.
        rows = min((tensor.size(0) for tensor in leaves(batch) if tensor.ndim), default=math.inf)
        trained = lifecycle.batches_per_check * rows * runtime.peers.shards
        budget = max(int(min(most, trained)), 2)
        as_in_training = replace(runtime, transfer=lambda raw: to_device(trainer, raw))
        preview = LoaderSource(loader, "the training loader", budget, reader, as_in_training)
    return TrainingSource(batch, most, reader, runtime, preview)


def _before_the_first_validation(lifecycle: Lifecycle, trainer: Any, batch: Any) -> LoaderSource:
    """Lightning has not asked for the loader yet, and the baseline cannot wait."""
    collector, loader = lifecycle.collector, None
    with suppress(Exception), preserved_rng(collector.runtime.device):
        loader = _first_of(_compat.validation_loaders(trainer))
    is_usable = collector.runtime.peers.all_of(_is_usable(loader, 1))
    if is_usable:
        return collector.loader_source(loader, _VALIDATION)
    lifecycle.forgo_baseline()
    return collector.loader_source([batch], _VALIDATION)


def _is_usable(loader: Any, n_batches: float) -> bool:
    """Whether a validation loader has batches, and can be read without using it up."""
    has_batches = loader is not None and n_batches > 0
    return has_batches and not isinstance(loader, Iterator) and can_be_read_apart(loader)
