"""A run's verdict as a few keys, which MLflow keeps as tags and Weights & Biases in its summary."""

import textwrap
from collections.abc import Mapping, Sequence

from uniformity_monitor._base.moments import moment
from uniformity_monitor._sinks.base import Update
from uniformity_monitor._sinks.names import safe_name
from uniformity_monitor.report import Alert
from uniformity_monitor.rules._status import BEST_TO_WORST, layer_status, status_of

_STATUS = "uniformity_monitor.status"
_LAYER_STATUS = "uniformity_monitor.status_of."
_FIRST_ALERT = "uniformity_monitor.first_alert"
_STOP_REASON = "uniformity_monitor.stop_reason"
_LONGEST_TAG = 5000


def alert_log(alerts: Sequence[Alert], stop_reason: str | None) -> str:
    """In short lines, since MLflow's viewer does not wrap them."""
    entries = [(f"[{alert.severity}] {headline(alert)}", alert.message) for alert in alerts]
    if stop_reason:
        entries.append(("[stopped]", stop_reason))
    return (
        "\n\n".join(f"{head}\n{textwrap.fill(body, 80)}" for head, body in entries) or "No alerts."
    )


def headline(alert: Alert) -> str:
    return f"{alert.rule} in {alert.layer} at {moment(alert.epoch, alert.step)}"


def own_tags(update: Update, prefix: str, stop_reason: str | None) -> dict[str, str]:
    """The tags as far as this monitor knows."""
    tags: dict[str, str] = {
        _LAYER_STATUS + safe_name(prefix + layer): layer_status(layer, update.alerts)
        for layer in update.layers
    }
    first = next((a for a in update.alerts if status_of(a) in ("warning", "collapsed")), None)
    if first:
        tags[_FIRST_ALERT] = headline(first)
    if stop_reason:
        tags[_STOP_REASON] = stop_reason
    return {key: value[:_LONGEST_TAG] for key, value in tags.items()}


def tag_changes(stored: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str | None]:
    """What to set, or with None to delete, so that the run's tags speak for all its monitors."""
    wanted: dict[str, str | None] = {**stored, **own}
    statuses = {value for key, value in wanted.items() if key.startswith(_LAYER_STATUS)}
    wanted[_STATUS] = next((s for s in reversed(BEST_TO_WORST) if s in statuses), "healthy")
    if _FIRST_ALERT in stored:
        wanted[_FIRST_ALERT] = stored[_FIRST_ALERT]
    if _STOP_REASON not in own and wanted[_STATUS] != "collapsed":
        # The run was resumed from before its collapse.
        wanted[_STOP_REASON] = None
    return {key: value for key, value in wanted.items() if value != stored.get(key)}
