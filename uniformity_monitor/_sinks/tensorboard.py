"""Pictures, histograms, alert text and embeddings in TensorBoard's event files."""

import json
import os
import re
import struct
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.metric_table import CHARTED, TRAINING_LOSS
from uniformity_monitor._sinks.base import Projected, Rewind, Update
from uniformity_monitor._sinks.names import safe_name
from uniformity_monitor.rules._outcome import SHOWN_QUALITIES
from uniformity_monitor.rules._words import subject_of

_LOG_EIGENVALUE_BINS = np.linspace(-8.125, 0.125, 34)

# The patterns name no layer, so one layout serves every monitor that shares the writer.
_LEADING = {
    "Rank: directions that vary (higher is better)": "centred_effective_rank",
    "Quality: kNN or retrieval (higher is better)": f"({'|'.join(SHOWN_QUALITIES)})",
    "Training loss (can fall in a collapse)": TRAINING_LOSS,
}
_FURTHER = {"Collapsed (0 or 1)": "collapsed"} | {m.chart_title: key for key, m in CHARTED.items()}
_LAYOUT = {
    section: {title: ["Multiline", [f".+/{key}$"]] for title, key in charts.items()}
    for section, charts in {"Embeddings": _LEADING, "More on the embeddings": _FURTHER}.items()
}
_STOP_REASON = "uniformity_monitor/stop_reason"
_SUMMARY, _EVALUATION = "uniformity_monitor/summary", "uniformity_monitor/evaluation"
_LAYOUT_TAG = b"custom_scalars__config__"
_LONGEST_SCALAR = 512
_CARD_WIDTH = 244
_BYTES_SEARCHED_FOR_LAYOUT = 1 << 24


class TensorBoardSink:
    """Writes to a SummaryWriter of torch or tensorboardX, with `prefix` before every tag."""

    def __init__(self, writer: Any, prefix: str = "") -> None:
        self._writer = writer
        self._prefix = prefix
        self._sent_verdict = ""

    def write(self, update: Update) -> None:
        writer, prefix, step = self._writer, self._prefix, update.step
        if update.settings is not None:
            self._group_scalars()
        if update.rewind:
            self._overwrite_earlier_attempt(update.rewind, update)
        for tag, text in _texts(update).items():
            writer.add_text(prefix + tag, text, step)
        self._write_verdict(update)
        for key, value in update.scalars.items():
            writer.add_scalar(prefix + key, value, step)
        for key, picture in update.pictures.items():
            writer.add_image(prefix + key, _resized_for_card(picture), step, dataformats="HWC")
        for layer, report in update.reports.items():
            if report.spectrum:
                logs = np.log10(np.clip(np.nan_to_num(report.spectrum), 1e-8, 1))
                tag = f"{prefix}{layer}/log10_eigenvalues"
                writer.add_histogram(tag, logs, step, bins=_LOG_EIGENVALUE_BINS.tolist())
        for layer, projected in update.embeddings.items():
            self._project(layer, projected, step)
        writer.flush()

    def run_name(self) -> str:
        return self._folder

    @property
    def _folder(self) -> str:
        return str(getattr(self._writer, "log_dir", None) or self._writer.logdir)

    def _write_verdict(self, update: Update) -> None:
        verdict = str(update.run_verdict or "")
        if verdict and verdict != self._sent_verdict:
            # The folder may hold a fit that this monitor knows nothing of.
            tag = _EVALUATION if update.evaluation else _SUMMARY
            self._writer.add_text(self._prefix + tag, _code_span(verdict), update.step)
            self._sent_verdict = verdict

    def _overwrite_earlier_attempt(self, rewind: Rewind, update: Update) -> None:
        """Write at the resumed step, since TensorBoard then drops a tag's later points."""
        tags = [f"{layer}/alerts" for layer in update.layers]
        if after := rewind.resume.after:
            text = f"{_code_span(str(rewind.resume))}\n\nThat attempt: {_code_span(after)}"
            self._writer.add_text(self._prefix + _STOP_REASON, text, rewind.step)
            for key, value in rewind.scalars.items():
                self._writer.add_scalar(self._prefix + key, value, rewind.step)
        for tag in tags if update.story else ():
            self._writer.add_text(
                self._prefix + tag, _code_span(str(rewind.resume)), rewind.step + 1
            )

    def _project(self, layer: str, projected: Projected, step: int) -> None:
        finite, columns = np.isfinite(projected.rows).all(axis=1), projected.columns
        cells = [
            [" ".join(cell.split()) or "-" for cell in own]
            for own in zip(*columns.values(), strict=True)
        ]
        kept = list(compress(cells, np.asarray(finite).tolist()))
        if finite.any():
            self._writer.add_embedding(
                projected.rows[finite],
                # A single column has no header.
                metadata=(kept if len(columns) > 1 else [own[0] for own in kept]) or None,
                metadata_header=list(columns) if len(columns) > 1 else None,
                global_step=step,
                # The tag becomes a folder's name.
                tag=safe_name(self._prefix + layer),
            )

    def _group_scalars(self) -> None:
        """Add the custom layout unless the run has one, since the last layout replaces others."""
        self._writer.flush()
        for path in Path(self._folder).glob("events.out.tfevents.*"):
            with path.open("rb") as events:
                if _LAYOUT_TAG in events.read(_BYTES_SEARCHED_FOR_LAYOUT):
                    return
        self._writer.add_custom_scalars(_LAYOUT)


