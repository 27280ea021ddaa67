"""An alert, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal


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
            leaves it out, so an alert equals its replay.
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
    finding: str = field(init=False, repr=False)
    """The rest of the message."""

    def __post_init__(self) -> None:
        lead = f"{self.diagnosis} " if self.diagnosis else ""
        object.__setattr__(self, "finding", self.message.removeprefix(lead))

    def __str__(self) -> str:
        return f"[{self.severity}] {self.layer}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        """The alert as JSON types. `Alert(**data)` is the inverse."""
        left_out = ("finding",) if self.diagnosis else ("finding", "diagnosis")
        return {name: value for name, value in asdict(self).items() if name not in left_out}
