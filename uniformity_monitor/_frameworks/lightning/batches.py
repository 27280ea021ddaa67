"""Which batches a Trainer has for a check: held-out, validation or training ones."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.data.sources import TrainingSource
from uniformity_monitor._engine.watch import Watch


def choose_for_fit(watch: Watch, trainer: Any, batch: Any, *, by_step: bool) -> None:
    """`batch` is the first training batch, which `held_out=` makes unnecessary."""
    loader, n_batches = evaluation_loader(trainer)
    settings = watch.settings
    training = TrainingSource(batch, settings.max_samples, settings.reader(), watch.runtime)
    if settings.held_out is not None:
        watch.use_held_out(batch)
    elif by_step and _is_usable(loader, n_batches):
        watch.use(watch.loader_source(loader, "the validation loader"))
    elif by_step or not validates(trainer):
        watch.use(training)
    elif loader is None:
        # Lightning has not built the validation loader yet.
        watch.try_out(training)
    else:
        choose_for_evaluation(watch, trainer)
        if not watch.awaits_a_step:
            watch.require_routes()


def choose_for_evaluation(watch: Watch, trainer: Any) -> None:
    if watch.settings.held_out is not None:
        watch.use_held_out()
        return
    name = "the test loader" if trainer.testing else "the validation loader"
    loader, n_batches = evaluation_loader(trainer)
    if isinstance(loader, Iterator):
        raise SetupError(f"The monitor would use up {name}, an iterator. Set held_out=.")
    watch.use(watch.loader_source(loader, name), n_batches)


def validates(trainer: Any) -> bool:
    """Whether the fit has a validation loader that the monitor can read, or will have one."""
    loader, n_batches = evaluation_loader(trainer)
    return bool(trainer.enable_validation) and (loader is None or _is_usable(loader, n_batches))


def evaluation_loader(trainer: Any) -> tuple[Any, float]:
    """The first validation or test loader, and how many of its batches are run."""
    loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    while type(loader) in (list, tuple, dict, OrderedDict) and loader:
        loader = next(iter(loader.values() if isinstance(loader, Mapping) else loader))
    return (loader, counts[0]) if loader is not None and counts else (None, 0)


def _is_usable(loader: Any, n_batches: float) -> bool:
    """Whether a validation loader has batches, and can be read without using it up."""
    return loader is not None and n_batches > 0 and not isinstance(loader, Iterator)
