"""History in, Alerts out. Pure, so that a run can be replayed under other rules."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from uniformity_monitor.report import Alert, Report, Severity, moment


@dataclass(frozen=True)
class Finding:
    """What a rule sees at the latest check.

    Attributes:
        severity: "warning", or "critical" if the run may be stopped for it.
        message: What happened, with the numbers and the usual causes.
        checks: How many of the latest checks the trouble has lasted.
    """

    severity: Literal["warning", "critical"]
    message: str
    checks: int = 1


@runtime_checkable
class Rule(Protocol):
    """A named, pure function from one layer's reports, oldest first, to a Finding or None."""

    @property
    def name(self) -> str: ...

    def __call__(self, history: Sequence[Report]) -> Finding | None: ...


def open_alerts(alerts: Iterable[Alert]) -> list[Alert]:
    """The latest alert of each episode that has not ended."""
    latest = {(alert.layer, alert.rule): alert for alert in alerts}
    return [alert for alert in latest.values() if alert.severity != "recovered"]


def review(
    layer: str, history: Sequence[Report], earlier: Iterable[Alert], rules: Iterable[Rule]
) -> list[Alert]:
    """The alerts that the last report of `history` adds to the `earlier` ones."""
    ongoing = {alert.rule: alert for alert in open_alerts(earlier) if alert.layer == layer}
    now = history[-1]
    alerts = []
    for rule in rules:
        finding, episode = rule(history), ongoing.get(rule.name)
        severity: Severity
        if finding and (not episode or (episode.severity, finding.severity) == _ESCALATION):
            first = history[-min(max(finding.checks, 1), len(history))]
            since = first.epoch, first.step
            severity, message = finding.severity, f"Since {moment(*since)}: {finding.message}"
        elif episode and not finding:
            since = episode.since_epoch, episode.since_step
            severity = "recovered"
            message = f"Recovered at {moment(now.epoch, now.step)} from {rule.name}."
        else:
            continue
        alerts.append(
            Alert(
                layer=layer,
                rule=rule.name,
                severity=severity,
                message=message,
                epoch=now.epoch,
                step=now.step,
                since_epoch=since[0],
                since_step=since[1],
            )
        )
    return alerts


_ESCALATION = ("warning", "critical")
