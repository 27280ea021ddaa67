"""Tells what a check has found: on the console, in the log and to the dashboards."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uniformity_monitor._core.console import Faults, say
from uniformity_monitor._core.resume import story_of
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._session import printed
from uniformity_monitor._session.findings import Findings, grounds_of
from uniformity_monitor._session.keys import Keys
from uniformity_monitor._session.record import Record
from uniformity_monitor._sinks.base import Embeddings, Rewind, Update, scalars_of
from uniformity_monitor._sinks.jsonl import RunLog
from uniformity_monitor._sinks.publisher import Publisher
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._verdict import Grounds


class Reporter:
    """Every rank calls it alike, and rank 0 writes."""

    def __init__(
        self, keys: Keys, record: Record, sinks: Sinks, faults: Faults, others: Sequence[Findings]
    ) -> None:
        """`others` are the run's other monitors, whose alerts count in its verdict."""
        self.evaluates = False
        """Whether the latest check was made outside training."""
        self._keys, self._record, self._faults, self._others = keys, record, faults, others
        self._settings, self._runtime = keys.collector.settings, keys.collector.runtime
        self._writes = self._runtime.peers.rank == 0
        self._publisher = Publisher(sinks if self._writes else Sinks(), faults)
        self._log_step: int | None = None
        self._has_checked = False
        self._unpublished: list[Alert] = []
        self._published_baseline: dict[str, Report] = {}
        self._published_diagnosis = record.diagnosis
        self._unlogged_baseline: dict[str, float] = {}
        self._rewind: Rewind | None = None
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if self._writes:
            say(message)

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(message)

    def tell(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            self.say(printed.as_printed(alert, self._record))
            if self._writes and self._settings.on_alert:
                with self._faults.contained("on_alert"), preserved_rng(self._runtime.device):
                    self._settings.on_alert(alert)

    def notice(self, alerts: Sequence[Alert]) -> None:
        """Alerts about the monitor itself, which are published with the next check."""
        self._unpublished += alerts
        self.tell(alerts)

    def logged_stop(self) -> str | None:
        """The one that the log ends on, from an earlier attempt."""
        return self._publisher.logged_stop()

    def rewind(self, log_step: int) -> None:
        """The record's last resume is published with the next check."""
        latest = self._record.latest()
        self._rewind = Rewind(self._record.resumes[-1], log_step, scalars_of(latest))
        self._published_diagnosis = self._record.diagnosis

    def begin_the_log(self) -> None:
        """Before the record takes this run's first check."""
        record = self._record
        if self._log_step is None:
            earlier = RunLog(
                record.history,
                [alert for alert in record.alerts if alert not in self._unpublished],
                baseline=record.baseline,
                diagnosis=record.diagnosis,
                resumes=record.resumes[:-1] if self._rewind else record.resumes,
            )
            self._publisher.begin_with(earlier)

    def publish_baseline(self) -> None:
        baseline = self._record.baseline
        if baseline and baseline != self._published_baseline:
            self._published_baseline = baseline
            scalars = self._unlogged_baseline = scalars_of(baseline)
            self._send(self._update(0, baseline=baseline, scalars=scalars), Scene())

    def take_unlogged_baseline(self) -> dict[str, float]:
        """Its scalars for step 0, once, for a framework that has loggers of its own."""
        scalars, self._unlogged_baseline = self._unlogged_baseline, {}
        return scalars

    def publish_check(
        self, log_step: int, reports: dict[str, Report], alerts: list[Alert], scalars: Any
    ) -> None:
        earlier, self._unpublished = self._unpublished, []
        settings = None if self._has_checked else self._settings.as_json()
        if not self._has_checked:
            for layer, report in reports.items():
                if note := printed.small_groups(layer, report):
                    self.say_once("small groups", note)
        self._has_checked = True
        news = {"reports": reports, "scalars": scalars, "settings": settings}
        self._publish(log_step, new_alerts=[*earlier, *alerts], **news)

    def publish_fault(self, log_step: int, error: Exception) -> None:
        alerts, self._unpublished = self._unpublished, []
        if alerts:
            fault = "".join(traceback.format_exception(error))
            self._publish(log_step, new_alerts=alerts, fault=fault)

    def publish_stop(self, log_step: int, reason: str) -> None:
        self.say(reason)
        alerts, self._unpublished = self._unpublished, []
        step = log_step if self._log_step is None else self._log_step
        self._publish(step, new_alerts=alerts, stop_reason=reason)

    def close(self, embeddings: Embeddings, *, concludes: bool) -> None:
        if self._log_step is not None:
            self._publish(self._log_step, is_last=True, embeddings=embeddings)
        self._publisher.close()
        with self._faults.contained("Publishing"):
            if concludes and (conclusion := self._conclusion()):
                self.say(conclusion)

    def _publish(self, log_step: int, **news: Any) -> None:
        record, self._log_step = self._record, log_step
        rewind, self._rewind = self._rewind, None
        is_new = record.diagnosis is not self._published_diagnosis
        self._published_diagnosis = record.diagnosis
        with self._faults.contained("Publishing"):
            update = replace(
                self._update(log_step, **news),
                stopped=record.stop_reason is not None,
                evaluation=self.evaluates,
                diagnosis=record.diagnosis if is_new else None,
                rewind=rewind,
            )
            self._send(update, self._scene(update.grounds))

    def _update(self, step: int, **news: Any) -> Update:
        story = story_of(self._record.resumes)
        return Update(
            step=step, layers=self._keys.all(), grounds=self._grounds(), story=story, **news
        )

    def _send(self, update: Update, scene: Scene) -> None:
        with self._faults.contained("Publishing"), preserved_rng(self._runtime.device):
            self._publisher.publish(update, scene)

    def _scene(self, own: Grounds) -> Scene:
        record, others = self._record, [grounds_of(other) for other in self._others]
        stops = [record.stop_reason, *(other.stop_reason for other in self._others)]
        grounds, stop_reason = sum(others, own), next(filter(None, stops), None)
        return Scene(record.history, record.baseline, grounds, stop_reason, record.resumes)

    def _grounds(self) -> Grounds:
        self._record.layers = self._keys.all()
        return self._record.grounds(self._settings.rules)

    def _conclusion(self) -> str:
        scene = self._scene(self._grounds())
        if self.evaluates:
            return printed.after_an_evaluation(scene)
        return printed.after_a_fit(scene, self._keys.judged_by_layer())
