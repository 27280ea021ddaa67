"""The checkpoint of the last check that left no alert open."""

import os
import shutil
from typing import Any

from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._engine.engine import Engine
from uniformity_monitor._frameworks.transformers import _compat


def save_healthy(trainer: Any, engine: Engine, folder: str) -> None:
    """A folder like the Trainer's own checkpoints, which `save_total_limit` does not count.

    It replaces the one before only once it is whole. All ranks call this together.
    """
    peers, draft = engine.runtime.peers, f"{folder}.partial"

    def begin() -> None:
        if trainer.args.should_save:
            shutil.rmtree(draft, ignore_errors=True)
            os.makedirs(draft)

    def weights() -> None:
        # sentence-transformers runs the model, and draws examples, for its model card.
        with engine.watch.embedder.isolated():
            _compat.save_weights(trainer, draft)

    def progress() -> None:
        if not trainer.args.save_only_model:
            with preserved_rng(engine.runtime.device):
                _compat.save_progress(trainer, draft)

    def finish() -> None:
        if trainer.args.should_save:
            trainer.state.save_to_json(os.path.join(draft, "trainer_state.json"))
            shutil.rmtree(folder, ignore_errors=True)
            os.replace(draft, folder)

    for step in (begin, weights, progress, finish):
        peers.everyone(step)
