"""Send a check's scalars to a Trainer's integrations."""

import copy
from collections.abc import Mapping
from typing import Any

from uniformity_monitor._core.console import Console
from uniformity_monitor._sinks.registry import DASHBOARDS
from uniformity_monitor._torch.sharding import is_a

_SKIPPED_CALLBACKS = (
    *("TransformersMonitor", "PrinterCallback", "ProgressCallback", "NotebookProgressCallback"),
    *(dashboard.callback_class for dashboard in DASHBOARDS.values()),
)


def log_to_integrations(trainer: Any, scalars: Mapping[str, float], console: Console) -> None:
    """Call each `on_log`. `Trainer.log` would also print, store, and skip its own next log."""
    for callback in trainer.callback_handler.callbacks:
        if scalars and not is_a(callback, *_SKIPPED_CALLBACKS):
            handler, logs = copy.copy(trainer.callback_handler), {**scalars}
            handler.callbacks, logs["epoch"] = [callback], trainer.state.epoch or 0.0
            with console.contained(f"Logging to {type(callback).__name__}"):
                given = trainer.args, trainer.state, copy.copy(trainer.control)
                handler.call_event("on_log", *given, logs=logs)
