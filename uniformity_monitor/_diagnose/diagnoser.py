"""Follow training between checks, and find the cause when an alert is raised."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.position import order
from uniformity_monitor._diagnose import causes, depth, worst_affected
from uniformity_monitor._diagnose.evidence import Evidence, Wiring
from uniformity_monitor._diagnose.notes import MOST_STEPS, InputLog, LossLog, Step
from uniformity_monitor._diagnose.probe import SAMPLES, Probe, entry_path
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.start import Start
from uniformity_monitor._record.training import TrainedBatch
from uniformity_monitor._sets.eval_set import NextCheck, Sets
from uniformity_monitor._torch._compat import is_compiled
from uniformity_monitor.rules import UnusedDirections
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._status import MISWIRED, status_of
from uniformity_monitor.rules._verdict import run_verdict

RECORDING_TRAINING = "Taking notes for a diagnosis"


class Diagnoser:
    """Diagnoses alerts. An error loses only its own evidence. Call each method on every rank."""

    def __init__(self, runner: Runner, console: Console) -> None:
        self._runner, self._console = runner, console
        self._losses, self._inputs = LossLog(), InputLog()
        self._recent_steps: list[Step] = []
        self._calls_in_a_step: Counter[str] = Counter()
        self._has_an_open_alert = self._diagnoses_again = False
        self._wiring = Wiring()

    def on_trace(self, trace: Trace) -> None:
        own = (call.path for call in trace.calls if call.site[1] == "forward")
        self._calls_in_a_step = Counter(own)

    def on_batch_start(
        self, batch: Any, next_check: NextCheck | None, plan: Plan, start: Start
    ) -> None:
        """Keep training's inputs just before a check, and for as long as an alert is open.

        A plain loop has no `next_check`, so it keeps inputs only while an alert is open.
        """
        size = plan.batch_size or 1
        is_near = next_check and next_check.batches_left <= min(
            math.ceil(SAMPLES / size), MOST_STEPS
        )
        with self._console.contained(RECORDING_TRAINING):
            if not self._runner.runtime.is_sharded and (is_near or self._has_an_open_alert):
                entry = entry_path(start, self._runner)
                calls = None if next_check else max(self._calls_in_a_step[entry or ""], 1)
                self._inputs.start(self._hookable(entry), calls)
            if next_check and next_check.batches_left * size > plan.settings.max_samples:
                self._losses.compact()
            if next_check:
                self._losses.begin_batch(batch)
                self._inputs.begin_batch(batch)

    def on_batch_end(self, step: int, loss: Any, accumulated: float, peak_rate: float) -> None:
        with self._console.contained(RECORDING_TRAINING):
            self._losses.end_batch(step, loss, accumulated, peak_rate)

    def remove_hooks(self) -> None:
        self._inputs.pause()

    def forget_steps(self) -> None:
        self._recent_steps = []

    def on_rollback(self) -> None:
        self.take_batches()
        self.forget_steps()
        self._has_an_open_alert = self._diagnoses_again = False

    def take_batches(self) -> list[TrainedBatch]:
        """Return this rank's losses since the last check."""
        self._recent_steps = self._inputs.take()
        with self._console.contained(RECORDING_TRAINING):
            return self._losses.take()
        return []

    def review(
        self, alerts: list[Alert], plan: Plan, sets: Sets, record: Record, wiring: Wiring
    ) -> tuple[list[Alert], Diagnosis | None]:
        """Return the new alerts and the diagnosis, which is added to the worst layer's alerts."""
        self._wiring = wiring
        # A loss at chance is the only fault in the wiring that comes without a cause.
        at_chance = bool(wiring.at_chance and not wiring.faults)
        problems = problems_among(alerts, with_miswired=at_chance)
        ongoing = open_alerts([*record.open_alerts(plan.settings.rules), *alerts])
        ongoing = problems_among(ongoing, with_miswired=at_chance)
        # A plain loop's inputs are kept only from an episode's first check on.
        subjects = problems or (ongoing if self._diagnoses_again else [])
        is_first_check = bool(problems) and not self._has_an_open_alert
        self._has_an_open_alert = bool(ongoing)
        worst = run_verdict(subjects).alert
        found = self.diagnose(worst, plan, sets, record) if worst else record.diagnosis
        self._diagnoses_again = is_first_check and found is not None and not found.causes
        if not ongoing:
            self.forget_steps()

        def with_diagnosis(alert: Alert) -> Alert:
            if not (found and alert in problems and alert.layer == found.layer):
                return alert
            return replace(alert, diagnosis=str(found), message=f"{found} {alert.message}")

        return list(map(with_diagnosis, alerts)), found

    def diagnose(self, alert: Alert, plan: Plan, sets: Sets, record: Record) -> Diagnosis | None:
        """Return the likely causes of an alert, or None if looking for them fails."""
        earlier, problems = (
            record.diagnosis,
            problems_among(record.open_alerts(plan.settings.rules)),
        )
        onsets = (order(each.since_epoch, each.since_step) for each in problems)
        is_same_episode = earlier and any(at <= order(earlier.epoch, earlier.step) for at in onsets)
        probe = Probe(plan, self._runner, sets, self._console)
        with self._console.contained("A diagnosis"):
            evidence, samples = probe.gather(alert, record, self._recent_steps)
            evidence = replace(evidence, wiring=self._wiring)
            known = earlier if is_same_episode else None
            own = _diagnosis(alert, record, evidence, known, samples)
            return self._runner.peers.from_rank_zero(lambda: own)
        return None

    def _hookable(self, path: str | None) -> nn.Module | None:
        """Return the module, or None if adding and removing a hook would cause a recompile."""
        if path is None or not self._runner.runtime.is_traceable:
            return None
        module = self._runner.modules[path]
        return None if is_compiled(module) or is_compiled(self._runner.model) else module


def _diagnosis(
    alert: Alert,
    record: Record,
    evidence: Evidence,
    known: Diagnosis | None,
    samples: tuple[int, ...],
) -> Diagnosis:
    key = alert.layer
    checks, baseline = record.history_of(key), record.baseline.get(key)
    # Non-finite weights are found between checks too.
    is_measured = checks and order(checks[-1].epoch, checks[-1].step) >= order(
        alert.epoch, alert.step
    )
    now = checks[-1] if is_measured else None
    at = now or alert
    found = causes.causes_in(evidence, known.evidence if known else {})
    # A warm-up goes on rising after it has broken the run.
    rates = causes.safe_rate(evidence), known.safe_rate if known else None
    return Diagnosis(
        layer=key,
        epoch=at.epoch,
        step=at.step,
        causes=tuple(found),
        evidence=found,
        module=depth.first_damaged(evidence.depth),
        samples=samples,
        classes=worst_affected.worst_classes(now, baseline) if now else (),
        groups=worst_affected.worst_groups(now, baseline) if now else (),
        depth=evidence.depth,
        remedy=next((causes.remedy_for(name, evidence) for name in found), ""),
        safe_rate=min(filter(None, rates), default=None) if "learning_rate" in found else None,
    )


def problems_among(alerts: Sequence[Alert], *, with_miswired: bool = False) -> list[Alert]:
    """Return the alerts that have a cause to look for. Unused directions are no sudden fault."""
    raised = (alert for alert in alerts if status_of(alert) in ("warning", "collapsed"))
    skipped = [UnusedDirections.name, *([] if with_miswired else [MISWIRED])]
    return [alert for alert in raised if alert.rule not in skipped]
