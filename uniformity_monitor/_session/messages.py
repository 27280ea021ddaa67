"""How alerts and verdicts are worded on the console."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from uniformity_monitor._core.alert import without_advice
from uniformity_monitor._core.metric_table import METRICS, directions_used, warns_only
from uniformity_monitor._core.parts import FEWEST_IN_A_GROUP
from uniformity_monitor._core.position import (
    Position,
    is_from_training,
    moment,
    order,
)
from uniformity_monitor._record.record import Record
from uniformity_monitor._session.result import CheckResult
from uniformity_monitor._settings import Settings
from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import Rule, UnusedDirections
from uniformity_monitor.rules._counting import CountingRule
from uniformity_monitor.rules._history import is_undone
from uniformity_monitor.rules._standing import last_healthy, worst_problem
from uniformity_monitor.rules._status import MISWIRED, status_of
from uniformity_monitor.rules._verdict import has_a_fit, training_reports

ResumeCommand = Callable[[str | None, float | None], str]
"""A function from the healthy checkpoint's path and a safe learning rate to a line of code."""


def console_text(alert: Alert, record: Record) -> str:
    """Return the alert's text, without its advice if that is a repeat or a cause was found."""
    earlier = takewhile(lambda other: other is not alert, record.alerts)
    # Unused directions come with any fall in rank, whose alert has given advice already.
    is_minor = alert.rule == UnusedDirections.name
    told = any(other.advice == alert.advice or (is_minor and other.advice) for other in earlier)
    found = record.diagnosis
    is_diagnosed = found and (
        alert.diagnosis or (found.epoch, found.step) == (alert.epoch, alert.step)
    )
    has_a_cause = is_diagnosed and found and found.causes
    return str(replace(alert, message=without_advice(alert)) if told or has_a_cause else alert)


def counts_of_bad_checks(record: Record, rules: Sequence[Rule], result: CheckResult) -> list[str]:
    """Return a line for each earlier warning that this check has brought nearer to a stop."""
    counting = {rule.name: rule for rule in rules if isinstance(rule, CountingRule)}
    lines = []
    for alert in record.open_alerts(rules):
        rule, report = counting.get(alert.rule), result.reports.get(alert.layer)
        is_waiting = alert.severity == "warning" and alert not in result.alerts
        if rule and report and is_waiting and is_from_training(report) and not warns_only(report):
            bad = rule.count(record.history_of(alert.layer)).bad_checks
            count = f"{alert.layer}, {alert.rule}: bad check {bad} of {rule.patience}."
            lines += [count] * (0 < bad < rule.patience)
    return lines


def small_groups(layer: str, report: Report) -> str:
    """Return a note on the groups that are too small to be judged, or "" if there are none."""
    small = [group.name for group in report.groups if group.spread is None]
    if not small:
        return ""
    return (
        f"{len(small)} of the {len(report.groups)} groups in {layer}, such as {small[0]!r}, have "
        f"under {FEWEST_IN_A_GROUP} usable samples, and are not judged. Hold out more of them, or "
        "raise max_samples=."
    )


def wrong_direction_note(key: str, reader: str, remedy: str, *, seeks_highest: bool) -> str:
    """Return a note if `reader` optimises a logged metric in the wrong direction, or else ""."""
    info = METRICS.get(key.rpartition("/")[2])
    if info is None or info.better != ("lower" if seeks_highest else "higher"):
        return ""
    sought = "highest" if seeks_highest else "lowest"
    return f"{reader} seeks the {sought} {key}, though {info.better} is better. Set {remedy}."


