"""Keep the log off the Hub. A Trainer pushes every file whose name does not begin with `_`."""

import os
from pathlib import Path

from uniformity_monitor._record.log import append

_NAME = "uniformity_monitor.jsonl"
_HIDDEN_NAME = f"_{_NAME}"


def default_log(folder: str, *, is_pushed: bool) -> str:
    """Return the log's path. Once a folder has been pushed, its log keeps the hidden name."""
    hidden = os.path.join(folder, _HIDDEN_NAME)
    return hidden if is_pushed or os.path.exists(hidden) else os.path.join(folder, _NAME)


def hide_logs(output_dir: str) -> None:
    """Move the log to its hidden name."""
    hidden = Path(output_dir, _HIDDEN_NAME)
    if (log := Path(output_dir, _NAME)).exists():
        append(hidden, log.read_text(encoding="utf-8"))
        log.unlink()
