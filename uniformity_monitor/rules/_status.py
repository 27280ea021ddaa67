"""A layer's status in one word, which pictures and dashboards share."""

from typing import Literal

from uniformity_monitor._core.alert import Alert

Status = Literal["healthy", "cannot_judge", "warning", "collapsed"]

UNVERIFIED = "unverified"
"""The alert on a layer whose embeddings may differ from training's, and are not judged."""

BLIND = "blind"
"""The alert that checks are failing."""

MISWIRED = "miswired"
"""The alert that training is not set up to learn what it should. It stops no run."""
NOT_CHECKED, WARMING_UP = "not_checked", "warming_up"
"""Notes, never raised as alerts, on a layer that cannot be called healthy yet."""

BEST_TO_WORST: tuple[Status, ...] = ("healthy", "cannot_judge", "warning", "collapsed")


def status_of(alert: Alert) -> Status:
    """Return the status that one alert gives its layer."""
    if alert.severity == "recovered":
        return "healthy"
    if alert.rule in ("too_few_samples", UNVERIFIED, BLIND, NOT_CHECKED, WARMING_UP):
        return "cannot_judge"
    return "collapsed" if alert.severity == "critical" else "warning"
