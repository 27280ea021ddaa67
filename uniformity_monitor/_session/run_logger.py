"""Tell the console, `on_alert` and the sinks whatever is new in the Record."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uniformity_monitor._core.alert import Alert, without_advice
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.message import Message
from uniformity_monitor._core.position import Position, moment
from uniformity_monitor._core.recovery import Recovery, describe_detours
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._record.record import Record
from uniformity_monitor._session import messages
from uniformity_monitor._session.announcer import Announcer
from uniformity_monitor._session.result import CheckResult
from uniformity_monitor._sinks.base import Embeddings, Rewind, Update, scalars_of
from uniformity_monitor._sinks.notifier import Kind, Notifier
from uniformity_monitor._sinks.publisher import Publisher
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor._sinks.tags import stops_for
from uniformity_monitor.report import Report
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._status import status_of
from uniformity_monitor.rules._verdict import VerdictInputs
from uniformity_monitor.rules._words import subject_of


@dataclass(frozen=True)
class Siblings:
    """A monitor's place among the other monitors of its run."""

    suffix: str = ""
    """What it adds to its layers' names, if an earlier monitor has taken them."""
    names: Container[str] = ()
    """The layers' names that the run's monitors were given, which no further layer may take."""
    others: Callable[[], Sequence[tuple[Record, Sequence[Rule]]]] = tuple
    """Returns each other monitor's record and rules, which count in the run's verdict."""
    prints_verdict: bool = True


