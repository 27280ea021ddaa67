"""Send the sinks whatever is new in the Record."""

import traceback
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.position import Position
from uniformity_monitor._core.resume import story_of
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._record.record import Record
from uniformity_monitor._session.result import CheckResult
from uniformity_monitor._sinks.base import Embeddings, Rewind, Update, scalars_of
from uniformity_monitor._sinks.publisher import Publisher
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor.report import Report
from uniformity_monitor.rules._verdict import Grounds

OtherVerdicts = Callable[[], Sequence[tuple[Grounds, str | None]]]
"""Returns the grounds and the stop reason of each other monitor of the run."""


class RunLogger:
    """Remembers how much of the record has been sent. Only rank 0 is given any sinks."""

    def __init__(
        self, sinks: Sinks, record: Record, runner: Runner, console: Faults, others: OtherVerdicts
    ) -> None:
        self._publisher = Publisher(sinks, console)
        self._settings, self._device = runner.settings, runner.device
        self._console, self._others = console, others
        self._last: Position | None = None
        self._sent_settings = False
        self._sent_baseline: Mapping[str, Report] = {}
        self._rewind: Rewind | None = None
        self.skip(record)

    def skip(self, record: Record) -> None:
        """Count all that this record holds as sent, since it comes from an earlier attempt."""
        self._sent_alerts, self._sent_diagnosis = len(record.alerts), record.diagnosis

    def on_resume(self, record: Record, log_step: int) -> None:
        """Have the next update tell the sinks of the record's latest resume."""
        self._rewind = Rewind(record.resumes[-1], log_step, scalars_of(record.latest()))

    def logged_stop(self) -> str | None:
        """Return the stop reason that the log ends on, from an earlier attempt."""
        return self._publisher.logged_stop()

    def write_baseline(self, record: Record) -> bool:
        """Send the baseline at step 0, and return whether it was new."""
        if not record.baseline or record.baseline == self._sent_baseline:
            return False
        baseline = self._sent_baseline = record.baseline
        update = self._update(record, 0, baseline=baseline, scalars=scalars_of(baseline))
        self._send(update, Scene())
        return True

    def write_check(self, record: Record, result: CheckResult) -> None:
        if result.error is None:
            settings = None if self._sent_settings else self._settings.as_json()
            self._sent_settings = True
            self._write(
                record, result.at, reports=result.reports, scalars=result.scalars, settings=settings
            )
        elif len(record.alerts) > self._sent_alerts:
            self._write(record, result.at, fault="".join(traceback.format_exception(result.error)))

    def write_stop(self, record: Record, at: Position) -> None:
        self._write(record, self._last or at, stop_reason=record.stop_reason)

    def close(self, record: Record, embeddings: Embeddings) -> None:
        if self._last:
            self._write(record, self._last, is_last=True, embeddings=embeddings)
        self._publisher.close()

    def scene(self, record: Record, own: Grounds | None = None) -> Scene:
        """Return the run as pictures and the verdict show it, with the other monitors' alerts."""
        others = self._others()
        all_grounds = sum((each for each, _ in others), own or record.grounds(self._settings.rules))
        stop_reason = next(filter(None, [record.stop_reason, *(stop for _, stop in others)]), None)
        return Scene(record.history, record.baseline, all_grounds, stop_reason, record.resumes)

    def _write(self, record: Record, at: Position, **news: Any) -> None:
        if self._last is None:
            self._publisher.begin_with(self._earlier_part(record, news.get("reports", {})))
        news |= {
            "new_alerts": record.alerts[self._sent_alerts :],
            "diagnosis": None if record.diagnosis is self._sent_diagnosis else record.diagnosis,
            "rewind": self._rewind,
            "stopped": record.stop_reason is not None,
            "evaluation": at.is_evaluation,
        }
        self._last, self._rewind = at, None
        self.skip(record)
        with self._console.contained("Publishing"):
            update = self._update(record, at.log_step, **news)
            self._send(update, self.scene(record, update.grounds))

    def _earlier_part(self, record: Record, new_reports: Container[str]) -> Record:
        """Return what was recorded before this session's first check."""
        history = {
            key: own[:-1] if key in new_reports else own for key, own in record.history.items()
        }
        return replace(
            record,
            history={key: reports for key, reports in history.items() if reports},
            alerts=record.alerts[: self._sent_alerts],
            diagnosis=self._sent_diagnosis,
            resumes=record.resumes[:-1] if self._rewind else record.resumes,
        )

    def _update(self, record: Record, step: int, **news: Any) -> Update:
        own, story = record.grounds(self._settings.rules), story_of(record.resumes)
        return Update(step=step, layers=record.layers or (), grounds=own, story=story, **news)

    def _send(self, update: Update, scene: Scene) -> None:
        with self._console.contained("Publishing"), preserved_rng(self._device):
            self._publisher.publish(update, scene)
