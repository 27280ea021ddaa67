"""Put a record before the rules. A rule that raises loses only its own verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from uniformity_monitor._core.console import Faults
from uniformity_monitor._session.record import Record
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._episodes import open_alerts, restate, review


def new_alerts(
    record: Record, layers: Iterable[str], rules: Sequence[Rule], faults: Faults
) -> list[Alert]:
    """What the latest report of each layer adds to the record's alerts."""
    alerts = []
    for layer in layers:
        history = record.history_of(layer)
        if history[-1] is not record.history[layer][-1]:
            # An evaluation after a fit does not reopen or end that fit's episodes.
            continue
        for rule in rules:
            with faults.contained(f"The rule {rule.name}"):
                alerts += review(layer, history, record.alerts, [rule])
    return alerts


def still_critical(
    record: Record, critical: Iterable[Alert], rules: Sequence[Rule], faults: Faults
) -> list[Alert]:
    """These alerts as of the latest check. A resumed or deferred stop may find a run mending."""
    by_name, confirmed = {rule.name: rule for rule in rules}, []
    for alert in critical:
        history = record.history_of(alert.layer)
        with faults.contained(f"The rule {alert.rule}"):
            now = restate(alert, history, by_name[alert.rule])
            confirmed += [now] if now and now.severity == "critical" else []
    return confirmed


def notices(
    rule: str,
    troubles: Mapping[str, str],
    settled: Iterable[str],
    earlier: Iterable[Alert],
    epoch: int | None,
    step: int | None,
) -> list[Alert]:
    """Alerts about the monitor itself: one for each new trouble, and for each that has ended."""
    ongoing = {alert.layer: alert for alert in open_alerts(earlier) if alert.rule == rule}
    begun = [
        Alert(
            layer=layer,
            rule=rule,
            severity="warning",
            message=text,
            since_epoch=epoch,
            since_step=step,
        )
        for layer, text in troubles.items()
        if layer not in ongoing
    ]
    ended = [
        replace(ongoing[layer], severity="recovered", message=f"It is no longer {rule}.")
        for layer in settled
        if layer in ongoing and layer not in troubles
    ]
    return [replace(alert, epoch=epoch, step=step) for alert in begun + ended]


def why_blind(errors: Mapping[str, Exception]) -> dict[str, str]:
    """The message of each layer's `blind` alert."""
    lead = "Checks are failing, so nothing is judged until one succeeds."
    causes = {key: f"{type(error).__name__}: {error}".strip() for key, error in errors.items()}
    return {key: f"{lead} {cause.splitlines()[0][:300]}" for key, cause in causes.items()}
