"""What a Trainer stores for the monitor: its record, and the healthy checkpoint."""

import json
import math
import os
import shutil
from dataclasses import dataclass
from typing import Any

from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._capture.run.embedder import Embedder
from uniformity_monitor._engine.record import Record
from uniformity_monitor._frameworks.transformers import _compat


def epoch_of(state: Any) -> int:
    """The Trainer counts the share of epochs done, so 1.0 is the end of epoch 0."""
    return max(math.ceil((state.epoch or 0) - 1e-9) - 1, 0)


def store_record(trainer: Any, key: str, record: Record) -> None:
    """As one string, which the Trainer does not spread over a line for each number."""
    trainer.state.stateful_callbacks[key] = json.dumps(record.state())


@dataclass(frozen=True)
class HealthyFolder:
    """A folder like the Trainer's own checkpoints, which `save_total_limit` does not count."""

    trainer: Any
    embedder: Embedder
    record: Record
    key: str
    path: str

    @property
    def optimisers(self) -> list[Any]:
        return [self.trainer.optimizer]

    def save(self) -> None:
        """It replaces the one before only once it is whole."""
        for step in (self._begin, self._save_weights, self._save_progress, self._finish):
            self.embedder.runtime.peers.everyone(step)

    def remove(self) -> None:
        if self.trainer.args.should_save:
            shutil.rmtree(self.path, ignore_errors=True)

    @property
    def _draft(self) -> str:
        return f"{self.path}.partial"

    def _begin(self) -> None:
        store_record(self.trainer, self.key, self.record)
        if self.trainer.args.should_save:
            shutil.rmtree(self._draft, ignore_errors=True)
            os.makedirs(self._draft)

    def _save_weights(self) -> None:
        # sentence-transformers runs the model, and draws examples, for its model card.
        with self.embedder.isolated():
            _compat.save_weights(self.trainer, self._draft)

    def _save_progress(self) -> None:
        if not self.trainer.args.save_only_model:
            with preserved_rng(self.embedder.runtime.device):
                _compat.save_progress(self.trainer, self._draft)

    def _finish(self) -> None:
        if self.trainer.args.should_save:
            self.trainer.state.save_to_json(os.path.join(self._draft, "trainer_state.json"))
            self.remove()
            os.replace(self._draft, self.path)
