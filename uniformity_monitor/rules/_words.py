"""An alert in the words that people read, which are not the names that programs use."""

from uniformity_monitor._core.alert import Alert, onset_prefix
from uniformity_monitor.rules._status import BLIND, MISWIRED, NOT_CHECKED, UNVERIFIED, WARMING_UP

_PROBLEMS = {
    "complete_collapse": "complete collapse",
    "dimensional_collapse": "dimensional collapse",
    "partial_collapse": "partial collapse",
    "unused_directions": "unused directions",
    "too_few_samples": "too few samples",
    NOT_CHECKED: "no check yet",
    "degraded": "loss of quality",
    "non_finite": "NaN or infinity",
    "repeated_rows": "repeated embeddings",
    MISWIRED: "miswired training",
    BLIND: "failing checks",
    UNVERIFIED: "a mismatch with training",
    WARMING_UP: "too early to tell",
}


def problem_of(alert: Alert) -> str:
    """A rule of the user's own keeps its name."""
    return _PROBLEMS.get(alert.rule, alert.rule)


def subject_of(alert: Alert, quote: str = "") -> str:
    """Return words such as "dimensional collapse in projector"."""
    if alert.rule == MISWIRED:
        return problem_of(alert)
    held_out = f" on the set {alert.held_out!r}" if alert.held_out else ""
    return f"{problem_of(alert)} in {quote}{alert.layer}{quote}{held_out}"


def is_tentative(alert: Alert) -> bool:
    """Return whether the alert is a warning of something that more checks must confirm."""
    text = alert.finding.removeprefix(onset_prefix(alert.since_epoch, alert.since_step))
    return alert.severity == "warning" and text.startswith("Possible ")


def measured_in(alert: Alert) -> str:
    """Return what the alert found, without its diagnosis, onset, title and advice."""
    text = alert.finding.removeprefix(onset_prefix(alert.since_epoch, alert.since_step))
    text = text.removesuffix(f" {alert.advice}")
    title, _, rest = text.partition(": ")
    is_a_title = title.lower().removeprefix("possible ") == problem_of(alert)
    return rest if is_a_title or title.startswith("Non-finite ") else text
