"""Base classes that work in both of Lightning's packages. Each Trainer accepts only its own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero

_users_log = rank_zero.log if {"lightning", "pytorch_lightning"} & sys.modules.keys() else None

import pytorch_lightning.callbacks as standalone  # noqa: E402, I001
import lightning.pytorch.callbacks as unified  # noqa: E402

# Importing either package points this shared logger at itself, past the user's log settings.
rank_zero.log = _users_log or rank_zero.log

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback as Callback
    from lightning.pytorch.callbacks import Checkpoint
else:

    class Callback(unified.Callback, standalone.Callback):
        pass

    class Checkpoint(unified.Checkpoint, standalone.Checkpoint):
        pass


class AfterAllOthers(Checkpoint):
    """Calls `action` where ModelCheckpoint saves: after the model's hooks and other callbacks."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._action()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_last_batch:
            self._action()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._action()