def why_it_stops(
    record: Record, causes: Sequence[Alert], ongoing: Sequence[Alert], resume_command: ResumeCommand
) -> str:
    """Return the stop reason: the diagnosis, alerts, last healthy check and how to resume."""
    layer, history = causes[0].layer, record.history_of(causes[0].layer)
    judged = (a for a in ongoing if status_of(a) != "cannot_judge" and a.rule != MISWIRED)
    problems = [*causes, *judged]
    onset = min(order(alert.since_epoch, alert.since_step) for alert in problems)
    reports = (r for r in training_reports(record.history[layer]) if not is_undone(r))
    before = [r for r in reports if order(r.epoch, r.step) < onset]
    fall = worst_problem(history, causes[0].rule)
    sentences = [f"Stopped at {moment(history[-1].epoch, history[-1].step)}."]
    sentences += [str(record.diagnosis)] if record.diagnosis else []
    sentences += [f"Critical: {a.layer}, {a.rule}. {without_advice(a)}" for a in causes]
    if directions := directions_used(history[-1]):
        sentences.append(f"{layer} {directions}.")
    if last := last_healthy(before, fall):
        sentences.append(f"The last healthy check was at {moment(last.epoch, last.step)}.")
        if fall and fall.metric in last.metrics:
            sentences.append(
                f"Its {METRICS[fall.metric].label} was {last.metrics[fall.metric]:.3g}."
            )
    elif layer in record.baseline and not before:
        sentences.append("The trouble began before the first check, so go back to the start.")
    else:
        sentences.append("No check was healthy.")
    kept = record.saved
    is_late = kept and (not last or order(kept.epoch, kept.step) > order(last.epoch, last.step))
    return " ".join(
        [*sentences, *what_next(record, resume_command, is_after_the_onset=bool(is_late))]
    )


def what_next(
    record: Record, resume_command: ResumeCommand, *, is_after_the_onset: bool = False
) -> list[str]:
    """Return sentences about the healthy checkpoint, ending with the line of code to run."""
    rate, kept = record.diagnosis.safe_rate if record.diagnosis else None, record.saved
    if kept is None or not kept.is_intact():
        lower = f" at a learning rate of {rate:g}" if rate else ""
        lead = f"Start again{lower}, and keep a checkpoint to resume from:"
        return [lead, resume_command(None, rate)]
    is_late = is_after_the_onset and kept.step != 0
    return [
        f"The checkpoint of {moment(kept.epoch, kept.step)} is kept at {kept.path} "
        "(monitor.healthy_checkpoint).",
        *["It is from before the first warning, but after the onset."] * is_late,
        "Before you save the model, put those weights back with monitor.restore(model).",
        "To resume at a lower learning rate:" if rate else "Fix the cause, and then resume with:",
        resume_command(kept.path, rate),
    ]


def conclusion(scene: Scene, last_check: Position) -> str:
    """Return the closing line. After a fit, an evaluation has none, since the verdict stands."""
    if not last_check.is_evaluation:
        return f"Verdict: {scene.verdict} {scene.story}".rstrip()
    return "" if has_a_fit(scene.history) else f"Evaluation: {scene.verdict}"


def why_it_broke(record: Record, alert: Alert, resume_command: ResumeCommand) -> str:
    """Return the stop reason for non-finite weights that `recover=` has not rolled back."""
    sentences = [f"Stopped at {moment(alert.epoch, alert.step)}."]
    sentences += [str(record.diagnosis)] if record.diagnosis else []
    sentences.append(f"Critical: {alert.layer}, {alert.rule}. {alert.message}")
    return " ".join([*sentences, *what_next(record, resume_command)])


def with_refusal(stop_reason: str, why: str) -> str:
    """Say why there is no rollback, early on, since a stop reason ends with a line of code."""
    first, _, rest = stop_reason.partition(". ")
    return f"{first}. There is no rollback, since {why}. {rest}"


def why_it_ended(record: Record, finding: str, at: Position, resume_command: ResumeCommand) -> str:
    """Return the `stop_reason` of a fit that ran to its end with non-finite weights."""
    when = "" if at.is_evaluation else f" at {moment(at.epoch, at.step)}"
    sentences = [f"Ended{when} with non-finite weights.", finding]
    return " ".join([*sentences, *what_next(record, resume_command)])


def too_few_checks(checks: float, settings: Settings) -> str:
    """Return a note if a run with this many checks could never be stopped, or else ""."""
    needed = max((getattr(rule, "patience", 1) for rule in settings.rules), default=0)
    if not settings.stop_on_collapse or checks >= needed + 1:
        return ""
    return (
        f"This run has too few checks to be stopped before its end: {math.floor(checks)}, "
        f'and a stop comes after {needed} bad ones. Set every_n_steps="auto".'
    )
