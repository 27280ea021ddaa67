"""How alerts and verdicts are worded on the console."""

import math
import re
from collections.abc import Container, Sequence

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.diagnosis import UNKNOWN_CAUSE, Diagnosis
from uniformity_monitor._core.message import Message, sentence, sentences
from uniformity_monitor._core.metric_table import METRICS, warns_only
from uniformity_monitor._core.parts import FEWEST_IN_A_GROUP
from uniformity_monitor._core.position import Position, is_from_training, moment
from uniformity_monitor._record.record import Record
from uniformity_monitor._settings import Settings
from uniformity_monitor._sinks.scenes import Scene
from uniformity_monitor._wiring.fault import listed
from uniformity_monitor.report import Report
from uniformity_monitor.rules._status import (
    MISWIRED,
    NOT_CHECKED,
    UNVERIFIED,
    WARMING_UP,
    status_of,
)
from uniformity_monitor.rules._verdict import has_a_fit, weight_of
from uniformity_monitor.rules._words import is_tentative, measured_in, subject_of

_CAUSES = {
    "batch_norm": "BatchNorm's statistics",
    "overflow": "an overflow of float16",
    "optimizer": "the optimiser's set-up",
    "teacher": "the teacher's update",
}
_UNSCORED = "Quality was not measured, since that needs labels or a second view."
_COUNT = re.compile(r" This is bad check \d+ of (\d+)\.")


def further_layers(record: Record) -> set[str]:
    return {key for key, report in record.latest().items() if warns_only(report)}


def worst_first(alerts: Sequence[Alert], further: Container[str]) -> list[Alert]:
    raised = [each for each in alerts if each.severity != "recovered"]
    return sorted(raised, key=lambda a: (a.layer not in further, *weight_of(a)), reverse=True)


def diagnosis_of(alerts: Sequence[Alert], record: Record) -> Diagnosis | None:
    """Return the record's diagnosis, if it was made for one of these alerts."""
    found = record.diagnosis
    return found if found and any(each.diagnosis == str(found) for each in alerts) else None


def for_alerts(
    alerts: Sequence[Alert],
    diagnosis: Diagnosis | None,
    further: Container[str],
    settings: Settings,
) -> Message:
    """Word the alerts of one check or step, the worst first, that no stop follows."""
    lead, is_critical = alerts[0], alerts[0].severity == "critical"
    when = f" at {moment(lead.epoch, lead.step)}" if is_from_training(lead) else ""
    doubt = "possible " * is_tentative(lead)
    title = f"{'Collapsed' if is_critical else 'Warning'}{when}: {doubt}{subject_of(lead, '`')}."
    # An alert on the wiring or on the monitor has no other place where its text is printed.
    told = [a for a in alerts if a is lead or a.rule == MISWIRED or status_of(a) == "cannot_judge"]
    facts = dict.fromkeys(sentence(_facts(each)) for each in told)
    what = sentences(
        *facts, also([a for a in alerts if a not in told and a.layer not in further], lead)
    )
    reason = why(diagnosis) if diagnosis else lead.diagnosis
    to_do = sentences(remedy_for(lead, diagnosis), _what_follows(lead, further, settings))
    return Message(title, [("What", what), ("Why", reason), ("Next", to_do)])


def for_ended(over: Sequence[Alert], ending: Alert) -> str:
    subjects = " or ".join(dict.fromkeys(subject_of(each, "`") for each in over))
    return f"RECOVERED at {moment(ending.epoch, ending.step)}: no sign of {subjects} remains."


def for_rollback(record: Record, alerts: Sequence[Alert], settings: Settings) -> Message:
    recovery = record.recoveries[-1]
    own = (each for each in alerts if (each.layer, each.rule) == (recovery.layer, recovery.rule))
    alert = next(own, None)
    title = recovery.headline
    title = f"{title.removesuffix('.')}: {subject_of(alert, '`')}." if alert else title
    what = _facts(alert) if alert else ""
    count = f"This was rollback {len(record.recoveries)} of at most {settings.recover}."
    lines = [
        ("What", sentence(what)),
        ("Why", why(record.diagnosis) if recovery.cause else ""),
        ("Next", sentences(recovery.change, count, "Training goes on.")),
    ]
    return Message(title, lines)


