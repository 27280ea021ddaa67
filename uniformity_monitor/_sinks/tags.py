"""A run's verdict as a few keys, which MLflow keeps as tags and Weights & Biases in its summary."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.names import safe_name
from uniformity_monitor._text.tables import snapshot_status
from uniformity_monitor.report import Alert
from uniformity_monitor.rules._status import status_of
from uniformity_monitor.rules._verdict import RunVerdict, worst

_STATUS = "uniformity_monitor.status"
_LAYER_STATUS = "uniformity_monitor.status_of."
_FIRST_ALERT = "uniformity_monitor.first_alert"
_STOP_REASON = "uniformity_monitor.stop_reason"
_STORY = "uniformity_monitor.story"
_SUMMARY = "uniformity_monitor.summary"
_QUALITY = "uniformity_monitor.quality"
_CAUSE = "uniformity_monitor.cause"
_EVALUATION = "uniformity_monitor.evaluation_of."
_ONLY_EVALUATED = "uniformity_monitor.only_evaluated"
_PARAGRAPH_START = "**Embeddings: "
_LONGEST_REASON = 1200
_LONGEST_TAG = 5000


def alert_log(alerts: Sequence[Alert], stop_reason: str | None, story: str) -> str:
    """Return the alerts as text in short lines, since MLflow's viewer does not wrap."""
    entries = [(f"[{alert.severity}] {headline(alert)}", alert.message) for alert in alerts]
    if story:
        entries.append(("[went back]", story))
    if stop_reason:
        entries.append(("[stopped]", stop_reason))
    return "\n\n".join(f"{head}\n{_in_short_lines(body)}" for head, body in entries) or "No alerts."


def _in_short_lines(text: str) -> str:
    return "\n".join(textwrap.fill(line.strip(), 80) for line in text.splitlines())


def headline(alert: Alert) -> str:
    when = moment(alert.epoch, alert.step) if is_from_training(alert) else "an evaluation"
    held_out = f", on the set {alert.held_out!r}" if alert.held_out else ""
    return f"{alert.rule} in {alert.layer} at {when}{held_out}"


def own_tags(update: Update, prefix: str, stop_reason: str | None) -> dict[str, str]:
    """Return the tags that this monitor can set without reading the stored ones."""
    tags: dict[str, str] = {
        _LAYER_STATUS + safe_name(prefix + layer): update.verdict_inputs.status_of(layer)
        for layer in update.layers
    }
    for layer, report in update.reports.items() if update.evaluation else ():
        tags[_EVALUATION + safe_name(prefix + layer)] = snapshot_status(report)
    alerts = update.verdict_inputs.alerts
    first = next((a for a in alerts if status_of(a) in ("warning", "collapsed")), None)
    if first:
        tags[_FIRST_ALERT] = headline(first)
    if lead := next((alert.diagnosis for alert in reversed(alerts) if alert.diagnosis), None):
        tags[_CAUSE] = lead
    if (verdict := update.run_verdict) and verdict.summary:
        tags[_SUMMARY] = verdict.summary
        if (quality := verdict.scored and verdict.scored.quality) and quality.trend:
            tags[_QUALITY] = quality.trend
    if update.story:
        tags[_STORY] = update.story
    if stop_reason:
        tags[_STOP_REASON] = stop_reason
    return {key: value[:_LONGEST_TAG] for key, value in tags.items()}


def logged_status(stored: Mapping[str, str]) -> str | None:
    return stored.get(_STATUS)


def holds_a_fit(stored: Mapping[str, str]) -> bool:
    return _STATUS in stored and _ONLY_EVALUATED not in stored


def tag_changes(
    stored: Mapping[str, str], own: Mapping[str, str], update: Update
) -> dict[str, str | None]:
    """Return the tags to set, or with None to delete, so that they cover all the run's monitors."""
    if update.evaluation and holds_a_fit(stored):
        return {k: v for k, v in own.items() if k.startswith(_EVALUATION) and v != stored.get(k)}
    wanted: dict[str, str | None] = {**stored, **own}
    wanted[_ONLY_EVALUATED] = "true" if update.evaluation else None
    if update.run_verdict:
        wanted[_SUMMARY], wanted[_QUALITY] = own.get(_SUMMARY), own.get(_QUALITY)
    owns_first_alert, owns_stop = _read_ownership(stored, update.layers)
    if update.rewind and owns_first_alert:
        wanted[_FIRST_ALERT], wanted[_CAUSE] = own.get(_FIRST_ALERT), own.get(_CAUSE)
    elif _ONLY_EVALUATED in stored and not update.evaluation:
        wanted[_FIRST_ALERT] = own.get(_FIRST_ALERT)
    elif _FIRST_ALERT in stored:
        wanted[_FIRST_ALERT] = stored[_FIRST_ALERT]
    statuses = [value or "" for key, value in wanted.items() if key.startswith(_LAYER_STATUS)]
    # If this monitor made the stop and no longer has it, the run has been resumed since.
    if _STOP_REASON not in own and (owns_stop or "collapsed" not in statuses):
        wanted[_STOP_REASON] = None
    wanted[_STATUS] = worst(statuses, stopped=bool(wanted.get(_STOP_REASON)))
    return {key: value for key, value in wanted.items() if value != stored.get(key)}


def _read_ownership(stored: Mapping[str, str], layers: Sequence[str]) -> tuple[bool, bool]:
    """Return whether the stored first alert, and the stored stop, are about one of `layers`.

    Another process may have written these tags, and they name their layer only in their text.
    """
    first_alert, stop_reason = stored.get(_FIRST_ALERT, ""), stored.get(_STOP_REASON, "")
    return (
        any(f" in {layer} at " in first_alert for layer in layers),
        any(stops_for(stop_reason, layer) for layer in layers),
    )


def stops_for(stop_reason: str, layer: str) -> bool:
    """Return whether a stop is about the layer. Releases up to 0.3 stored the last two forms."""
    title = stop_reason.partition("\n")[0]
    return any(each in title for each in (f" in `{layer}`", f". {layer}, ", f": {layer}, "))


def description_with_verdict(note: str, tags: Mapping[str, str | None], verdict: RunVerdict) -> str:
    """Return the run's description in Markdown: the user's own text, and then the verdict."""
    status = str(tags[_STATUS])
    elsewhere = [
        k.removeprefix(_LAYER_STATUS)
        for k in tags
        if k.startswith(_LAYER_STATUS) and tags[k] == status
    ]
    why = (
        f"{verdict.cause}. {verdict.reason}"
        if verdict.status == status
        else f"See {', '.join(elsewhere)}."
    )
    reason = tags.get(_STOP_REASON) or ("No alert is open." if status == "healthy" else why)
    reason = " ".join(filter(None, [tags.get(_SUMMARY), tags.get(_STORY), reason]))
    plain = re.sub(r"([\\`*_\[\]<>#|~])", r"\\\1", " ".join(reason.split())[:_LONGEST_REASON])
    ours = f"{_PARAGRAPH_START}{status.replace('_', ' ')}.** {plain}"
    theirs = re.sub(rf"(\n\n)?{re.escape(_PARAGRAPH_START)}.*", "", note)
    return "\n\n".join(filter(None, [theirs, ours])) if len(theirs + ours) < _LONGEST_TAG else note
