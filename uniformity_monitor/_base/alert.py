"""An alert, as plain data."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A change in a layer's health: an episode began, became critical or ended.

    Attributes:
        layer: The name that the layer is logged under.
        rule: The diagnosis, such as "complete_collapse".
        severity: "warning", "critical" or "recovered". Only a critical alert can stop a run.
        message: What happened, the numbers, since when, and the usual causes.
        epoch, step: The check that raised the alert.
        since_epoch, since_step: The first check of the episode.
    """

    layer: str
    rule: str
    severity: Literal["warning", "critical", "recovered"]
    message: str
    epoch: int | None = None
    step: int | None = None
    since_epoch: int | None = None
    since_step: int | None = None

    def __str__(self) -> str:
        return f"[{self.severity}] {self.layer}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        """The alert as JSON types. `Alert(**data)` is the inverse."""
        return asdict(self)
