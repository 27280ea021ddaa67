"""Replay the rules on recorded runs, and count how often they are right."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.detection.labels import Label, label
from benchmarks.detection.run import KINDS, Run
from benchmarks.detection.store import Recorded, Recording
from uniformity_monitor import Alert
from uniformity_monitor.rules import default_rules, replay
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._verdict import verdict_inputs


@dataclass(frozen=True)
class Judgement:
    """What the default rules make of one run, beside its outcome."""

    run: Run
    label: Label
    alerts: Sequence[Alert]
    """The alerts on every key, in the order of their steps, as if nothing stopped the run."""
    status: str
    """The verdict after the last check. `miswired` alerts have no part in it."""
    miswired: bool

    @property
    def stop(self) -> Alert | None:
        return next((alert for alert in self.alerts if alert.severity == "critical"), None)

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def warned(self) -> bool:
        return any(alert.severity == "warning" for alert in self.alerts)

    @property
    def green(self) -> bool:
        return not self.stopped and self.status == "healthy"

    @property
    def delay(self) -> int | None:
        """The checks since the fault began, up to and including the stop, if a stop follows it."""
        if self.stop is None or self.stop.step is None or self.stop.step <= self.run.fault_step:
            return None
        return self.stop.step // self.run.check_every - self.run.fault_step // self.run.check_every

    @property
    def error(self) -> str:
        """How the rules misjudged the run, or "" if they did not."""
        if self.label == "good" and (self.stopped or self.warned):
            return "good, but stopped" if self.stopped else "good, but warned"
        if self.label == "lost" and not self.stopped:
            return "lost, but green" if self.green else "lost, but not stopped"
        return ""


@dataclass(frozen=True)
class Tally:
    """The counts over a set of runs. A run may be both warned and stopped."""

    runs: int
    stopped: int
    warned: int
    green: int
    miswired: int
    median_delay: float | None


def judge(recording: Recording, recorded: Recorded) -> Judgement:
    """Replay the default rules on each key of a run. `recorded` must hold its twin."""
    alerts, histories = [], {}
    for key, checks in recording.history.items():
        baseline = recording.baseline[key]
        alerts += replay(checks, default_rules(), key, baseline=baseline)
        histories[key] = Track(checks, baseline).history()
    alerts.sort(key=lambda alert: alert.step or 0)
    status = verdict_inputs(alerts, histories).verdict().status
    return Judgement(recording.run, label(recording, recorded), alerts, status, recording.miswired)


def judge_all(recorded: Recorded) -> list[Judgement]:
    return [judge(recording, recorded) for recording in recorded.values()]


def tally(judgements: Iterable[Judgement], outcome: Label) -> Tally:
    """Count what the rules did to the runs that have this outcome."""
    chosen = [each for each in judgements if each.label == outcome]
    delays = [each.delay for each in chosen if each.delay is not None]
    return Tally(
        runs=len(chosen),
        stopped=sum(each.stopped for each in chosen),
        warned=sum(each.warned for each in chosen),
        green=sum(each.green for each in chosen),
        miswired=sum(each.miswired for each in chosen),
        median_delay=median(delays) if delays else None,
    )


def by_kind(judgements: Sequence[Judgement]) -> dict[str, list[Judgement]]:
    groups = {kind: [each for each in judgements if each.run.kind == kind] for kind in KINDS}
    return {kind: group for kind, group in groups.items() if group}


def misjudged(judgements: Iterable[Judgement]) -> list[Judgement]:
    return sorted((each for each in judgements if each.error), key=lambda each: each.error)
