"""What a Trainer stores for the monitor: its record, and the healthy checkpoint."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._adapters.transformers.checked_weights import save_checked_weights
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._session.checkpoint_files import move_behind_new_link
from uniformity_monitor._session.record import Record

KEY_PREFIX = "uniformity_monitor: "
"""How the key of a monitor's record in the Trainer's state begins."""

_TRAINER_STATE = "trainer_state.json"


def epoch_of(state: Any) -> int:
    """The Trainer counts the share of epochs done, so 1.0 is the end of epoch 0."""
    return max(math.ceil((state.epoch or 0) - 1e-9) - 1, 0)


def store_record(trainer: Any, key: str, record: Record) -> None:
    """As one string, which the Trainer does not spread over a line for each number."""
    trainer.state.stateful_callbacks[key] = json.dumps(record.state())


@dataclass(frozen=True)
class HealthyFolder:
    """A link to a folder like the Trainer's checkpoints. `save_total_limit` does not count it."""

    trainer: Any
    embedder: Embedder
    record: Record
    key: str
    default_path: str

    move_to_new_name = staticmethod(move_behind_new_link)

    @property
    def optimisers(self) -> list[Any]:
        return [self.trainer.optimizer]

    def write(self, draft: str) -> None:
        for step in (self._begin, self._save_weights, self._save_progress, self._finish):
            self.embedder.runtime.peers.everyone(partial(step, draft))

    @staticmethod
    def read_states(path: str) -> list[Mapping[str, Any]]:
        stored = json.loads(Path(path, _TRAINER_STATE).read_bytes())["stateful_callbacks"]
        return [json.loads(text) for key, text in stored.items() if key.startswith(KEY_PREFIX)]

    def _begin(self, draft: str) -> None:
        store_record(self.trainer, self.key, self.record)
        if self.trainer.args.should_save:
            os.makedirs(draft, exist_ok=True)

    def _save_weights(self, draft: str) -> None:
        # sentence-transformers runs the model, and draws examples, for its model card.
        with self.embedder.isolated():
            _compat.save_weights(self.trainer, draft)

    def _save_progress(self, draft: str) -> None:
        if not self.trainer.args.save_only_model:
            with preserved_rng(self.embedder.runtime.device):
                _compat.save_progress(self.trainer, draft)

    def _finish(self, draft: str) -> None:
        if self.trainer.args.should_save:
            # It may hold a Hub token, and a resume does not read it.
            Path(draft, "training_args.bin").unlink(missing_ok=True)
            if self.embedder.runtime.sharded_root is None:
                save_checked_weights(self.embedder.model, draft)
            self.trainer.state.save_to_json(os.path.join(draft, _TRAINER_STATE))


def line_to_go_on(path: str | None, rate: float | None) -> str:
    if path is None:
        return "TransformersMonitor(..., keep_healthy_checkpoint=True)"
    monitor = f", callbacks=[TransformersMonitor(..., resume_lr={rate:g})]" if rate else ""
    return f"Trainer(...{monitor}).train(resume_from_checkpoint={path!r})"
