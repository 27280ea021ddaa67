"""The Engine makes one check: capture, measure, judge, diagnose. It knows no framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.errors import without_frames
from uniformity_monitor._core.metric_table import LOST_STEPS
from uniformity_monitor._core.moments import order
from uniformity_monitor._core.private_names import warn_of_missing
from uniformity_monitor._diagnose.victims import Roll
from uniformity_monitor._embed.intake import Captured
from uniformity_monitor._session import judging, printed
from uniformity_monitor._session.baseline import measure_baseline
from uniformity_monitor._session.collector import Collector
from uniformity_monitor._session.examiner import Examiner
from uniformity_monitor._session.findings import Findings
from uniformity_monitor._session.held_out import FIRST
from uniformity_monitor._session.keys import Keys
from uniformity_monitor._session.readiness import prepare_device, require_room
from uniformity_monitor._session.record import Record
from uniformity_monitor._session.reporter import Reporter
from uniformity_monitor._session.reports import agreed_reports, source_metrics
from uniformity_monitor._sinks.base import Embeddings, scalars_of
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._torch._compat import missing_names
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._intact import is_intact
from uniformity_monitor.rules._status import BLIND, UNVERIFIED, status_of
from uniformity_monitor.rules._verdict import run_verdict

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
        self.collector, self.record = collector, record
        self.settings, self.runtime = collector.settings, collector.runtime
        self.faults = Faults(strict=self.settings.strict)
        if self.runtime.peers.rank == 0:
            warn_of_missing("torch", missing_names())
        self.keys = Keys(collector, suffix)
        self.reporter = Reporter(self.keys, record, sinks, self.faults, others)
        self.examiner = Examiner(self.keys, record, self.faults)
        self.has_stalled: Callable[[], bool] = lambda: False
        """A collective, for a loop that tells no loss: whether it has trained and moved nothing."""
        self.is_troubled = False
        """Whether an episode was open at the latest check."""
        self.checks = self.lost_checks = 0
        self._captured: dict[str, Captured] | Exception | None = None
        self._embeddings: Embeddings = {}
        self._confirmed: list[Alert] | None = None
        self._has_own_baseline = self._wants_a_second_look = False
        self._latest: dict[str, Report] = {}

    def prepare(self) -> None:
        """A collective."""
        self.keys.require_distinct()
        require_room(self.collector)
        with self.faults.contained(_CHECKING):
            if note := prepare_device(self.collector):
                self.reporter.say_once("memory", note)

    def take_baseline(self, statistics: Mapping[str, Tensor] | None) -> None:
        """A collective. It is published once it is known to be of the rows that checks get."""
        collector = self.collector
        if collector.source is None or not collector.embedder.reached:
            return
        with self.faults.contained(_CHECKING):
            with collector.embedder.isolated():
                source = collector.source.for_the_baseline()
            if source is None:
                self.reporter.say_once("baseline", _NO_BASELINE)
                self.examiner.take_start({FIRST: Roll()}, statistics)
                return
            rolls = {held_out: Roll() for held_out in (FIRST, *collector.further.tried)}
            self.record.baseline = measure_baseline(
                self.keys, source, statistics, rolls, self.faults
            )
            self._has_own_baseline = True
            self.examiner.take_start(rolls, statistics)

    def conclude_the_step(self, epoch: int | None, step: int | None) -> None:
        """Tell what the first step showed."""
        self.record.step_routes = self.collector.trust.step_routes
        for topic, caution in (
            self.collector.trust.cautions().items() if self.runtime.peers.rank == 0 else ()
        ):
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
        self.reporter.evaluates = (epoch, step) == (None, None)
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
        self.reporter.publish_check(log_step, reports, alerts, self.scalars())
        self.reporter.tell(alerts)
        return reports

    def stop_if_collapsed(self, log_step: int, way_back: printed.WayBack) -> bool:
        """A collective: whether the run should stop now. If so, the reason is published."""
        record, may_stop = self.record, self.keys.stoppers()
        critical = [a for a in self._open() if a.severity == "critical" and a.layer in may_stop]
        if record.stop_reason or record.reprieved or not critical:
            return False
        if self._confirmed is None:
            self._confirmed = self.runtime.peers.from_rank_zero(
                lambda: judging.still_critical(record, critical, self.settings.rules, self.faults)
            )
        if not self._confirmed:
            return False
        first, found = self._confirmed[0], record.diagnosis
        is_fresh = found and (found.layer, found.epoch, found.step) == (
            first.layer,
            first.epoch,
            first.step,
        )
        if not is_fresh:
            self._diagnose(first)
        # Only rank 0 may see the healthy checkpoint, which the reason names.
        record.stop_reason = self.runtime.peers.from_rank_zero(
            partial(printed.why_it_stops, record, self._confirmed, self._open(), way_back)
        )
        self.reporter.publish_stop(log_step, record.stop_reason)
        return True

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
        self.reporter.say(message)

    def close(self, *, concludes: bool = True) -> None:
        """Of a run's monitors, only the one that `concludes` prints the verdict."""
        self.forget()
        self.examiner.forget()
        embeddings, self._embeddings = self._embeddings, {}
        self.reporter.close(embeddings, concludes=concludes and bool(self.checks))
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
        settled = [own(name) for name in self.settings.layers if name in trust.step_routes.located]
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
        self.reporter.notice(alerts)

    def _go_blind(
        self, error: Exception, epoch: int | None, step: int | None, log_step: int
    ) -> None:
        self.lost_checks, self._latest = self.lost_checks + 1, {}
        self.reporter.begin_the_log()
        troubles = judging.why_blind(dict.fromkeys(self.keys.all(), error))
        self._notice(BLIND, troubles, [], epoch, step)
        self.reporter.publish_fault(log_step, error)

    def _measure(self, epoch: int | None, step: int | None) -> dict[str, Report]:
        collector, peers = self.collector, self.runtime.peers
        of_training = {} if self.reporter.evaluates else self.examiner.close_the_notes()
        if self._captured is None:
            self.capture()
        captured, source = self._captured or {}, collector.source
        self.forget()
        if validation := collector.validation:
            collector.trust.agreeing = peers.from_rank_zero(lambda: validation.agrees)
        if not self.reporter.evaluates:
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
        extra = source_metrics(source, peers, self.reporter.say_once) if source else {}
        if any(report.metrics.get("non_finite_rows") for report in reports.values()):
            has_stalled = self.has_stalled()
            of_training |= {LOST_STEPS: 1.0} if has_stalled else {}
        for key, report in reports.items():
            metrics = {**report.metrics, **({} if key in overheard else extra), **of_training}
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
        self.reporter.publish_baseline()

    def _judge(self, reports: dict[str, Report]) -> list[Alert]:
        self.reporter.begin_the_log()
        for layer, report in reports.items():
            self.record.add(layer, report)
        # Rank 0 alone judges, so that a rule with a fault cannot split the ranks.
        judged = [key for key in self.keys.all_judged() if key in reports]
        alerts = self.runtime.peers.from_rank_zero(
            lambda: judging.new_alerts(self.record, judged, self.settings.rules, self.faults)
        )
        alerts = alerts if self.reporter.evaluates else self._diagnosed(alerts)
        self.record.alerts += alerts
        self.record.reprieved, self._confirmed = False, None
        return alerts

    def _diagnosed(self, alerts: list[Alert]) -> list[Alert]:
        """A collective: the new alerts, of which the gravest layer's lead with a diagnosis."""
        troubles = _troubles(alerts)
        ongoing = _troubles(open_alerts([*self._open(), *alerts]))
        # A plain loop's batches are heard only from an episode's first check on.
        subjects = troubles or (ongoing if self._wants_a_second_look else [])
        self._wants_a_second_look = bool(troubles) and not self.is_troubled
        self.is_troubled = bool(ongoing)
        if gravest := run_verdict(subjects).alert:
            self._diagnose(gravest)
        if not self.is_troubled:
            self.examiner.forget()
        found = self.record.diagnosis
        if found is None or found.causes:
            self._wants_a_second_look = False
        own = [alert for alert in troubles if found and alert.layer == found.layer]
        led = (replace(a, diagnosis=str(found), message=f"{found} {a.message}") for a in own)
        by_rule = {(alert.layer, alert.rule): alert for alert in led}
        return [by_rule.get((alert.layer, alert.rule), alert) for alert in alerts]

    def _diagnose(self, alert: Alert) -> None:
        earlier, self.record.diagnosis = self.record.diagnosis, None
        onsets = (order(each.since_epoch, each.since_step) for each in _troubles(self._open()))
        is_ongoing = earlier and any(at <= order(earlier.epoch, earlier.step) for at in onsets)
        with self.faults.contained("A diagnosis"):
            self.record.diagnosis = self.examiner.diagnose(alert, earlier if is_ongoing else None)

    def _open(self) -> list[Alert]:
        self.record.layers = self.keys.all()
        return open_alerts(self.record.current_alerts(self.settings.rules))


def _troubles(alerts: Sequence[Alert]) -> list[Alert]:
    return [alert for alert in alerts if status_of(alert) in ("warning", "collapsed")]
