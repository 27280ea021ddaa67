"""An alert, as plain data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from uniformity_monitor._core.position import moment

_STORED_ADVICE_MARKERS = (" To check: ", " Likely causes: ")
"""Where the advice begins in a stored message. No stored format has a field for the advice."""


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A change in a layer's health: an episode began, became critical or ended.

    Attributes:
        layer: The name that the layer is logged under.
        rule: What is wrong, such as "complete_collapse".
        severity: "warning", "critical" or "recovered". Only a critical alert can stop a run.
        message: The diagnosis, and then what happened, with the numbers and since when.
        epoch, step: The check that raised the alert.
        since_epoch, since_step: The first check of the episode.
        diagnosis: The start of the message, which a monitor adds to what the rule found. Equality
            ignores it, so an alert equals its replay.
        advice: The end of the message, which says what to check. It may be empty.
        held_out: The name of the held-out set, if there are several and `layer` does not say it.
    """

    layer: str
    rule: str
    severity: Literal["warning", "critical", "recovered"]
    message: str = field(compare=False)
    epoch: int | None = None
    step: int | None = None
    since_epoch: int | None = None
    since_step: int | None = None
    diagnosis: str = field(default="", compare=False, repr=False)
    advice: str = field(default="", compare=False, repr=False)
    held_out: str = field(default="", compare=False, repr=False)
    finding: str = field(init=False, repr=False)
    """The message without the diagnosis."""

    def __post_init__(self) -> None:
        lead = f"{self.diagnosis} " if self.diagnosis else ""
        object.__setattr__(self, "finding", self.message.removeprefix(lead))

    def __str__(self) -> str:
        return f"[{self.severity}] {self.layer}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        """Return the alert as JSON types. `Alert(**data)` gives an equal alert."""
        data = asdict(self)
        del data["finding"], data["advice"]
        return {k: v for k, v in data.items() if v or k not in ("diagnosis", "held_out")}


def read_alert(data: Mapping[str, Any]) -> Alert:
    """Return the alert that a log or a checkpoint holds, with its `advice` field filled in."""
    return Alert(**data, advice=advice_in(str(data["message"])))


def advice_in(message: str) -> str:
    """Return the end of a message that says what to check, or "" if it has none."""
    facts = message
    for marker in _STORED_ADVICE_MARKERS:
        facts = facts.partition(marker)[0]
    return message[len(facts) :].lstrip()


def onset_prefix(since_epoch: int | None, since_step: int | None) -> str:
    """Return the words that begin a rule's alert, or "" if the episode's start is unknown."""
    if (since_epoch, since_step) == (None, None):
        return ""
    return f"Since {moment(since_epoch, since_step)}: "


def without_onset(alert: Alert) -> str:
    """Return the alert's message without its advice and without the start of its episode."""
    finding = alert.finding.removeprefix(onset_prefix(alert.since_epoch, alert.since_step))
    return f"{alert.diagnosis} {finding}".lstrip().removesuffix(f" {alert.advice}")


def without_advice(alert: Alert) -> str:
    """Return the alert's message without its advice."""
    return alert.message.removesuffix(f" {alert.advice}")
