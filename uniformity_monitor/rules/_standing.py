"""Update a layer's open alerts from its latest check, and find the metric that fell."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import BACKBONE, SUPERVISED, is_joint, warns_only
from uniformity_monitor._core.position import is_from_training
from uniformity_monitor.rules._advice import facts_of
from uniformity_monitor.rules._counting import CountingRule, Problem
from uniformity_monitor.rules._descriptions import describe_views
from uniformity_monitor.rules._episodes import Rule, applies_to, open_alerts
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._holds import lagging_batchnorm, one_class
from uniformity_monitor.rules._partial import PartialCollapse
from uniformity_monitor.rules._quality import keeps_pretrained_quality
from uniformity_monitor.rules._readings import (
    QUALITIES,
    are_views_unrelated,
    followed_values,
    is_point,
    looks_collapsed,
    sampling_noise,
)
from uniformity_monitor.rules._run_state import advance, run_state
from uniformity_monitor.rules._snapshot import diagnose
from uniformity_monitor.rules._status import NOT_CHECKED, WARMING_UP, status_of
from uniformity_monitor.rules._table import (
    CompleteCollapse,
    Degraded,
    DimensionalCollapse,
    Misalignment,
)
from uniformity_monitor.rules._thresholds import LARGE_CHANGE

_BUILT_IN: Mapping[str, CountingRule] = {
    rule.name: rule
    for rule in (
        CompleteCollapse(),
        DimensionalCollapse(),
        Degraded(),
        Misalignment(),
        PartialCollapse(),
    )
}


def standing_alerts(alerts: Iterable[Alert], histories: Mapping[str, History]) -> list[Alert]:
    """Return the open alerts, and a note on each other layer that cannot be called healthy.

    Notes are derived from the reports, so they are neither published nor stored. A further layer
    can only make the verdict a warning.
    """
    further = {layer for layer, history in histories.items() if _is_further_layer(history)}
    if len(histories) > 1 and not histories.get(BACKBONE, True):
        # Until a step is traced, it is not known whether the model has a backbone.
        further.add(BACKBONE)
    standing = [
        _escalated_if_one_point(alert, histories.get(alert.layer)) for alert in open_alerts(alerts)
    ]
    for layer, history in histories.items():
        if not any(alert.layer == layer for alert in standing) and (
            reason := why_not_healthy(history)
        ):
            rule = WARMING_UP if history else NOT_CHECKED
            standing.append(Alert(layer=layer, rule=rule, severity="warning", message=reason))
    return [
        replace(alert, severity="warning") if alert.layer in further else alert
        for alert in standing
        if alert.layer not in further or status_of(alert) != "cannot_judge"
    ]


def _is_further_layer(history: History) -> bool:
    latest = history[-1] if history else history.baseline
    return latest is not None and warns_only(latest)


def worst_problem(history: History, rule: str) -> Problem | None:
    """Return the worst problem that a built-in rule finds at the latest check, if any."""
    if rule not in _BUILT_IN or not history:
        return None
    return _BUILT_IN[rule].count(history).worst


def would_warn(history: History, report: Measurement, rules: Iterable[Rule]) -> bool:
    """Return whether a default rule, or a built-in one of `rules`, objects to one more report."""
    counting = {*_BUILT_IN.values(), *(rule for rule in rules if isinstance(rule, CountingRule))}
    for rule in counting:
        before = run_state(history, rule.warmup) if history else None
        problems = rule.problems(advance(rule.warmup, before, report, history.baseline))
        if any(problem.begins_a_warning for problem in problems.values()):
            return True
    return False


def last_healthy(reports: Sequence[Measurement], fall: Problem | None) -> Measurement | None:
    """Return the last report that was not collapsed and had the fallen metric near its level."""

    def is_near(report: Measurement) -> bool:
        if fall is None or fall.level is None:
            return True
        value = followed_values(report).get(fall.metric, 0)
        if fall.metric in QUALITIES:
            return value >= fall.level - sampling_noise(report, fall.metric, fall.level)
        return LARGE_CHANGE * value >= fall.level

    return next((r for r in reversed(reports) if is_near(r) and not looks_collapsed(r)), None)


def _escalated_if_one_point(alert: Alert, history: History | None) -> Alert:
    """Count a layer that is one point as collapsed, even while its stop is still pending."""
    is_one_point = history and alert.rule == CompleteCollapse.name and is_point(history[-1])
    if not history or not is_one_point or lagging_batchnorm(run_state(history)):
        return alert
    return replace(alert, severity="critical")


def why_not_healthy(history: History) -> str:
    """Return why a layer without an alert still cannot be called healthy, or "" if it can."""
    if not history:
        return "There has been no check yet."
    if not is_from_training(now := history[-1]):
        return ""
    run = run_state(history)
    if SUPERVISED in now.reference and (hold := one_class(run)):
        return f"There is no stop {hold.text}. Shuffle them, or raise max_samples=."
    rules = [rule for rule in _BUILT_IN.values() if applies_to(rule, now)]
    for problem in (each for rule in rules for each in rule.problems(run).values()):
        if problem.hold and problem.hold.is_in_doubt:
            return f"So far {problem.description}. There is no stop {problem.hold.text}."
    if not is_joint(now) and looks_collapsed(now):
        found = next(finding for _, finding in diagnose(now) if finding.severity == "critical")
        return f"No rule has raised an alert. On its own: {facts_of(found)}"
    if are_views_unrelated(now) and not keeps_pretrained_quality(run):
        return f"Its views have not begun to align: {describe_views(now)}."
    return ""
