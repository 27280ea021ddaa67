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
from uniformity_monitor._adapters.transformers.checked_weights import (
    load_checked_weights,
    save_checked_weights,
)
from uniformity_monitor._checkpoints.files import move_behind_new_link
from uniformity_monitor._isolation.isolated import isolated
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import to_state
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._wiring.fingerprints import for_a_checkpoint

KEY_PREFIX = "uniformity_monitor: "
"""The prefix of the key of a monitor's record in the Trainer's state."""

_TRAINER_STATE = "trainer_state.json"


def epoch_of(state: Any) -> int:
    """Return the epoch's index. The Trainer counts epochs done, so 1.0 is the end of epoch 0."""
    return max(math.ceil((state.epoch or 0) - 1e-9) - 1, 0)


def with_fingerprints(trainer: Any, record: Record) -> Record:
    return for_a_checkpoint(record, unwrapped(trainer.model), trainer.state.global_step)


def store_record(trainer: Any, key: str, record: Record) -> None:
    """Store the record as one string, so that the Trainer does not write a line per number."""
    trainer.state.stateful_callbacks[key] = json.dumps(to_state(record))


@dataclass(frozen=True)
class TrainerStore:
    """Saves a folder like the Trainer's checkpoints, behind a link. `save_total_limit` skips it."""

    trainer: Any
    runtime: Runtime
    key: str
    default_path: str

    move_to_new_name = staticmethod(move_behind_new_link)
    load_weights = staticmethod(load_checked_weights)

    @property
    def optimisers(self) -> list[Any]:
        return [self.trainer.optimizer]

    def write(self, draft: str, record: Record) -> None:
        begin = partial(self._begin, record)
        for step in (begin, self._save_weights, self._save_progress, self._finish):
            self.runtime.peers.all_gather(partial(step, draft))

    @staticmethod
    def read_states(path: str) -> list[Mapping[str, Any]]:
        stored = json.loads(Path(path, _TRAINER_STATE).read_bytes())["stateful_callbacks"]
        return [json.loads(text) for key, text in stored.items() if key.startswith(KEY_PREFIX)]

    @staticmethod
    def resume_command(path: str | None, learning_rate: float | None) -> str:
        if path is None:
            return "TransformersMonitor(..., keep_healthy_checkpoint=True)"
        monitor = (
            f", callbacks=[TransformersMonitor(..., resume_lr={learning_rate:g})]"
            if learning_rate
            else ""
        )
        return f"Trainer(...{monitor}).train(resume_from_checkpoint={path!r})"

    def _begin(self, record: Record, draft: str) -> None:
        store_record(self.trainer, self.key, with_fingerprints(self.trainer, record))
        if self.trainer.args.should_save:
            os.makedirs(draft, exist_ok=True)

    def _save_weights(self, draft: str) -> None:
        # sentence-transformers runs the model, and draws examples, for its model card.
        with isolated(
            unwrapped(self.trainer.model), self.runtime.device, self.runtime.sharded_root
        ):
            _compat.save_weights(self.trainer, draft)

    def _save_progress(self, draft: str) -> None:
        if not self.trainer.args.save_only_model:
            with preserved_rng(self.runtime.device):
                _compat.save_progress(self.trainer, draft)

    def _finish(self, draft: str) -> None:
        if self.trainer.args.should_save:
            # This file may hold a Hub token, and a resume does not read it.
            Path(draft, "training_args.bin").unlink(missing_ok=True)
            if not self.runtime.is_sharded:
                save_checked_weights(unwrapped(self.trainer.model), draft)
            self.trainer.state.save_to_json(os.path.join(draft, _TRAINER_STATE))
