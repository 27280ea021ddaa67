"""Keep the log off the Hub. A Trainer pushes all of its folder but names that begin with `_`."""

import os
from pathlib import Path

from uniformity_monitor._record.log import append

_NAME = "uniformity_monitor.jsonl"
_HIDDEN_NAME = f"_{_NAME}"


def default_log(folder: str, *, is_pushed: bool) -> str:
    """A folder that has been pushed once keeps its log under the hidden name."""
    hidden = os.path.join(folder, _HIDDEN_NAME)
    return hidden if is_pushed or os.path.exists(hidden) else os.path.join(folder, _NAME)


def hide_logs(output_dir: str) -> None:
    """Move the log to its hidden name."""
    hidden = Path(output_dir, _HIDDEN_NAME)
    if (log := Path(output_dir, _NAME)).exists():
        append(hidden, log.read_text(encoding="utf-8"))
        log.unlink()
