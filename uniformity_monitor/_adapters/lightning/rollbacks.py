"""Keep Lightning's own callbacks from acting on weights that a rollback undoes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from uniformity_monitor._adapters.lightning._compat import saves_at_this_step
from uniformity_monitor._torch.hooks import replaced_method
from uniformity_monitor._torch.sharding import is_a


def are_weights_read_next(trainer: Any, batch_index: int) -> bool:
    """Return whether a validation, an epoch's end or a checkpoint follows this batch."""
    validates = (batch_index + 1) % (trainer.val_check_batch or 1) == 0
    savers = trainer.checkpoint_callbacks
    saves = any(saves_at_this_step(each, trainer.global_step) for each in savers)
    return bool(trainer.is_last_batch or validates or saves)


def early_stoppers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "EarlyStopping")]


@contextmanager
def forgiven_by_early_stopping(trainer: Any, *, was_stopping: bool) -> Iterator[None]:
    """Undo what EarlyStopping has counted, and skip it until the block ends.

    `was_stopping` says whether the fit was to end before its latest validation.
    """
    with ExitStack() as stack:
        for each in early_stoppers(trainer):
            if not was_stopping and each.stopped_epoch == trainer.current_epoch:
                trainer.should_stop, each.stopped_epoch = False, 0
            each.wait_count = 0
            for hook in ("on_train_epoch_end", "on_validation_end"):
                stack.enter_context(replaced_method(each, hook, lambda *_: None))
        yield
