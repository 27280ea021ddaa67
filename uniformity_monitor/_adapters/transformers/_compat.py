"""Every use of the Trainer's private names. tests/integration/hf/test_compat.py tests each."""

import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.private_names import missing
from uniformity_monitor._torch import containers
from uniformity_monitor._torch.hooks import replaced_method
from uniformity_monitor._torch.sharding import is_a

PRIVATE_NAMES = (
    "_evaluate",
    "_get_collator_with_removed_columns",
    "_get_learning_rate",
    "_get_output_dir",
    "_prepare_input",
    "_remove_unused_columns",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
)
"""Each has a fallback, except that without the last two no healthy checkpoint is saved."""


def missing_names(trainer: Any) -> list[str]:
    return missing(trainer, PRIVATE_NAMES)


def calling_trainer(state: Any) -> Any:
    """Return the Trainer that is running a hook. Callbacks are given neither it nor its data."""
    frame = inspect.currentframe()
    while frame:
        own = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if is_a(own, "Trainer") and getattr(own, "state", None) is state:
            return own
        frame = frame.f_back
    raise SetupError(
        "TransformersMonitor must be among the callbacks of a transformers.Trainer. For a loop of "
        "your own, use RepresentationMonitor."
    )


def resumed_checkpoint(trainer: Any) -> str | None:
    """Return the folder that the running `train` resumed from, which no hook is given."""
    frame = inspect.currentframe()
    while frame:
        if "resume_from_checkpoint" in frame.f_code.co_varnames:
            path = frame.f_locals.get("resume_from_checkpoint")
            if frame.f_locals.get("self") is trainer and isinstance(path, str | os.PathLike):
                return os.path.abspath(path)
        frame = frame.f_back
    return None


def logging_limited_lr(trainer: Any, factor: Callable[[], float]) -> AbstractContextManager[None]:
    """Have the Trainer log its schedule's learning rate times the factor that is in force."""
    if (own := getattr(trainer, "_get_learning_rate", None)) is None:
        return nullcontext()
    return replaced_method(trainer, "_get_learning_rate", lambda: own() * factor())


def skipping_the_scheduler_if(
    trainer: Any, is_to_skip: Callable[[], bool]
) -> AbstractContextManager[None]:
    """Skip the step of a metric-driven scheduler after an evaluation, if `is_to_skip()`."""
    if (own := getattr(trainer, "_evaluate", None)) is None:
        return nullcontext()

    def evaluate(trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        return own(trial, ignore_keys_for_eval, skip_scheduler=is_to_skip() or skip_scheduler)

    return replaced_method(trainer, "_evaluate", evaluate)


def without_unused_columns(
    trainer: Any, dataset: Any, collator: Callable[..., Any]
) -> tuple[Any, Callable[..., Any]]:
    """Drop columns as the Trainer's loaders do. Building one would register it permanently."""
    has_columns = is_a(dataset, "Dataset") and hasattr(dataset, "column_names")
    if has_columns and hasattr(trainer, "_remove_unused_columns"):
        return trainer._remove_unused_columns(dataset), collator
    return dataset, removing_unused_columns(trainer, collator)


def removing_unused_columns(trainer: Any, collator: Callable[..., Any]) -> Callable[..., Any]:
    if not hasattr(trainer, "_get_collator_with_removed_columns"):
        return collator
    removing: Callable[..., Any] = trainer._get_collator_with_removed_columns(collator)
    return removing


def to_device(trainer: Any, batch: Any) -> Any:
    if not hasattr(trainer, "_prepare_input"):
        return containers.to_device(batch, trainer.args.device)
    return trainer._prepare_input(batch)


def save_weights(trainer: Any, folder: str) -> None:
    """Save the model without the push to the Hub that the user's arguments may ask for."""
    trainer.save_model(folder, _internal_call=True)


def save_progress(trainer: Any, folder: str) -> None:
    """Save the optimiser, scheduler, scaler and RNG state that a resumed run needs."""
    trainer._save_optimizer_and_scheduler(folder)
    if hasattr(trainer, "_save_scaler"):
        trainer._save_scaler(folder)
    trainer._save_rng_state(folder)


def sentence_model_like(model: Any, folder: str) -> Any:
    """Load a saved sentence model on the CPU, with any custom module classes of `model`."""
    options = {"device": "cpu", "trust_remote_code": False}
    if not hasattr(model, "_load_with_module_classes"):
        return type(model)(folder, **options)
    classes = {
        f"{type(part).__module__}.{type(part).__name__}": type(part) for part in model.modules()
    }
    return type(model)._load_with_module_classes(folder, classes, **options)


def output_folder(trainer: Any) -> str:
    """Return the Trainer's output folder, or the trial's in a hyperparameter search."""
    if not hasattr(trainer, "_get_output_dir"):
        return str(trainer.args.output_dir)
    return str(trainer._get_output_dir(getattr(trainer, "_trial", None)))
