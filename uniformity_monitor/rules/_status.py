"""A layer's alerts in one word, which pictures and dashboards share."""

from collections.abc import Iterable
from typing import Literal

from uniformity_monitor.report import Alert
from uniformity_monitor.rules._episodes import open_alerts

Status = Literal["healthy", "cannot_judge", "warning", "collapsed"]

UNVERIFIED = "unverified"
"""The alert on a layer whose values may not be training's, and are not judged."""

BLIND = "blind"
"""The alert that checks are failing."""

BEST_TO_WORST: tuple[Status, ...] = ("healthy", "cannot_judge", "warning", "collapsed")


def status_of(alert: Alert) -> Status:
    """What one alert says about its layer."""
    if alert.severity == "recovered":
        return "healthy"
    if alert.rule in ("too_few_samples", UNVERIFIED, BLIND):
        return "cannot_judge"
    return "collapsed" if alert.severity == "critical" else "warning"


def worst_open_alert(layer: str, alerts: Iterable[Alert]) -> Alert | None:
    """The alert that decides the layer's status. Of equals, that of the rule that fired first."""
    ongoing = [alert for alert in open_alerts(alerts) if alert.layer == layer]
    return max(ongoing, key=lambda alert: BEST_TO_WORST.index(status_of(alert)), default=None)


def layer_status(layer: str, alerts: Iterable[Alert]) -> Status:
    """The status of `layer` after all of `alerts`."""
    alert = worst_open_alert(layer, alerts)
    return status_of(alert) if alert else "healthy"
