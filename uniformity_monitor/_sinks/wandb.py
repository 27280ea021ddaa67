"""Rows, images, alerts and a summary in a Weights & Biases run."""

import json
from collections import deque
from contextlib import ExitStack
from typing import Any

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.names import safe_key, safe_name
from uniformity_monitor._sinks.tags import alert_log, headline, own_tags, tag_changes
from uniformity_monitor.rules._status import status_of

OWN_AXIS = "uniformity_monitor/step"

_LEVELS = {"collapsed": "ERROR", "warning": "WARN", "cannot_judge": "WARN", "healthy": "INFO"}
_LONGEST_TITLE, _LONGEST_TEXT = 63, 4096
_WAITING_WITH_PICTURES = 16
# W&B drops an alert whose title it has seen within this time, and takes 0 to mean a minute.
_SECONDS_BETWEEN_ALERTS = 0.001

Row = dict[str, Any]


class WandbSink:
    """Writes to one run, with `prefix` before every key.

    A framework plots against a key of its own, `axis`, and each update is a row under it. A plain
    loop may use the run's own step, which only goes forward and drops whatever is logged behind it.
    So there an update joins the user's next row, and waits if that already has one.
    """

    def __init__(self, run: Any, prefix: str = "", axis: str = OWN_AXIS) -> None:
        self._run, self._prefix, self._axis = run, prefix, axis
        self._stop_reason: str | None = None
        self._sent_tags: dict[str, str] = {}
        self._defined: set[str] = set()
        self._waiting: deque[Row] = deque()
        self._joined: tuple[int, int] | None = None
        """The run's step and the monitor's step when an update was last added to a user's row."""

    def write(self, update: Update) -> None:
        self._stop_reason = update.stop_reason or (self._stop_reason if update.stopped else None)
        # The alerts come first, since a later update would not make up for them.
        for alert in update.new_alerts:
            title, level = headline(alert)[:_LONGEST_TITLE], _LEVELS[status_of(alert)]
            self._run.alert(title, str(alert)[:_LONGEST_TEXT], level, _SECONDS_BETWEEN_ALERTS)
        self._write_summary(update)
        news = {**update.scalars, **update.pictures}
        row: Row = {safe_key(self._prefix + key): value for key, value in news.items()}
        if row:
            self._write_row(row | {self._axis: update.step})

    def run_name(self) -> str:
        return str(self._run.name or self._run.id)

    def flush(self) -> None:
        """Give each waiting update a row. The last stays open, for the user to add to."""
        while self._waiting:
            if not self._send_next():
                self._run.log({}, commit=True)
                # The step of a disabled run never moves, so it cannot show that the row has ended.
                self._joined = None

    def _write_summary(self, update: Update) -> None:
        summary, tags = self._run.summary, own_tags(update, self._prefix, self._stop_reason)
        monitor = safe_name(self._prefix + update.monitor)
        tags[f"uniformity_monitor.alerts.{monitor}"] = alert_log(
            update.verdict_inputs.alerts, self._stop_reason, update.story
        )
        if update.settings is not None:
            summary[f"uniformity_monitor.settings.{monitor}"] = json.dumps(dict(update.settings))
        if tags == self._sent_tags and not update.rewind:
            return
        names = [key for key in summary.keys() if key.startswith("uniformity_monitor.")]  # noqa: SIM118
        for key, value in tag_changes(
            {name: summary[name] for name in names}, tags, update
        ).items():
            if value is None:
                del summary[key]
            else:
                summary[key] = value
        self._sent_tags = tags

    def _write_row(self, row: Row) -> None:
        if self._axis != OWN_AXIS:
            self._run.log(_with_images(row))
            return
        for key in row.keys() - self._defined - {OWN_AXIS}:
            self._run.define_metric(key, step_metric=OWN_AXIS)
            self._defined.add(key)
        if self._run.settings.mode == "shared":
            # Such a run has no step for the user to choose, and `run.step` raises.
            self._run.log(_with_images(row))
            return
        if self._waiting and self._waiting[-1][OWN_AXIS] == row[OWN_AXIS]:
            row = self._waiting.pop() | row
        self._waiting.append(row)
        if len(self._waiting) > _WAITING_WITH_PICTURES:
            old = self._waiting[-_WAITING_WITH_PICTURES - 1]
            self._waiting[-_WAITING_WITH_PICTURES - 1] = _numbers(old)
        while self._waiting and self._send_next():
            pass
        if self._waiting:
            self._run.summary.update(_numbers(row))

    def _send_next(self) -> bool:
        """Add the oldest waiting update to the run's open row, unless that holds another."""
        place = self._run.step, self._waiting[0][OWN_AXIS]
        if self._joined and self._joined[0] == place[0] and self._joined != place:
            return False
        self._run.log(_with_images(self._waiting.popleft()), commit=False)
        # The user may have moved on meanwhile.
        self._joined = self._run.step, place[1]
        return True


def _numbers(row: Row) -> Row:
    return {key: value for key, value in row.items() if isinstance(value, int | float)}


def _with_images(row: Row) -> Row:
    import wandb
    from PIL import Image

    pictures = row.keys() - _numbers(row).keys()
    return row | {key: wandb.Image(Image.fromarray(row[key])) for key in pictures}


def from_argument(run: Any, resources: ExitStack) -> WandbSink:
    require_extra("wandb", "wandb", "wandb=")
    if not all(hasattr(type(run), name) for name in ("log", "define_metric", "step")):
        raise SetupError(f"wandb= must be the run that wandb.init() returns, got {run!r:.100}.")
    sink = WandbSink(run)
    resources.callback(_flush, sink)
    return sink


def _flush(sink: WandbSink) -> None:
    with Console(strict=False).contained("Writing the last rows to Weights & Biases"):
        sink.flush()


def from_logger(logger: Any, prefix: str) -> WandbSink:
    return WandbSink(logger.experiment, prefix, "trainer/global_step")


def from_trainer_callback(_: Any, resources: ExitStack) -> WandbSink | None:
    import wandb

    return wandb.run and WandbSink(wandb.run, axis="train/global_step")