class RunLogger:
    """Remembers how much of the record has been sent. Rank 0 alone writes."""

    def __init__(
        self,
        sinks: Sinks,
        record: Record,
        runner: Runner,
        console: Console,
        siblings: Siblings,
        *,
        trains: bool,
    ) -> None:
        self._is_main = runner.peers.rank == 0
        self._publisher = Publisher(sinks if self._is_main else Sinks(), console)
        self._settings, self._device = runner.settings, runner.device
        self._console, self._siblings = console, siblings
        self._announcer = Announcer(console, self._settings)
        to = self._settings.notify if self._is_main and trains else None
        self._notifier = to and Notifier(to, sinks.run_name, console)
        self._has_warned = self._is_eventful = False
        self._last: Position | None = None
        self._last_check: Position | None = None
        self._checks = self._lost_checks = 0
        self._embeddings: Embeddings = {}
        self._unlogged_baseline: dict[str, float] = {}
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
        self._console.say(describe_detours(record.resumes[-1:], ()))
        self._has_warned = any(status_of(each) == "warning" for each in record.alerts)
        self._is_eventful = self._has_warned or bool(record.recoveries)

    def logged_stop(self) -> str | None:
        """Return the stop reason that the log ends on, from an earlier attempt."""
        return self._publisher.logged_stop()

    def write_baseline(self, record: Record) -> None:
        """Send the baseline at step 0, unless it has been sent."""
        if record.baseline and record.baseline != self._sent_baseline:
            baseline = self._sent_baseline = record.baseline
            scalars = self._unlogged_baseline = scalars_of(baseline)
            self._send(self._update(record, 0, baseline=baseline, scalars=scalars), Scene())

    def take_baseline_scalars(self) -> dict[str, float]:
        scalars, self._unlogged_baseline = self._unlogged_baseline, {}
        return scalars

    def tell(self, alerts: Sequence[Alert]) -> None:
        """Pass the alerts to `on_alert`. The console gets them at `flush`, and sinks at a check."""
        self._announcer.add(alerts)
        for alert in alerts:
            self._call_on_alert(alert)
            if status_of(alert) == "warning" and not self._has_warned:
                self._has_warned = True
                self._notify(f"Warning: {subject_of(alert)}. {without_advice(alert)}", "warning")

    def flush(self, record: Record) -> None:
        self._announcer.flush(record)

    def write_check(self, record: Record, result: CheckResult) -> None:
        at, reports = result.at, result.reports
        self._last_check, self._checks = at, self._checks + 1
        if result.traceback:
            self._lost_checks += 1
            if len(record.alerts) > self._sent_alerts:
                self._write(record, at, fault=result.traceback)
            return
        settings = None if self._sent_settings else self._settings.as_json()
        for key, report in reports.items() if settings else ():
            self._console.say_once("small groups", messages.small_groups(key, report))
        self._sent_settings, self._embeddings = True, result.embeddings
        self._write(record, at, reports=reports, scalars=result.scalars, settings=settings)
        self.tell(result.alerts)

    def write_alerts(self, alerts: Sequence[Alert], record: Record, at: Position) -> None:
        """Print alerts that cannot wait for the next check, and send those that the record has."""
        if len(record.alerts) > self._sent_alerts:
            self._write(record, at)
        self.tell(alerts)

    def write_recovery(self, before: Record, record: Record, result: CheckResult) -> None:
        """Announce the record's latest rollback. `result` is of the weights that were put back."""
        recovery, at = record.recoveries[-1], result.at
        if self._last is None:
            self._publisher.begin_with(self._earlier_part(before, ()))
        self._last = self._last_check = at
        self._announcer.say_rollback(record)
        self._write(record, at, recovery=recovery, scalars=result.scalars)
        for alert in result.alerts:
            self._call_on_alert(alert)
        self._notify(f"{recovery.headline} {recovery.change} {recovery.reason}", "warning")

    def write_stop(self, message: Message, record: Record, at: Position) -> None:
        self._announcer.say_stop(message, record)
        self._notify(str(record.stop_reason), "failure")
        self._write(record, self._last or at, stop_reason=record.stop_reason)

    def close(self, record: Record, *, is_interrupted: bool) -> None:
        """Send the last pictures, wait for the sinks, and print the verdict."""
        embeddings, self._embeddings = self._embeddings, {}
        self.flush(record)
        if self._last:
            self._write(record, self._last, is_last=True, embeddings=embeddings)
        with self._console.contained("Publishing"):
            self._notify_of_the_end(record, is_interrupted=is_interrupted)
        self._publisher.close()
        if self._notifier:
            self._notifier.close()
        with self._console.contained("Publishing"):
            if self._last_check and self._siblings.prints_verdict:
                self._console.say(messages.conclusion(self._scene(record), self._last_check))
        if self._lost_checks:
            self._console.say(f"{self._lost_checks} of {self._checks} checks failed.")
        self._last_check, self._checks, self._lost_checks = None, 0, 0

    def _call_on_alert(self, alert: Alert) -> None:
        if self._is_main and self._settings.on_alert:
            with self._console.contained("on_alert"), preserved_rng(self._device):
                self._settings.on_alert(alert)

    def _notify(self, text: str, kind: Kind) -> None:
        if self._notifier:
            self._notifier.send(text, kind)
            self._is_eventful = True

    def _notify_of_the_end(self, record: Record, *, is_interrupted: bool) -> None:
        if self._notifier and self._is_eventful:
            scene, at = self._scene(record), self._last
            when = f" after {moment(at.epoch, at.step)}" if at and not at.is_evaluation else ""
            kinds: dict[str, Kind] = {"healthy": "success", "collapsed": "failure"}
            how = "was interrupted by an error or a signal" if is_interrupted else "has ended"
            kind = "failure" if is_interrupted else kinds.get(scene.verdict.status, "warning")
            self._notify(f"The run {how}{when}. {scene.verdict} {scene.story}", kind)
        self._is_eventful = False

    def _scene(self, record: Record, own: VerdictInputs | None = None) -> Scene:
        """Return the run as pictures and the verdict show it, with the other monitors' alerts."""
        others, own = self._siblings.others(), own or record.verdict_inputs(self._settings.rules)
        stopped = next((r for r in (record, *(r for r, _ in others)) if r.stop_reason), record)
        return Scene(
            record.history,
            record.baseline,
            sum((other.verdict_inputs(rules) for other, rules in others), own),
            stopped.stop_reason,
            describe_detours(record.resumes, record.recoveries),
            stopped.ran_to_end,
        )

    def _write(self, record: Record, at: Position, **news: Any) -> None:
        if self._last is None:
            self._publisher.begin_with(self._earlier_part(record, news.get("reports", {})))
        news |= {
            "new_alerts": record.alerts[self._sent_alerts :],
            "diagnosis": None if record.diagnosis is self._sent_diagnosis else record.diagnosis,
            "rewind": self._rewind,
            "outdated_diagnoses": self._outdated(record, news.get("recovery")),
            "stopped": record.stop_reason is not None,
            "evaluation": at.is_evaluation,
        }
        self._last, self._rewind = at, None
        self.skip(record)
        with self._console.contained("Publishing"):
            update = self._update(record, at.log_step, **news)
            self._send(update, self._scene(record, update.verdict_inputs))

    def _outdated(self, record: Record, recovery: Recovery | None) -> Sequence[str]:
        if recovery:
            return [record.diagnosis.layer] if record.diagnosis else []
        stop = self._rewind and self._rewind.resume.after
        return [key for key in record.layers or () if stop and stops_for(stop, key)]

    def _earlier_part(self, record: Record, new_reports: Container[str]) -> Record:
        """Return what was recorded before the first check of this fit or evaluation."""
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
        own = record.verdict_inputs(self._settings.rules)
        story = describe_detours(record.resumes, record.recoveries)
        layers, given = record.layers or (), self._settings.logged_names
        return Update(
            step=step, layers=layers, given_names=given, verdict_inputs=own, story=story, **news
        )

    def _send(self, update: Update, scene: Scene) -> None:
        with self._console.contained("Publishing"), preserved_rng(self._device):
            self._publisher.publish(update, scene)
