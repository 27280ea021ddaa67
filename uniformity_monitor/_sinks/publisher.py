"""Draw the pictures and feed the dashboards, off the training thread."""

from __future__ import annotations

import atexit
import os
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from uniformity_monitor._core.console import Console
from uniformity_monitor._record.record import Record
from uniformity_monitor._sinks.base import Sink, Update
from uniformity_monitor._sinks.jsonl import JsonlSink
from uniformity_monitor._sinks.painter import Job, painter_of
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._sinks.scenes import Scene, jobs_for
from uniformity_monitor._sinks.worker import Worker
from uniformity_monitor.rules._verdict import RunVerdict, has_a_fit

_WRITING_THE_LOG = "Writing the JSONL log"
_OVERVIEW_EVERY_SECONDS = 120.0
_UNDRAWN_CHECKS = 8
_UNSENT_WITH_PICTURES = 32
_UNSENT = 1024
_SINK_PATIENCE = 10.0
_PAINTER_PATIENCE = 120.0
_CLOSING_SECONDS = 20.0


class Publisher:
    """Draws on one thread and writes to each sink on another, so a dead sink delays no other."""

    def __init__(self, sinks: Sinks, console: Console) -> None:
        self._console = console
        self._log = JsonlSink(sinks.log, sinks.hyperparameters) if sinks.log else None
        self._take_scalars = sinks.take_scalars
        self._failures: deque[tuple[str, Exception]] = deque(maxlen=16)
        self._drawing = Worker("Drawing", self._failures, _PAINTER_PATIENCE)
        self._sinks = [
            (sink, Worker(f"Writing to {name}", self._failures, _SINK_PATIENCE))
            for name, sink in sinks.dashboards.items()
        ]
        self._overview_time: float | None = None
        self._overview_step: int | None = None
        self._drawn_verdict: str | None = None
        self._run_verdict: RunVerdict | None = None
        self._has_begun = self._has_drawn = False
        self._painter, self._session = painter_of(os.getpid()), ExitStack()

    def begin_with(self, earlier: Record) -> None:
        """Pass the log what was recorded before this run's first check."""
        if self._log:
            with self._console.contained(_WRITING_THE_LOG):
                self._log.begin_with(earlier)

    def logged_stop(self) -> str | None:
        return self._log.stop_reason() if self._log else None

    def publish(self, update: Update, scene: Scene) -> None:
        if self._log:
            # The log is written at once, so that a crash loses nothing.
            with self._console.contained(_WRITING_THE_LOG):
                self._log.write(update)
        if not self._sinks:
            return
        update = update if self._take_scalars else replace(update, scalars={})
        first, self._has_begun = not self._has_begun, True
        if update.baseline and not any(map(_opens_at_step_zero, (s for s, _ in self._sinks))):
            jobs = {}
        else:
            overview = self._is_overview_due(update, scene)
            jobs = jobs_for(update, scene, overview=overview)
            # Its numbers change at every check, and a new tag costs several requests.
            if overview or update.is_last:
                self._run_verdict = scene.verdict
        if not (update.evaluation and has_a_fit(scene.history)):
            update = replace(update, run_verdict=self._run_verdict)
        if first:
            self._session.enter_context(self._painter.session())
        if jobs or update.baseline:
            # Start early, so that the first check need not wait for matplotlib's import.
            self._painter.expect(len(jobs))
        keeping_up = self._drawing.wait(_UNDRAWN_CHECKS)
        self._drawing.submit(partial(self._draw_and_send, update, jobs if keeping_up else {}))
        first = first or (bool(jobs) and not self._has_drawn)
        self._has_drawn = self._has_drawn or bool(jobs)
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
        self._drawing.wait()
        self._session.close()
        self._has_begun = False
        deadline = time.monotonic() + _CLOSING_SECONDS
        for worker in self._workers():
            while worker.backlog and worker.wait(worker.backlog - 1):
                if time.monotonic() > deadline:
                    # The last two hold the stop and the final status.
                    worker.skip_to_last(2)
            if worker.backlog:
                worker.skip_to_last(0)
                self._console.report(worker.name, TimeoutError("it has stopped answering"))
        self._report_failures()

    def _workers(self) -> list[Worker]:
        return [self._drawing, *(worker for _, worker in self._sinks)]

    def _report_failures(self) -> None:
        while self._failures:
            self._console.report(*self._failures.popleft())

    def _is_overview_due(self, update: Update, scene: Scene) -> bool:
        if not scene.history:
            return False
        # A note on a layer that is still untrained is new at each check, unlike these words.
        now, verdict = time.monotonic(), str(scene.verdict)
        stale = self._overview_time is None or now - self._overview_time > _OVERVIEW_EVERY_SECONDS
        wanted = (
            stale or update.is_last or bool(update.new_alerts)
        ) and update.step != self._overview_step
        if due := wanted or verdict != self._drawn_verdict:
            self._overview_time, self._overview_step = now, update.step
            self._drawn_verdict = verdict
        return due

    def _draw_and_send(self, update: Update, jobs: Mapping[str, Job]) -> None:
        drawn: dict[str, Any] = {}
        try:
            drawn = self._painter.draw(jobs)
        finally:
            errors = {key: each for key, each in drawn.items() if isinstance(each, Exception)}
            self._send(replace(update, pictures={k: drawn[k] for k in drawn if k not in errors}))
        for error in errors.values():
            raise error

    def _send(self, drawn: Update) -> None:
        for sink, worker in self._sinks:
            unwanted = drawn.baseline and not _opens_at_step_zero(sink)
            update = replace(drawn, pictures={}) if unwanted else drawn
            if worker.backlog < _UNSENT_WITH_PICTURES:
                worker.submit(partial(sink.write, update))
                continue
            behind = TimeoutError("it has fallen behind, so pictures are being left out")
            self._failures.append((worker.name, behind))
            if worker.backlog < _UNSENT or update.new_alerts or update.stopped or update.rewind:
                worker.submit(partial(sink.write, replace(update, pictures={}, embeddings={})))


def _opens_at_step_zero(sink: Sink) -> bool:
    """Return whether the dashboard first shows step 0, and so needs the baseline's pictures."""
    return getattr(sink, "opens_at_step_zero", False)
