"""Tags, stepped images and artifacts in an MLflow run."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._sinks._compat import log_stepped_image
from uniformity_monitor._sinks.base import Rewind, Update, scalars_of
from uniformity_monitor._sinks.jsonl import update_lines
from uniformity_monitor._sinks.names import safe_key, safe_name, survives_mlflow_logger
from uniformity_monitor._sinks.tags import (
    alert_log,
    description_with_verdict,
    holds_a_fit,
    own_tags,
    tag_changes,
)
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._verdict import RunVerdict

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

REPORTS_FOLDER = "uniformity_monitor/reports"
"""The files in this folder, joined in the order of their names, are the run's JSONL log."""

_NOTE = "mlflow.note.content"
_TAG_ATTEMPTS = 3


@dataclass(frozen=True)
class _Attempt:
    """A resumed run whose steps an earlier attempt has logged too."""

    number: int
    earlier_last_step: int


class MLflowSink:
    """Writes to one run, with `prefix` before every key. Several monitors may share the run."""

    opens_at_step_zero = True

    def __init__(self, client: MlflowClient, run_id: str, prefix: str = "") -> None:
        self._client = client
        self._run_id = run_id
        self._prefix = prefix
        # These track what MLflow has received, so that the next write makes up for a failed one.
        self._sent_tags: tuple[dict[str, str], RunVerdict] | None = None
        self._sent_texts: dict[str, str] = {}
        self._settings: Mapping[str, object] | None = None
        self._stop_reason: str | None = None
        self._last_stamp: int | None = None
        self._unsent_lines = ""
        self._rewind: Rewind | None = None
        self._attempt: _Attempt | None = None
        self._latest: dict[str, float] = {}
        self._latest_pictures: dict[str, Any] = {}
        self._after_a_fit = False
        """Whether this is an evaluation in a run whose fit has left its verdict."""

    def write(self, update: Update) -> None:
        self._stop_reason = update.stop_reason or (self._stop_reason if update.stopped else None)
        if update.settings is not None:
            self._settings = update.settings
        monitor = safe_name(self._prefix + update.monitor)
        self._unsent_lines += update_lines(update)
        self._rewind = update.rewind or self._rewind
        # The tags come first, since they matter most and the wait at the end of a run is short.
        self._write_tags(replace(update, rewind=self._rewind))
        if self._rewind:
            self._attempt, self._rewind = self._attempt_after(self._rewind, update), None
        self._write_scalars(update)
        self._write_log(monitor)
        if not self._after_a_fit:
            self._write_texts(update, monitor)
        self._write_pictures(update)

    def run_name(self) -> str:
        return str(self._client.get_run(self._run_id).info.run_name)

    def _write_tags(self, update: Update) -> None:
        tags = own_tags(update, self._prefix, self._stop_reason)
        verdict = update.verdict_inputs.verdict(self._stop_reason)
        if (tags, verdict) == self._sent_tags and not update.rewind:
            return
        # Another monitor may write between this one's read and its write, so read again.
        for _ in range(_TAG_ATTEMPTS):
            stored = self._client.get_run(self._run_id).data.tags
            changes = tag_changes(stored, tags, update)
            self._after_a_fit = update.evaluation and holds_a_fit(stored)
            note = stored.get(_NOTE, "")
            if not self._after_a_fit and (
                changes or not self._sent_tags or verdict != self._sent_tags[1]
            ):
                text = description_with_verdict(note, stored | changes, verdict)
                changes |= {} if text == note else {_NOTE: text}
            if not changes:
                break
            for key, value in changes.items():
                if value is None:
                    self._client.delete_tag(self._run_id, key)
                else:
                    self._client.set_tag(self._run_id, key, value, synchronous=True)
        self._sent_tags = tags, verdict

    def _write_scalars(self, update: Update) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 1_000_000
        points = [(key, value, update.step) for key, value in update.scalars.items()]
        if attempt := self._attempt:
            own = {} if update.evaluation else _scalars(update)
            self._latest = own or self._latest
            points += [(f"attempt_{attempt.number}/{k}", v, update.step) for k, v in own.items()]
            # MLflow shows the value of the highest step as the run's.
            if update.is_last and update.step < attempt.earlier_last_step:
                points += [(k, v, attempt.earlier_last_step) for k, v in self._latest.items()]
        metrics = [Metric(self._key(key), v, now, step) for key, v, step in points]
        if metrics:
            self._client.log_batch(self._run_id, metrics, synchronous=True)

    def _key(self, key: str) -> str:
        """Return a safe key. The prefix is added after renaming, as Lightning's logger adds it."""
        renamed = self._prefix + safe_key(key)
        return renamed if survives_mlflow_logger(renamed, "") else safe_key(renamed)

    def _attempt_after(self, rewind: Rewind, update: Update) -> _Attempt | None:
        """Start a numbered copy of the curves if old ones overlap. MLflow cannot delete points."""
        key = f"{update.layers[0]}/collapsed"
        # A framework's logger may already have written this check.
        points = self._client.get_metric_history(self._run_id, self._key(key))
        later = [point.step for point in points if point.step > rewind.step]
        if later in ([], [update.step]):
            return None
        names = self._client.get_run(self._run_id).data.metrics
        number = next(n for n in count(2) if self._key(f"attempt_{n}/{key}") not in names)
        return _Attempt(number, max(later))

    def _write_log(self, monitor: str) -> None:
        """Write the new lines as a file named by the time, since MLflow cannot append to one."""
        if not self._unsent_lines:
            return
        if self._last_stamp is None:
            self._last_stamp = self._latest_stored_stamp()
        self._last_stamp = max(self._last_stamp + 1, time.time_ns() // 1000)
        path = f"{REPORTS_FOLDER}/{self._last_stamp:017d}-{monitor}.jsonl"
        self._client.log_text(self._run_id, self._unsent_lines, path)
        self._unsent_lines = ""

    def _latest_stored_stamp(self) -> int:
        """Return the newest log file's timestamp, since this machine's clock may be behind it."""
        files = self._client.list_artifacts(self._run_id, REPORTS_FOLDER)
        stamps = [file.path.rpartition("/")[2].partition("-")[0] for file in files]
        return max((int(stamp) for stamp in stamps if stamp.isdigit()), default=0)

    def _write_texts(self, update: Update, monitor: str) -> None:
        texts = {
            f"alerts/{monitor}.txt": alert_log(
                update.verdict_inputs.alerts, self._stop_reason, update.story
            )
        }
        if self._settings is not None:
            texts[f"settings/{monitor}.json"] = json.dumps(dict(self._settings), indent=2)
        for path, text in texts.items():
            if text != self._sent_texts.get(path):
                self._client.log_text(self._run_id, text + "\n", f"uniformity_monitor/{path}")
                self._sent_texts[path] = text

    def _write_pictures(self, update: Update) -> None:
        client, run_id = self._client, self._run_id
        for key, picture in update.pictures.items():
            layer, _, kind = key.rpartition("/")
            log_stepped_image(client, run_id, picture, self._key(f"{layer}/{kind}"), update.step)
            if kind != "evaluation":
                self._latest_pictures[key] = picture
            if kind == "summary" or (kind == "evaluation" and not self._after_a_fit):
                # The image grid opens on step 0, so the latest verdict gets a place of its own.
                name = safe_name(self._prefix + layer)
                client.log_image(run_id, picture, f"uniformity_monitor/verdict/{name}.png")
        if update.is_last and self._attempt and update.step < self._attempt.earlier_last_step:
            for key, card in self._latest_pictures.items():
                log_stepped_image(
                    client, run_id, card, self._key(key), self._attempt.earlier_last_step
                )


def _scalars(update: Update) -> dict[str, float]:
    """Compute the scalars from the reports, since an update has none if a framework logs them."""
    collapsed = {
        a.layer for a in open_alerts(update.verdict_inputs.alerts) if a.severity == "critical"
    }
    return scalars_of(update.reports, collapsed)


def last_step_in(client: MlflowClient, run_id: str) -> int:
    """Return the last step of any monitor's curves in the run, or -1."""
    keys = [key for key in client.get_run(run_id).data.metrics if key.endswith("/collapsed")]
    points = (point for key in keys[:1] for point in client.get_metric_history(run_id, key))
    return max((int(point.step) for point in points), default=-1)


def from_argument(run: Run | str, _: ExitStack) -> MLflowSink:
    """Return a sink for a run, or a run's id, on the current tracking server."""
    require_extra("mlflow", "mlflow", "mlflow=")
    from mlflow import MlflowClient

    client = MlflowClient()
    # Reading the run makes a wrong id fail now, and not at the first check.
    run_id = client.get_run(run if isinstance(run, str) else run.info.run_id).info.run_id
    return MLflowSink(client, run_id)


def from_logger(logger: Any, prefix: str) -> MLflowSink:
    return MLflowSink(logger.experiment, logger.run_id, prefix)


def from_trainer_callback(_: Any, resources: ExitStack) -> MLflowSink | None:
    """Return a sink for the active run, if the Hugging Face Trainer's callback has started one."""
    import mlflow

    run = mlflow.active_run()
    return None if run is None else from_argument(run, resources)
