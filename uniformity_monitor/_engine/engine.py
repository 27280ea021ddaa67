"""The Engine makes one check: capture, measure, judge and publish. It knows no framework."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from uniformity_monitor._base.console import Faults, say
from uniformity_monitor._base.errors import without_frames
from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._capture.run.intake import Captured
from uniformity_monitor._engine import judging, printed
from uniformity_monitor._engine.baseline import measure_baseline
from uniformity_monitor._engine.collector import Collector
from uniformity_monitor._engine.keys import Keys, scalars_of
from uniformity_monitor._engine.readiness import prepare_device, require_room
from uniformity_monitor._engine.record import Findings, Record, grounds_of
from uniformity_monitor._engine.reports import agreed_reports, source_metrics
from uniformity_monitor._sinks.base import Embeddings, Update
from uniformity_monitor._sinks.jsonl import RunLog
from uniformity_monitor._sinks.publisher import Publisher
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._intact import is_intact
from uniformity_monitor.rules._status import BLIND, UNVERIFIED, status_of
from uniformity_monitor.rules._verdict import Grounds

_CHECKING = "A check"
_NO_BASELINE = (
    "There is no baseline, since a stream of training batches cannot be read ahead. Set held_out=."
)


class Engine:
    """Checks one model through one fit or evaluation.

    Every rank makes the same calls in the same order and keeps the same record. Rank 0 writes.
    """

    def __init__(
        self,
        collector: Collector,
        sinks: Sinks,
        record: Record,
        suffix: str = "",
        others: Sequence[Findings] = (),
    ) -> None:
        """`others` are the run's other monitors, whose alerts count in its verdict."""
        self._others, self._evaluates = others, False
        self.collector, self.record = collector, record
        self.settings, self.runtime = collector.settings, collector.runtime
        self.faults = Faults(strict=self.settings.strict)
        self.keys = Keys(collector, suffix)
        self._writes = self.runtime.peers.rank == 0
        self._publisher = Publisher(sinks if self._writes else Sinks(), self.faults)
        self._captured: dict[str, Captured] | Exception | None = None
        self._log_step: int | None = None
        self._has_checked = False
        self._embeddings: Embeddings = {}
        self._causes: list[Alert] | None = None
        self._unpublished: list[Alert] = []
        self._has_own_baseline = False
        self._published_baseline: dict[str, Report] = {}
        self._unlogged_baseline: dict[str, float] = {}
        self._said: set[str] = set()
        self._latest: dict[str, Report] = {}
        self.checks = self.lost_checks = 0

    def prepare(self) -> None:
        """A collective."""
        self.keys.require_distinct()
        require_room(self.collector)
        with self.faults.contained(_CHECKING):
            if note := prepare_device(self.collector):
                self._say_once("memory", note)

    def take_baseline(self, statistics: Mapping[str, Tensor] | None) -> None:
        """A collective. It is published once it is known to be of the rows that checks get."""
        collector = self.collector
        if collector.source is None or not collector.embedder.reached:
            return
        with self.faults.contained(_CHECKING):
            with collector.embedder.isolated():
                source = collector.source.for_the_baseline()
            if source is None:
                self._say_once("baseline", _NO_BASELINE)
            else:
                self.record.baseline = measure_baseline(self.keys, source, statistics, self.faults)
                self._has_own_baseline = True

    def take_unlogged_baseline(self) -> dict[str, float]:
        """Its scalars for step 0, once, for a framework that has loggers of its own."""
        scalars, self._unlogged_baseline = self._unlogged_baseline, {}
        return scalars

    def conclude_the_step(self, epoch: int | None, step: int | None) -> None:
        """Tell what the first step showed."""
        self.record.lesson = self.collector.trust.lesson
        for topic, caution in self.collector.trust.cautions().items() if self._writes else ():
            self.faults.warn(topic, caution)
        # Where a validation loop gives the rows, it is they that count.
        if not self.collector.listens:
            self._note_verified(epoch, step)
            self._publish_baseline()

    def capture(self) -> None:
        """Take the next check's embeddings now. A fault waits for that check."""
        try:
            self._captured = self.collector.capture()
        except Exception as error:
            self._captured = without_frames(error)

    def forget(self) -> None:
        """Drop what was gathered for a check."""
        self._captured = None
        if self.collector.validation:
            self.collector.validation.forget()

    def check(
        self, epoch: int | None, step: int | None, log_step: int, *, restart: bool = False
    ) -> dict[str, Report]:
        """Capture, measure, judge and publish. Returns the reports, or nothing after a fault.

        With `restart`, a check that succeeds sets an earlier stop aside.
        """
        self.checks += 1
        self._evaluates = (epoch, step) == (None, None)
        try:
            reports = self._measure(epoch, step)
            self._publish_baseline()
            if restart:
                self.record.restart()
            alerts = self._judge(reports)
        except Exception as error:
            self.faults.report(_CHECKING, error)
            self._go_blind(error, epoch, step, log_step)
            return {}
        self._latest = reports
        self._notice(BLIND, judging.why_blind(self.keys.lost()), self.keys.all(), epoch, step)
        earlier, self._unpublished = self._unpublished, []
        self._publish(log_step, reports=reports, new_alerts=[*earlier, *alerts])
        self._tell(alerts)
        return reports

    def stop_if_collapsed(self, log_step: int) -> bool:
        """Whether the run should stop now. If so, the reason is recorded and published."""
        may_stop = self.keys.stoppers()
        critical = [a for a in self._open() if a.severity == "critical" and a.layer in may_stop]
        if self.record.stop_reason or self.record.reprieved or not critical:
            return False
        if self._causes is None:
            rules = self.settings.rules
            self._causes = self.runtime.peers.from_rank_zero(
                lambda: judging.still_critical(self.record, critical, rules, self.faults)
            )
        if self._causes:
            reason = printed.why_it_stops(self.record, self._causes, self._open())
            self.record.stop_reason = reason
            self.say(reason)
            last = log_step if self._log_step is None else self._log_step
            self._publish(last, stop_reason=reason)
        return bool(self._causes)

    def scalars(self) -> dict[str, float]:
        """The latest check by logged key."""
        collapsed = {alert.layer for alert in self._open() if alert.severity == "critical"}
        return scalars_of(self._latest, collapsed)

    @property
    def is_blind(self) -> bool:
        """Whether the latest check was lost."""
        return bool(self.checks) and not self._latest

    def is_healthy(self) -> bool:
        """Whether the judged layers have no alert, and show no sign of one to come."""
        # Unverified values stop nothing, but a fall in them is reason enough to keep older weights.
        keys = {*self.keys.all_judged(), *self.record.history.keys() & self.keys.all()}
        judged = map(self.record.history_of, keys)
        quiet = all(status_of(alert) == "cannot_judge" for alert in self._open())
        return quiet and all(map(is_intact, judged))

    def say(self, message: str) -> None:
        if self._writes:
            say(message)

    def close(self, *, concludes: bool = True) -> None:
        """Of a run's monitors, only the one that `concludes` prints the verdict."""
        self.forget()
        if self._log_step is not None:
            self._publish(self._log_step, last=True, embeddings=self._embeddings)
            self._embeddings = {}
        self._publisher.close()
        with self.faults.contained("Publishing"):
            if concludes and self.checks and (conclusion := self._conclusion()):
                self.say(conclusion)
        if self.lost_checks:
            self.say(f"{self.lost_checks} of {self.checks} checks were lost to faults.")
        self.checks = self.lost_checks = 0

    def _note_verified(self, epoch: int | None, step: int | None) -> None:
        """Open or end each layer's `unverified` alert."""
        trust, own = self.collector.trust, self.keys.own
        self.record.verified |= {own(name): trust.verified(name) for name in self.settings.layers}
        unverified = {
            own(name): trust.explain(name, own(name), self.keys.training(name))
            for name in trust.unverified()
        }
        settled = [own(name) for name in self.settings.layers if name in trust.lesson.located]
        self._notice(UNVERIFIED, unverified, settled, epoch, step)

    def _notice(
        self,
        rule: str,
        troubles: Mapping[str, str],
        settled: list[str],
        epoch: int | None,
        step: int | None,
    ) -> None:
        alerts = judging.notices(rule, troubles, settled, self.record.alerts, epoch, step)
        self.record.alerts += alerts
        self._unpublished += alerts
        self._tell(alerts)

    def _go_blind(
        self, error: Exception, epoch: int | None, step: int | None, log_step: int
    ) -> None:
        self.lost_checks, self._latest = self.lost_checks + 1, {}
        self._begin_the_log()
        troubles = judging.why_blind(dict.fromkeys(self.keys.all(), error))
        self._notice(BLIND, troubles, [], epoch, step)
        alerts, self._unpublished = self._unpublished, []
        if alerts:
            self._publish(
                log_step, new_alerts=alerts, fault="".join(traceback.format_exception(error))
            )

    def _begin_the_log(self) -> None:
        if self._log_step is None:
            earlier = [alert for alert in self.record.alerts if alert not in self._unpublished]
            self._publisher.begin_with(
                RunLog(self.record.history, earlier, baseline=self.record.baseline)
            )

    def _measure(self, epoch: int | None, step: int | None) -> dict[str, Report]:
        collector, peers = self.collector, self.runtime.peers
        if self._captured is None:
            self.capture()
        captured, source = self._captured or {}, collector.source
        self.forget()
        if validation := collector.validation:
            collector.trust.agreeing = peers.from_rank_zero(lambda: validation.agrees)
        if not self._evaluates:
            self._note_verified(epoch, step)
        unverified = collector.trust.unverified()
        overheard = set(map(self.keys.training, unverified))

        def by_key() -> Captured:
            heard = collector.training.take(unverified)
            trained = {self.keys.training(name): rows for name, rows in heard.items()}
            if isinstance(captured, Exception):
                raise captured
            return self.keys.by_key(captured) | trained

        reports, self._embeddings = agreed_reports(by_key, overheard, self.keys, self.faults)
        extra = source_metrics(source, peers, self._say_once) if source else {}
        for key, report in reports.items():
            metrics = report.metrics if key in overheard else {**report.metrics, **extra}
            reports[key] = replace(report, epoch=epoch, step=step, metrics=metrics)
        return reports

    def _publish_baseline(self) -> None:
        """Without layers whose checks get rows that the monitor's own route does not give."""
        record, trust, source = self.record, self.collector.trust, self.collector.source
        if not self._has_own_baseline:
            return
        foreign = [name for name, agrees in trust.agreeing.items() if not agrees]
        foreign += trust.unverified() if source and source.suffix else []
        for key in (key for name in foreign for key in self.keys.of_layer(name)):
            record.baseline = {other: r for other, r in record.baseline.items() if other != key}
        if record.baseline and record.baseline != self._published_baseline:
            self._published_baseline = record.baseline
            scalars = self._unlogged_baseline = scalars_of(record.baseline)
            self._send(0, {"baseline": record.baseline, "scalars": scalars}, Scene())

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(message)

    def _judge(self, reports: dict[str, Report]) -> list[Alert]:
        self._begin_the_log()
        for layer, report in reports.items():
            self.record.add(layer, report)
        # Rank 0 alone judges, so that a rule with a fault cannot split the ranks.
        judged = [key for key in self.keys.all_judged() if key in reports]
        alerts = self.runtime.peers.from_rank_zero(
            lambda: judging.new_alerts(self.record, judged, self.settings.rules, self.faults)
        )
        self.record.alerts += alerts
        self.record.reprieved, self._causes = False, None
        return alerts

    def _publish(self, log_step: int, *, last: bool = False, **news: Any) -> None:
        checked = "reports" in news
        news |= {
            "stopped": self.record.stop_reason is not None,
            "evaluation": self._evaluates,
            "scalars": self.scalars() if checked else {},
            "settings": self.settings.as_json() if checked and not self._has_checked else None,
        }
        self._log_step, self._has_checked = log_step, self._has_checked or checked
        self._send(log_step, news, None, last=last)

    def _scene(self) -> Scene:
        record, others = self.record, [grounds_of(other) for other in self._others]
        stops = [record.stop_reason, *(other.stop_reason for other in self._others)]
        stop_reason = next(filter(None, stops), None)
        return Scene(record.history, record.baseline, sum(others, self._grounds()), stop_reason)

    def _grounds(self) -> Grounds:
        self.record.layers = self.keys.all()
        return self.record.grounds(self.settings.rules)

    def _conclusion(self) -> str:
        if self._evaluates:
            return printed.after_an_evaluation(self._scene())
        return printed.after_a_fit(self._scene(), self.keys.judged_by_layer())

    def _send(self, step: int, news: Any, scene: Scene | None, *, last: bool = False) -> None:
        with self.faults.contained("Publishing"), preserved_rng(self.runtime.device):
            update = Update(step=step, layers=self.keys.all(), grounds=self._grounds(), **news)
            self._publisher.publish(update, scene or self._scene(), last=last)

    def _tell(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            self.say(printed.as_printed(alert, self.record.alerts))
            if self._writes and self.settings.on_alert:
                with self.faults.contained("on_alert"), preserved_rng(self.runtime.device):
                    self.settings.on_alert(alert)

    def _open(self) -> list[Alert]:
        self.record.layers = self.keys.all()
        return open_alerts(self.record.current_alerts(self.settings.rules))
