"""The `replay` command, which shows when default or changed rules would have stopped a run."""

import dataclasses
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import click

from uniformity_monitor import rules
from uniformity_monitor._core.position import moment, order
from uniformity_monitor.cli._console import BadInput, listing, note, print_table
from uniformity_monitor.cli._runs import load_runs
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._episodes import open_alerts
from uniformity_monitor.rules._status import UNVERIFIED
from uniformity_monitor.rules._verdict import training_reports

History = Mapping[str, Sequence[Report]]


def replay_run(
    run: str,
    *,
    settings: Sequence[str],
    thresholds: Sequence[str],
    without: Sequence[str],
    layer: str | None,
    tracking_uri: str | None,
) -> None:
    """Print the alerts under the given rules, then the stop under these and the default ones."""
    chosen = choose_rules(settings, thresholds, without)
    (loaded,) = load_runs([run], tracking_uri)
    history = loaded.log.history
    if layer is not None:
        loaded.require_layer(layer)
        history = {layer: history[layer]}
    for alert in open_alerts(loaded.log.alerts):
        # An unverified layer is replaced by its training outputs, whose name ends in _train.
        if alert.rule == UNVERIFIED and not alert.layer.endswith("_train") and layer is None:
            note(f"{alert.layer} was unverified, so it is left out, as it was in the run.")
            history = {k: v for k, v in history.items() if k != alert.layer} or history
    for rule in chosen:
        if isinstance(rule, rules.Threshold):
            _require_metric(history, rule.metric)

    changed = bool(settings or thresholds or without)
    alerts = _alerts(history, loaded.log.baseline, chosen)
    click.echo(f"Alerts under {'these settings' if changed else 'the default rules'}:")
    for alert in alerts:
        text = f"{moment(alert.epoch, alert.step)}: {alert}"
        click.echo(textwrap.fill(text, 80, initial_indent="  ", subsequent_indent="    "))
    click.echo("" if alerts else "  none\n")

    last = max((training_reports(reports)[-1] for reports in history.values()), key=_time)
    ending = "stopped" if loaded.log.stop_reason else "not stopped; last checked"
    logged = f"{ending} at {moment(last.epoch, last.step)}"
    rows = [
        ("Verdict:", str(loaded.verdict)),
        ("As logged:", logged if loaded.fitted else "only evaluated"),
        *(("", f"{each.headline} {each.change}") for each in loaded.log.recoveries),
        (
            "Default rules:",
            _stop(
                _alerts(history, loaded.log.baseline, rules.default_rules()) if changed else alerts
            ),
        ),
    ]
    print_table([*rows, ("These settings:", _stop(alerts))] if changed else rows)


def choose_rules(
    settings: Sequence[str], thresholds: Sequence[str], without: Sequence[str]
) -> list[rules.Rule]:
    """Return the default rules with the options' changes."""
    chosen: list[Any] = rules.default_rules()
    names = [rule.name for rule in chosen]
    if unknown := [name for name in without if name not in names]:
        raise BadInput(f"There is no rule {unknown[0]!r}. The rules are {listing(names)}.")
    chosen = [rule for rule in chosen if rule.name not in without]
    try:
        chosen += map(_threshold, dict.fromkeys(thresholds))
        for setting in settings:
            chosen = _changed(chosen, setting)
    except ValueError as error:
        raise BadInput(str(error)) from error
    return chosen


def _threshold(bound: str) -> rules.Threshold:
    match = re.fullmatch(r"\s*(\w+)\s*([<>])([^=]+)", bound)
    if not match:
        raise BadInput(f"--threshold needs a bound such as 'effective_rank<4', not {bound!r}.")
    side = {"below" if match[2] == "<" else "above": _value(match[3])}
    return rules.Threshold(match[1], **side)


def _changed(chosen: Sequence[Any], setting: str) -> list[Any]:
    target, equals, text = setting.partition("=")
    name, _, field = target.strip().rpartition(".")
    matches = [rule for rule in chosen if field in _settings(rule) and name in ("", rule.name)]
    if not equals or not matches:
        known = [f"{r.name}.{f}={v}" for r in chosen for f, v in _settings(r).items()]
        raise BadInput(f"Cannot set {setting!r}. The settings are:\n  " + "\n  ".join(known))
    change = {field: _value(text)}
    return [dataclasses.replace(rule, **change) if rule in matches else rule for rule in chosen]


def _settings(rule: Any) -> dict[str, Any]:
    return {f: v for f, v in dataclasses.asdict(rule).items() if f not in ("name", "metric")}


def _value(text: str) -> Any:
    """Parse a number, or return the text so that the rule can say what is wrong with it."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text.strip()


def _require_metric(history: History, metric: str) -> None:
    known = {
        name: None for reports in history.values() for name in training_reports(reports)[-1].metrics
    }
    if metric not in known:
        raise BadInput(f"The run has no metric {metric!r}. It has {', '.join(known)}.")


def _alerts(
    history: History, baseline: Mapping[str, Report], chosen: Sequence[rules.Rule]
) -> list[Alert]:
    by_layer = (
        rules.replay(training_reports(reports), chosen, layer, baseline=baseline.get(layer))
        for layer, reports in history.items()
    )
    return sorted((alert for alerts in by_layer for alert in alerts), key=_time)


def _time(entry: Report | Alert) -> tuple[int, int]:
    return order(entry.epoch, entry.step)


def _stop(alerts: Sequence[Alert]) -> str:
    first = next((alert for alert in alerts if alert.severity == "critical"), None)
    if first is None:
        return "would not have stopped by the end of the log"
    when = moment(first.epoch, first.step)
    return f"would have stopped at {when}, for {first.rule} in {first.layer}"