def last_step_in(folder: str) -> int:
    """Return the last step of any monitor's curves in the folder's event files, or -1."""
    from tensorboard.compat.proto.event_pb2 import Event

    last = -1
    for path in Path(folder).glob("events.out.tfevents.*"):
        # TensorBoard's own reader checks each picture's bytes in Python, at about 1 MB a second.
        with path.open("rb") as file:
            while len(header := file.read(12)) == 12:
                (length,) = struct.unpack("<Q4x", header)
                data = file.read(length + 4)[:-4]
                if len(data) == length and b"/collapsed" in data[:_LONGEST_SCALAR]:
                    last = max(last, Event.FromString(data).step)
    return last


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


def _resized_for_card(picture: Any) -> Any:
    """Resize a picture so that no stroke is lost when TensorBoard drops pixels to shrink it."""
    height, width, _ = picture.shape
    if width <= 2 * _CARD_WIDTH:
        return picture
    size = 2 * _CARD_WIDTH, round(2 * _CARD_WIDTH * height / width)
    return np.array(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR))


def _texts(update: Update) -> dict[str, str]:
    """Return Markdown by tag. Alerts are joined, as TensorBoard keeps one text per tag and step."""
    paragraphs: dict[str, list[str]] = {}
    for alert in update.new_alerts:
        paragraphs.setdefault(f"{alert.layer}/alerts", []).append(
            f"**{alert.severity.capitalize()}** {_code_span(subject_of(alert))}"
            f"\n\n{_code_span(alert.message)}"
        )
    if update.stop_reason:
        paragraphs[_STOP_REASON] = list(map(_code_span, update.stop_reason.splitlines()))
    if (
        update.story
        and not update.evaluation
        and (update.rewind or update.recovery or update.is_last)
    ):
        verdict = (
            "Then it was stopped." if update.stopped else f"Now: {update.verdict_inputs.verdict()}"
        )
        paragraphs["uniformity_monitor/story"] = [_code_span(f"{update.story} {verdict}")]
    if update.settings is not None and update.layers:
        settings = json.dumps(dict(update.settings), ensure_ascii=False)
        paragraphs[f"{update.layers[0]}/settings"] = [_code_span(settings)]
    return {tag: "\n\n".join(texts) for tag, texts in paragraphs.items()}


def _code_span(text: str) -> str:
    """Return `text` as a code span, in which nothing is markup and, unlike a block, lines wrap."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"
