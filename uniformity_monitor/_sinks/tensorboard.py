"""Pictures, histograms, alert text and embeddings in TensorBoard's event files."""

import json
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._base.metric_table import CHARTED
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.names import safe_name

_LOG_EIGENVALUE_BINS = np.linspace(-8.125, 0.125, 34)

# The patterns name no layer, so one layout serves every monitor that shares the writer.
_CHARTS = {"Collapsed (0 or 1)": "collapsed"} | {m.chart_title: key for key, m in CHARTED.items()}
_LAYOUT = {"Embeddings": {title: ["Multiline", [f".+/{key}$"]] for title, key in _CHARTS.items()}}
_LAYOUT_TAG = b"custom_scalars__config__"
_BYTES_SEARCHED_FOR_LAYOUT = 1 << 24


class TensorBoardSink:
    """Writes to a SummaryWriter of torch or tensorboardX, with `prefix` before every tag."""

    def __init__(self, writer: Any, prefix: str = "") -> None:
        self._writer = writer
        self._prefix = prefix

    def write(self, update: Update) -> None:
        writer, prefix, step = self._writer, self._prefix, update.step
        if update.settings is not None:
            self._group_scalars()
        for tag, text in _texts(update).items():
            writer.add_text(prefix + tag, text, step)
        for key, value in update.scalars.items():
            writer.add_scalar(prefix + key, value, step)
        for key, picture in update.pictures.items():
            writer.add_image(prefix + key, picture, step, dataformats="HWC")
        for layer, report in update.reports.items():
            if report.spectrum:
                logs = np.log10(np.clip(np.nan_to_num(report.spectrum), 1e-8, 1))
                tag = f"{prefix}{layer}/log10_eigenvalues"
                writer.add_histogram(tag, logs, step, bins=_LOG_EIGENVALUE_BINS.tolist())
        for layer, rows in update.embeddings.items():
            finite = rows[np.isfinite(rows).all(axis=1)]
            if len(finite):
                # The tag becomes a folder's name.
                writer.add_embedding(finite, global_step=step, tag=safe_name(prefix + layer))
        writer.flush()

    def _group_scalars(self) -> None:
        """A run has one custom layout and the last one wins, so leave the user's own in place."""
        self._writer.flush()
        folder = getattr(self._writer, "log_dir", None) or self._writer.logdir
        for path in Path(folder).glob("events.out.tfevents.*"):
            with path.open("rb") as events:
                if _LAYOUT_TAG in events.read(_BYTES_SEARCHED_FOR_LAYOUT):
                    return
        self._writer.add_custom_scalars(_LAYOUT)


def from_argument(target: Any, resources: ExitStack) -> TensorBoardSink:
    if isinstance(target, str | os.PathLike):
        from torch.utils.tensorboard import SummaryWriter

        target = resources.enter_context(SummaryWriter(os.fspath(target)))
    if not hasattr(target, "add_scalar"):
        raise SetupError(f"tensorboard= must be a folder or a SummaryWriter, got {target!r}.")
    return TensorBoardSink(target)


def from_logger(logger: Any, prefix: str) -> TensorBoardSink:
    return TensorBoardSink(logger.experiment, prefix)


def from_trainer_callback(callback: Any, _: ExitStack) -> TensorBoardSink | None:
    return callback.tb_writer and TensorBoardSink(callback.tb_writer)


def _texts(update: Update) -> dict[str, str]:
    """Markdown by tag. TensorBoard keeps one text for a tag and step, so alerts are joined."""
    paragraphs: dict[str, list[str]] = {}
    for alert in update.new_alerts:
        paragraphs.setdefault(f"{alert.layer}/alerts", []).append(
            f"**{alert.severity.capitalize()}** {_literal(f'{alert.layer}: {alert.rule}')}"
            f"\n\n{_literal(alert.message)}"
        )
    if update.stop_reason:
        paragraphs["uniformity_monitor/stop_reason"] = [_literal(update.stop_reason)]
    if update.settings is not None and update.layers:
        settings = json.dumps(dict(update.settings), ensure_ascii=False)
        paragraphs[f"{update.layers[0]}/settings"] = [_literal(settings)]
    return {tag: "\n\n".join(texts) for tag, texts in paragraphs.items()}


def _literal(text: str) -> str:
    """`text` as a code span, in which nothing is markup and, unlike in a block, lines wrap."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"
