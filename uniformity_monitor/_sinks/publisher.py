"""Draws the pictures and feeds the dashboards, off the training thread."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from uniformity_monitor._base.console import Faults
from uniformity_monitor._measure.table import is_joint
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.jsonl import JsonlSink, RunLog
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._sinks.worker import Worker
from uniformity_monitor.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

History = Mapping[str, Sequence[Report]]

_WRITING_THE_LOG = "Writing the JSONL log"
_OVERVIEW_EVERY_SECONDS = 120.0
_UNDRAWN_CHECKS = 8
_UNSENT_WITH_PICTURES = 32
_UNSENT = 1024
_SINK_PATIENCE = 10.0
_PAINTER_PATIENCE = 120.0
_CLOSING_SECONDS = 20.0


class Publisher:
    """One thread draws, and each sink has its own, so a dead server holds up nothing else."""

    def __init__(self, sinks: Sinks, faults: Faults) -> None:
        self._faults = faults
        self._log = JsonlSink(sinks.log) if sinks.log else None
        self._take_scalars = sinks.take_scalars
        self._failures: deque[tuple[str, Exception]] = deque(maxlen=16)
        self._painter = Worker("Drawing", self._failures, _PAINTER_PATIENCE)
        self._sinks = [
            (sink, Worker(f"Writing to {name}", self._failures, _SINK_PATIENCE))
            for name, sink in sinks.dashboards.items()
        ]
        self._overview_time: float | None = None
        self._overview_step: int | None = None
        self._stop_reason: str | None = None

    def begin_with(self, earlier: RunLog) -> None:
        """Take what was recorded before this run's first check."""
        if self._log:
            with self._faults.contained(_WRITING_THE_LOG):
                self._log.begin_with(earlier)

    def publish(self, update: Update, history: History, *, last: bool = False) -> None:
        if self._log:
            # At once, so that a crash loses nothing.
            with self._faults.contained(_WRITING_THE_LOG):
                self._log.write(update)
        if not self._sinks:
            return
        update = update if self._take_scalars else replace(update, scalars={})
        first = self._overview_time is None
        now = time.monotonic()
        stale = self._overview_time is None or now - self._overview_time > _OVERVIEW_EVERY_SECONDS
        self._stop_reason = update.stop_reason or self._stop_reason
        wanted = stale or last or bool(update.new_alerts)
        overview = bool(update.stop_reason or update.fault) or (
            wanted and update.step != self._overview_step
        )
        if overview and history:
            self._overview_time, self._overview_step = now, update.step
        snapshot = {layer: tuple(history[layer]) for layer in update.layers if layer in history}
        figures = _figures(update, snapshot, self._stop_reason, overview)
        keeping_up = self._painter.wait(_UNDRAWN_CHECKS)
        self._painter.submit(partial(self._draw_and_send, update, figures if keeping_up else {}))
        if first:
            atexit.unregister(self.close)
            atexit.register(self.close)
            # The first update runs the libraries' lazy imports. A loader worker that was forked
            # in the middle of one would inherit its lock.
            for worker in self._workers():
                worker.wait()
        self._report_failures()

    def close(self) -> None:
        """Wait for what is pending, but only seconds for a dashboard that has stopped answering."""
        atexit.unregister(self.close)
        self._painter.wait()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for worker in self._workers():
            while worker.backlog and worker.wait(worker.backlog - 1):
                if time.monotonic() > deadline:
                    # The last two hold the stop and the final status.
                    worker.skip_to_last(2)
            if worker.backlog:
                worker.skip_to_last(0)
                self._faults.report(worker.name, TimeoutError("it has stopped answering"))
        self._report_failures()

    def _workers(self) -> list[Worker]:
        return [self._painter, *(worker for _, worker in self._sinks)]

    def _report_failures(self) -> None:
        while self._failures:
            self._faults.report(*self._failures.popleft())

    def _draw_and_send(self, update: Update, figures: Mapping[str, Callable[[], Figure]]) -> None:
        from uniformity_monitor._plots import to_array

        pictures = {}
        try:
            for key, figure in figures.items():
                with _no_fork():
                    pictures[key] = to_array(figure())
        finally:
            self._send(replace(update, pictures=pictures))

    def _send(self, update: Update) -> None:
        for sink, worker in self._sinks:
            if worker.backlog < _UNSENT_WITH_PICTURES:
                worker.submit(partial(sink.write, update))
                continue
            behind = TimeoutError("it has fallen behind, so pictures are being left out")
            self._failures.append((worker.name, behind))
            if worker.backlog < _UNSENT or update.new_alerts or update.stopped:
                worker.submit(partial(sink.write, replace(update, pictures={}, embeddings={})))


def _figures(
    update: Update, history: History, stop_reason: str | None, overview: bool
) -> dict[str, Callable[[], Figure]]:
    """The spectrum at every check. The slower pictures of the whole run, only now and then."""
    from uniformity_monitor import _plots as plots

    figures: dict[str, Callable[[], Figure]] = {}
    for layer, reports in history.items():
        alerts = [alert for alert in update.alerts if alert.layer == layer]
        if is_joint(reports[-1]):
            summary = partial(plots.summary_figure, layer, reports, alerts, stop_reason)
            figures |= {f"{layer}/summary": summary} if overview else {}
            continue
        if layer in update.reports:
            figures[f"{layer}/spectrum"] = partial(plots.spectrum_figure, layer, reports)
        if overview:
            figures |= {
                f"{layer}/spectrum_history": partial(plots.heatmap_figure, layer, reports, alerts),
                f"{layer}/path": partial(plots.path_figure, layer, reports),
                f"{layer}/summary": partial(
                    plots.summary_figure, layer, reports, alerts, stop_reason
                ),
            }
    return figures


@cache
def _no_fork() -> threading.Lock:
    """Held while drawing: a forked loader worker must not inherit matplotlib's own lock."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
