"""From reports to alerts, a stop and the logs. It knows no framework."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uniformity_monitor.capture.isolation import preserved_rng
from uniformity_monitor.capture.runtime import Runtime
from uniformity_monitor.console import Faults, say
from uniformity_monitor.probe import Measurement
from uniformity_monitor.record import Record
from uniformity_monitor.report import Alert, is_dated
from uniformity_monitor.rules import TooFewSamples
from uniformity_monitor.rules.engine import open_alerts, restate, review
from uniformity_monitor.settings import Settings
from uniformity_monitor.sinks import jsonl
from uniformity_monitor.sinks.base import Sink, Update
from uniformity_monitor.sinks.publisher import Publisher


class Run:
    """One fit, or one evaluation. All ranks keep the same record, and only rank 0 writes."""

    def __init__(
        self,
        settings: Settings,
        record: Record,
        runtime: Runtime,
        faults: Faults,
        *,
        sinks: Mapping[str, Sink],
        log: Path | None,
        sinks_write_scalars: bool,
    ) -> None:
        self.record = record
        self.keys = {name: name for name in settings.layers}
        """The name that each layer is logged under."""
        self._settings = settings
        self._runtime = runtime
        self._faults = faults
        self._writes = runtime.peers.rank == 0
        self._publisher = Publisher(sinks if self._writes else {}, faults)
        self._log = log.absolute() if log and self._writes else None
        self._log_is_new = self._log is not None and not os.path.exists(self._log)
        self._sinks_write_scalars = sinks_write_scalars
        self._log_step: int | None = None
        self._embeddings: Mapping[str, Any] = {}
        self._causes: list[Alert] | None = None

    def say(self, message: str) -> None:
        if self._writes:
            say(message)

    def add(self, measurement: Measurement, log_step: int) -> None:
        """Record a check, judge it, and tell everyone who should know."""
        reports = {self.keys[name]: report for name, report in measurement.reports.items()}
        self._embeddings = {self.keys[name]: z for name, z in measurement.embeddings.items()}
        first = self._log_step is None
        if first and self._log_is_new and self.record.history:
            # A resumed run often logs to a new folder, where its log should be whole too.
            self._append(self.record.history, self.record.alerts)
        for layer, report in reports.items():
            self.record.add(layer, report)
        # Rank 0 alone judges, so that a rule with a fault cannot split the ranks.
        alerts = self._runtime.peers.from_rank_zero(self._judge)
        self.record.alerts += alerts
        self.record.reprieved, self._causes = False, None
        self._log_step = log_step
        self._append({layer: [report] for layer, report in reports.items()}, alerts)
        for alert in alerts:
            self.say(str(alert))
            if self._writes and self._settings.on_alert:
                with self._faults.contained("on_alert"), preserved_rng(self._runtime.device):
                    self._settings.on_alert(alert)
        self._publish(
            reports=reports,
            new_alerts=alerts,
            scalars=self.scalars() if self._sinks_write_scalars else {},
            settings=self._settings.as_json() if first else None,
        )

    def scalars(self) -> dict[str, float]:
        """The latest check by logged key. Dashboards mangle what is not finite, so it stays out."""
        collapsed = {alert.layer for alert in self._open() if alert.severity == "critical"}
        return {
            f"{layer}/{name}": value
            for layer in self.keys.values()
            for report in self.record.history.get(layer, [])[-1:]
            for name, value in {**report.metrics, "collapsed": float(layer in collapsed)}.items()
            if math.isfinite(value)
        }

    def is_healthy(self) -> bool:
        return all(alert.rule == TooFewSamples().name for alert in self._open())

    def causes_to_stop(self) -> list[Alert]:
        """The alerts that are critical now. A resumed or deferred stop may find a run mending."""
        may_stop = [self.keys[name] for name in self._settings.stop_on_collapse]
        critical = [a for a in self._open() if a.severity == "critical" and a.layer in may_stop]
        if self.record.reprieved or not critical:
            return []
        if self._causes is None:
            self._causes = self._runtime.peers.from_rank_zero(lambda: self._confirmed(critical))
        return self._causes

    def stop(self, causes: list[Alert], log_step: int) -> None:
        reason = self.record.stop_reason = self.record.explain_stop(causes)
        self._log_step = log_step if self._log_step is None else self._log_step
        self.say(reason)
        self._append({}, [], reason)
        self._publish(stop_reason=reason)

    def close(self) -> None:
        if self._log_step is not None:
            self._publish(last=True, embeddings=self._embeddings)
            self._embeddings = {}
        self._publisher.close()

    def _open(self) -> list[Alert]:
        return open_alerts(self._alerts())

    def _alerts(self) -> list[Alert]:
        """The alerts, less those of layers and rules that a resumed run no longer has."""
        layers, rules = self.keys.values(), {rule.name for rule in self._settings.rules}
        return [a for a in self.record.alerts if a.layer in layers and a.rule in rules]

    def _judge(self) -> list[Alert]:
        alerts = []
        for layer in self.keys.values():
            history = self.record.history[layer]
            if not is_dated(history[-1]) and any(map(is_dated, history)):
                # An evaluation after a fit does not reopen or end that fit's episodes.
                continue
            for rule in self._settings.rules:
                with self._faults.contained(f"The rule {rule.name}"):
                    alerts += review(layer, history, self.record.alerts, [rule])
        return alerts

    def _confirmed(self, critical: list[Alert]) -> list[Alert]:
        rules, confirmed = {rule.name: rule for rule in self._settings.rules}, []
        for alert in critical:
            history = list(filter(is_dated, self.record.history[alert.layer]))
            with self._faults.contained(f"The rule {alert.rule}"):
                now = restate(alert, history, rules[alert.rule])
                confirmed += [now] if now and now.severity == "critical" else []
        return confirmed

    def _append(self, history: Any, alerts: list[Alert], stop_reason: str | None = None) -> None:
        if self._log:
            with self._faults.contained("Writing the JSONL log"):
                jsonl.append(self._log, jsonl.log_lines(history, alerts, stop_reason))

    def _publish(self, *, last: bool = False, **news: Any) -> None:
        update = Update(
            step=self._log_step or 0,
            layers=list(self.keys.values()),
            alerts=self._alerts(),
            stopped=self.record.stop_reason is not None,
            **news,
        )
        with self._faults.contained("Publishing"), preserved_rng(self._runtime.device):
            self._publisher.publish(update, self.record.history, last=last)
