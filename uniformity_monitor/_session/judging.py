"""Apply the rules to a record. A rule that raises loses only its own verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from uniformity_monitor._core.alert import advice_in
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.position import Position, order
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._locate.description import why_unverified
from uniformity_monitor._record.record import Record
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Degraded, Rule, UnusedDirections
from uniformity_monitor.rules._counting import CountingRule
from uniformity_monitor.rules._episodes import open_alerts, restate, review
from uniformity_monitor.rules._intact import is_intact
from uniformity_monitor.rules._status import BLIND, MISWIRED, UNVERIFIED, status_of


def new_alerts(
    record: Record, layers: Iterable[str], rules: Sequence[Rule], console: Console
) -> list[Alert]:
    """Return the alerts that each layer's latest report adds to the record."""
    alerts = []
    for layer in layers:
        history = record.history_of(layer)
        if history[-1] is not record.history[layer][-1]:
            # An evaluation after a fit does not reopen or end that fit's episodes.
            continue
        for rule in rules:
            with console.contained(f"The rule {rule.name}"):
                alerts += review(layer, history, record.alerts, [rule])
    return alerts


def still_critical(
    record: Record, critical: Iterable[Alert], rules: Sequence[Rule], console: Console
) -> list[Alert]:
    """Return the alerts that are still critical. A resumed or deferred run may be recovering."""
    by_name, confirmed = {rule.name: rule for rule in rules}, []
    for alert in critical:
        history = record.history_of(alert.layer)
        with console.contained(f"The rule {alert.rule}"):
            now = restate(alert, history, by_name[alert.rule])
            confirmed += [now] if now and now.severity == "critical" else []
    return confirmed


def with_set_name(alert: Alert, plan: Plan) -> Alert:
    """Name the first of several sets, whose keys are the layers' own."""
    layers, held_out = plan.keys.origin(alert.layer)
    is_first_of_several = layers and held_out == FIRST and len(plan.sets) > 1
    return replace(alert, held_out=plan.keys.first_set_name) if is_first_of_several else alert


def bad_check(record: Record, plan: Plan) -> Alert | None:
    """Return an open alert whose latest check was bad, in a layer that may stop the run."""
    rules = plan.settings.rules
    counting = {rule.name: rule for rule in rules if isinstance(rule, CountingRule)}
    for alert in record.open_alerts(rules):
        rule, history = counting.get(alert.rule), record.history_of(alert.layer)
        if (
            alert.layer in plan.keys.stopping
            and rule
            and history
            and rule.count(history).bad_checks
        ):
            return restate(alert, history, rule) or alert
    return None


def warning_about_the_rate(record: Record, plan: Plan) -> Alert | None:
    """Return an open warning that the learning rate explains, in a layer that may stop the run."""
    found = record.diagnosis
    if not (found and found.causes[:1] == ("learning_rate",) and found.layer in plan.keys.stopping):
        return None
    own = (a for a in record.open_alerts(plan.settings.rules) if a.layer == found.layer)
    return next((a for a in own if a.diagnosis and a.rule != MISWIRED), None)


def ended_by(recovery: Recovery, record: Record) -> list[Alert]:
    """Return an alert that ends each episode of the weights that a rollback has undone."""
    target = order(recovery.to_epoch, recovery.to_step)
    message = f"{recovery.headline} {recovery.change}"
    return [
        replace(
            alert,
            severity="recovered",
            message=message,
            epoch=recovery.epoch,
            step=recovery.step,
            diagnosis="",
            advice="",
        )
        for alert in open_alerts(record.alerts)
        if alert.rule not in (BLIND, MISWIRED, UNVERIFIED)
        and (recovery.to_step == 0 or order(alert.epoch, alert.step) > target)
    ]


def _monitor_alerts(
    rule: str,
    problems: Mapping[str, str],
    settled: Iterable[str],
    earlier: Iterable[Alert],
    at: Position,
) -> list[Alert]:
    """Return an alert for each problem of the monitor itself that has begun or ended."""
    ongoing = {alert.layer: alert for alert in open_alerts(earlier) if alert.rule == rule}
    begun = [
        Alert(
            layer=layer,
            rule=rule,
            severity="warning",
            message=text,
            advice=advice_in(text),
            since_epoch=at.epoch,
            since_step=at.step,
        )
        for layer, text in problems.items()
        if layer not in ongoing
    ]
    ended = [
        replace(ongoing[layer], severity="recovered", message=f"It is no longer {rule}.", advice="")
        for layer in settled
        if layer in ongoing and layer not in problems
    ]
    return [replace(alert, epoch=at.epoch, step=at.step) for alert in begun + ended]


def blind_alerts(
    failures: Mapping[str, str], keys: Iterable[str], record: Record, at: Position
) -> list[Alert]:
    """Open a `blind` alert for each key that failed, and end those of the other `keys`."""
    lead = "Checks are failing, so nothing is judged until one succeeds."
    messages = {key: f"{lead} {cause}" for key, cause in failures.items()}
    return _monitor_alerts(BLIND, messages, keys, record.alerts, at)


def unverified_alerts(plan: Plan, record: Record, at: Position) -> list[Alert]:
    """Open or end each layer's `unverified` alert."""
    messages = {plan.keys.of(name): why_unverified(plan, name) for name in plan.unverified}
    traced = [plan.keys.of(name) for name in plan.settings.layers if name in plan.traced.located]
    return _monitor_alerts(UNVERIFIED, messages, traced, record.alerts, at)


def is_healthy(record: Record, plan: Plan) -> bool:
    """Return whether the judged layers have no alert, and show no sign of one to come."""
    # Unverified values stop nothing, but a fall in them is reason enough to keep older weights.
    keys = plan.keys.required({*plan.keys.judged, *record.history.keys() & plan.keys.logged})
    alerts = record.open_alerts(plan.settings.rules)
    # These may stay open for the whole of a usable run, which must get newer checkpoints.
    # `is_intact` is stricter about a loss of quality than a warning of `Degraded` is.
    lasting = UnusedDirections.name, MISWIRED, Degraded.name
    harmful = (a for a in alerts if a.rule not in lasting or a.severity == "critical")
    is_quiet = all(status_of(alert) == "cannot_judge" for alert in harmful)
    return is_quiet and all(is_intact(record.history_of(key)) for key in keys)
