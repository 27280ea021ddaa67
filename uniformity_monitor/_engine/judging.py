"""Put a record before the rules. A rule that raises loses only its own verdict."""

from collections.abc import Iterable, Sequence

from uniformity_monitor._base.console import Faults
from uniformity_monitor._base.moments import is_dated
from uniformity_monitor._engine.record import Record
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule
from uniformity_monitor.rules._episodes import restate, review


def new_alerts(
    record: Record, layers: Iterable[str], rules: Sequence[Rule], faults: Faults
) -> list[Alert]:
    """What the latest report of each layer adds to the record's alerts."""
    alerts = []
    for layer in layers:
        history = record.history[layer]
        if not is_dated(history[-1]) and any(map(is_dated, history)):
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
        history = list(filter(is_dated, record.history[alert.layer]))
        with faults.contained(f"The rule {alert.rule}"):
            now = restate(alert, history, by_name[alert.rule])
            confirmed += [now] if now and now.severity == "critical" else []
    return confirmed