def why(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None or not diagnosis.causes:
        return UNKNOWN_CAUSE
    return sentences(sentence(diagnosis.evidence[diagnosis.causes[0]]), diagnosis.place)


def why_again(diagnosis: Diagnosis, when: str) -> str:
    cause = diagnosis.causes[0]
    name = _CAUSES.get(cause, f"the {cause.replace('_', ' ')}")
    return sentence(f"{name}, as described at {when}")


def remedy_for(alert: Alert, diagnosis: Diagnosis | None) -> str:
    if diagnosis and diagnosis.remedy:
        return diagnosis.remedy
    return "" if alert.diagnosis and not diagnosis else alert.advice.replace("To check: ", "Check ")


def also(alerts: Sequence[Alert], lead: Alert) -> str:
    """Return a sentence that names the other layers that have alerts, the first few by name."""
    others = [f"`{key}`" for key in dict.fromkeys(a.layer for a in alerts) if key != lead.layer]
    return f"It also shows in {listed(others)}." if others else ""


def _facts(alert: Alert) -> str:
    """Return what the alert found, less what the title and the next step already say."""
    text = _COUNT.sub("", measured_in(alert))
    return text.removeprefix("Training is miswired.").strip().removeprefix("Also, ")


def _what_follows(alert: Alert, further: Container[str], settings: Settings) -> str:
    count = _COUNT.search(alert.finding)
    if not (count or alert.severity == "critical") or alert.layer in further:
        return "Training goes on."
    if not settings.stop_on_collapse:
        return "Training goes on, since stop_on_collapse is off."
    if count is None:
        return "Training goes on, since this layer may not stop it, or not yet."
    return (
        f"{count[1]} such checks in a row {'roll it back' if settings.recover else 'stop the run'}."
    )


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


def conclusion(scene: Scene, last_check: Position) -> str:
    """Return the closing message. A stop is its own, and after a fit an evaluation has none."""
    verdict = scene.verdict
    if verdict.stop_reason or (last_check.is_evaluation and has_a_fit(scene.history)):
        return ""
    alert, standing = verdict.alert, scene.verdict_inputs.standing
    # The console has printed every other alert.
    is_a_note = alert and (alert.rule in (NOT_CHECKED, WARMING_UP) or last_check.is_evaluation)
    is_miswired = any(each.rule == MISWIRED and each is not alert for each in standing)
    lacks_pairs = verdict.scored is None and all(each.rule != UNVERIFIED for each in standing)
    lines = [
        (
            "What",
            measured_in(alert) if alert and is_a_note and verdict.status == "cannot_judge" else "",
        ),
        ("Result", sentences(verdict.summary, _UNSCORED * lacks_pairs)),
        ("Wiring", "Training is still miswired, as described above." * is_miswired),
        ("Earlier", scene.story),
        ("Next", "print(monitor.explain()) shows the reasons." * (verdict.status != "healthy")),
    ]
    kind = "Evaluation" if last_check.is_evaluation else "Verdict"
    title = (
        "No collapse at the end." if verdict.status == "healthy" and scene.story else verdict.title
    )
    return str(Message(f"{kind}: {title}", lines))


def too_few_checks(checks: float, settings: Settings) -> str:
    """Return a note if a run with this many checks could never be stopped, or else ""."""
    needed = max((getattr(rule, "patience", 1) for rule in settings.rules), default=0)
    if not settings.stop_on_collapse or checks >= needed + 1:
        return ""
    return (
        f"This run has too few checks to be stopped before its end: {math.floor(checks)}, "
        f'and a stop comes after {needed} bad ones. Set every_n_steps="auto".'
    )
