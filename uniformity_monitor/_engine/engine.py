"""The Engine, which every front end drives. It knows no framework, and calls none back."""

import copy
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from uniformity_monitor._base.console import Faults, say
from uniformity_monitor._base.errors import without_frames
from uniformity_monitor._capture.run.passes import Captured
from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._capture.data.sources import Source
from uniformity_monitor._engine import judging, printed
from uniformity_monitor._engine.baseline import Baseline
from uniformity_monitor._engine.keys import Keys, scalars_of
from uniformity_monitor._engine.readiness import prepare_device, require_room
from uniformity_monitor._engine.record import Findings, Record, grounds_of
from uniformity_monitor._engine.reports import agreed_reports, source_metrics
from uniformity_monitor._engine.watch import Watch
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
_NO_BASELINE = "There is no baseline: the first weights could not be run as the checks are."


class Engine:
    """Checks one model through one fit or evaluation.

    Every rank makes the same calls in the same order and keeps the same record. Rank 0 writes.
    """

    def __init__(
        self,
        watch: Watch,
        sinks: Sinks,
        record: Record,
        suffix: str = "",
        others: Sequence[Findings] = (),
    ) -> None:
        """`others` are the run's other monitors, whose alerts count in its verdict."""
        self._others, self._evaluates = others, False
        self.watch, self.record = watch, record
        self.settings, self.runtime = watch.settings, watch.runtime
        self.faults = Faults(strict=self.settings.strict)
        self.keys = Keys(watch, suffix)
        self._writes = self.runtime.peers.rank == 0
        self._publisher = Publisher(sinks if self._writes else Sinks(), self.faults)
        self._captured: Captured | Exception | None = None
        self._log_step: int | None = None
        self._has_checked = False
        self._embeddings: Embeddings = {}
        self._causes: list[Alert] | None = None
        self._unpublished: list[Alert] = []
        self._baseline: Baseline | None = None
        self._published_baseline: dict[str, Report] = {}
        self.unlogged_baseline: dict[str, float] = {}
        """Scalars for step 0, which a framework that has loggers of its own takes from here."""
        self._said: set[str] = set()
        self._latest: dict[str, Report] = {}
        self.checks = self.lost_checks = 0

    def prepare(self) -> None:
        require_room(self.watch)
        with self.faults.contained(_CHECKING):
            if note := prepare_device(self.watch):
                self.say(note)

    def take_baseline(self) -> None:
        """Measure the model before its first step. A resumed run keeps what it had."""
        if self.record.history:
            return
        with self.faults.contained(_CHECKING):
            self._baseline = Baseline(self.keys, self.faults)
            self.record.baseline = self._baseline.first()

    def forgo_baseline(self) -> None:
        self._baseline = None

    def end_step(self, epoch: int | None, step: int | None) -> None:
        """Draw the conclusions from an observed training step, if there has been one."""
        with self.faults.contained(_CHECKING):
            self.watch.end_step()
        if self.watch.rerouted and self._baseline:
            self.watch.rerouted, self.record.baseline = False, {}
        if not self.watch.awaits_a_step:
            self.watch.announce()
            # Where a validation loop gives the rows, it is they that count.
            if not (self.watch.listener and self.watch.listener.listens):
                self._note_verdicts(epoch, step)
                if self._baseline and self._baseline.is_ready():
                    self._settle_baseline(self.watch.source)

    def capture(self) -> None:
        """Take the next check's embeddings now. A fault waits for that check."""
        try:
            self._captured = self.watch.capture()
        except Exception as error:
            self._captured = without_frames(error)

    def forget(self) -> None:
        """Drop what was gathered for a check."""
        self._captured = None
        if self.watch.listener:
            self.watch.listener.forget()

    def check(
        self, epoch: int | None, step: int | None, log_step: int, *, restart: bool = False
    ) -> dict[str, Report]:
        """Capture, measure, judge and publish. Returns the reports, or nothing after a fault.

        With `restart`, a check that succeeds sets an earlier stop aside.
        """
        self.checks += 1
        self._evaluates = (epoch, step) == (None, None)
        try:
            self.watch.announce()
            # A check uses up training's batches, which the baseline may need too.
            batches = copy.copy(self.watch.source) if self._baseline else None
            reports = self._measure(epoch, step)
            self._settle_baseline(batches)
            if restart:
                self.record.restart()
            alerts = self._judge(reports)
        except Exception as error:
            self.faults.report(_CHECKING, error)
            self._go_blind(error, epoch, step, log_step)
            return {}
        self._latest = reports
        self._notice(BLIND, {}, self.keys.all(), epoch, step)
        earlier, self._unpublished = self._unpublished, []
        self._publish(log_step, reports=reports, new_alerts=[*earlier, *alerts])
        self._tell(alerts)
        return reports

    def stop_if_collapsed(self, log_step: int) -> bool:
        """Whether the run should stop now. If so, the reason is recorded and published."""
        may_stop = [self.keys.judged(name) for name in self.settings.stop_on_collapse]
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
        self.watch.release()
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

    def _note_verdicts(self, epoch: int | None, step: int | None) -> None:
        """Open or end each layer's `unverified` alert."""
        proof, record = self.watch.proof, self.record
        record.verdicts = {**record.verdicts, **proof.verdicts}
        record.verified |= {
            self.keys.own(name): proof.verified(name) for name in self.settings.layers
        }
        unverified = {
            self.keys.own(name): proof.explain(name, self.keys.own(name), self.keys.training(name))
            for name in proof.unverified()
        }
        settled = [self.keys.own(name) for name in self.settings.layers if name in proof.verdicts]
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
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]
        message = f"Checks are failing, so nothing is judged until one succeeds. {cause}"
        self._notice(BLIND, dict.fromkeys(self.keys.all(), message), [], epoch, step)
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
        watch, peers = self.watch, self.runtime.peers
        if self._captured is None:
            self.capture()
        captured, source = self._captured or {}, watch.source
        self.forget()
        if listener := watch.listener:
            watch.proof.hear(peers.from_rank_zero(lambda: listener.agrees))
        if not self._evaluates:
            self._note_verdicts(epoch, step)
        buffered = {self.keys.training(name) for name in watch.proof.unverified()}

        def by_key() -> Captured:
            trained = {self.keys.training(name): rows for name, rows in watch.proof.take().items()}
            if isinstance(captured, Exception):
                raise captured
            return {self.keys.own(name): rows for name, rows in captured.items()} | trained

        reports, self._embeddings = agreed_reports(by_key, buffered, self.keys, self.faults)
        extra = source_metrics(source, peers, self._say_once) if source else {}
        return {
            key: replace(
                r,
                epoch=epoch,
                step=step,
                metrics={**r.metrics, **({} if key in buffered else extra)},
            )
            for key, r in reports.items()
        }

    def _settle_baseline(self, source: Source | None) -> None:
        """Measure it again if the route has changed, and publish it."""
        record, baseline = self.record, self._baseline
        if baseline is None:
            return
        self._baseline = baseline if self.watch.awaits_a_step else None
        with self.faults.contained(_CHECKING):
            record.baseline = baseline.settled(record.baseline, source)
        if not record.baseline:
            self._say_once("baseline", _NO_BASELINE)
        elif record.baseline != self._published_baseline:
            self._published_baseline = record.baseline
            scalars = self.unlogged_baseline = scalars_of(record.baseline)
            news: Any = {"baseline": record.baseline, "scalars": scalars}
            self._send(
                Update(step=0, layers=self.keys.all(), grounds=self._grounds(), **news), Scene()
            )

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
        update = Update(
            step=log_step,
            layers=self.keys.all(),
            grounds=self._grounds(),
            stopped=self.record.stop_reason is not None,
            evaluation=self._evaluates,
            scalars=self.scalars() if checked else {},
            settings=self.settings.as_json() if checked and not self._has_checked else None,
            **news,
        )
        self._log_step, self._has_checked = log_step, self._has_checked or checked
        self._send(update, self._scene(), last=last)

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
        return printed.after_a_fit(self._scene(), self.keys.all_judged())

    def _send(self, update: Update, scene: Scene, last: bool = False) -> None:
        with self.faults.contained("Publishing"), preserved_rng(self.runtime.device):
            self._publisher.publish(update, scene, last=last)

    def _tell(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            self.say(printed.as_printed(alert, self.record.alerts))
            if self._writes and self.settings.on_alert:
                with self.faults.contained("on_alert"), preserved_rng(self.runtime.device):
                    self.settings.on_alert(alert)

    def _open(self) -> list[Alert]:
        self.record.layers = self.keys.all()
        return open_alerts(self.record.current_alerts(self.settings.rules))
