"""What a Trainer stores for the monitor: its record, and the healthy checkpoint."""

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_model

from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._capture.run.embedder import Embedder
from uniformity_monitor._capture.sharding import is_a
from uniformity_monitor._engine.healthy import put_in_place, remove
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
    """A link to a folder like the Trainer's checkpoints. `save_total_limit` does not count it."""

    trainer: Any
    embedder: Embedder
    record: Record
    key: str
    path: str

    @property
    def optimisers(self) -> list[Any]:
        return [self.trainer.optimizer]

    def save(self) -> None:
        for step in (self._begin, self._save_weights, self._save_progress, self._finish):
            self.embedder.runtime.peers.everyone(step)

    def remove(self) -> None:
        if self.trainer.args.should_save:
            if os.path.islink(self.path):
                os.unlink(self.path)
            for folder in (self.path, *self._places):
                remove(folder)

    @property
    def _places(self) -> list[str]:
        """The link points to each in turn. The Trainer pushes no `_*` to the Hub."""
        parent, name = os.path.split(self.path)
        return [os.path.join(parent, f"_{name}-{turn}") for turn in "ab"]

    @property
    def _draft(self) -> str:
        return next(p for p in self._places if os.path.realpath(p) != os.path.realpath(self.path))

    def _begin(self) -> None:
        store_record(self.trainer, self.key, self.record)
        if self.trainer.args.should_save:
            remove(self._draft)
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
        if not self.trainer.args.should_save:
            return
        draft, link = self._draft, f"{self._draft}.link"
        self.trainer.state.save_to_json(os.path.join(draft, "trainer_state.json"))
        with suppress(FileNotFoundError):
            os.unlink(link)
        try:
            os.symlink(os.path.basename(draft), link, target_is_directory=True)
        except OSError:
            # A mounted bucket has no links, and Windows may allow none.
            put_in_place(draft, self.path)
            return
        if os.path.islink(self.path):
            os.replace(link, self.path)
        else:
            put_in_place(link, self.path)
        remove(self._draft)


def load_weights(model: Any, folder: str) -> None:
    """As the model's own library reads what its Trainer has saved."""
    if is_a(model, "PeftModel"):
        for adapter in model.active_adapters:
            own = folder if adapter == "default" else os.path.join(folder, adapter)
            model.load_adapter(own, adapter, is_trainable=True)
    elif os.path.exists(os.path.join(folder, "modules.json")):
        model.load_state_dict(_compat.sentence_model_like(model, folder).state_dict())
    elif is_a(model, "PreTrainedModel") and os.path.exists(os.path.join(folder, "config.json")):
        saved = type(model).from_pretrained(folder, config=model.config, dtype=model.dtype)
        model.load_state_dict(saved.state_dict())
    elif os.path.exists(file := os.path.join(folder, "model.safetensors")):
        load_model(model, file)
    elif os.path.exists(file := os.path.join(folder, "pytorch_model.bin")):
        model.load_state_dict(torch.load(file, "cpu", weights_only=True))
    else:
        raise ValueError(
            f"{folder} holds no weights that fit a {type(model).__name__} by themselves. Give it "
            "to your Trainer as resume_from_checkpoint=."
        )


def line_to_go_on(path: str | None, rate: float | None) -> str:
    if path is None:
        return "TransformersMonitor(..., keep_healthy_checkpoint=True)"
    monitor = f", callbacks=[TransformersMonitor(..., resume_lr={rate:g})]" if rate else ""
    return f"Trainer(...{monitor}).train(resume_from_checkpoint={path!r})"
