"""Where and why a layer was damaged, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Depth:
    """What one module on the route gives on a few held-out samples.

    Attributes:
        module: Its path.
        spread: 1 minus the mean cosine between its rows, or None if some are not finite.
        rank: Their centred effective rank.
        baseline_spread, baseline_rank: The same before training, if that is known.
    """

    module: str
    spread: float | None
    rank: float
    baseline_spread: float | None = None
    baseline_rank: float | None = None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why an episode began, where it first shows, and what it hit worst.

    Attributes:
        causes: The names of those that were measured, the likeliest first. It may be empty.
        evidence: For each cause, a sentence with its numbers.
        module: The path of the first module on the route that has lost its rows' differences.
        samples: The places in the held-out set of the samples that lost the most, the worst first.
        classes, groups: The labels and the names of those that lost clearly more than the rest.
        depth: Each module on the route, in the order in which they finish.
        layer, epoch, step: The logged name and the check that it is about.
        remedy: What to change for the likeliest cause.
        safe_rate: If the rate is a cause, a peak rate to go on with.
    """

    layer: str
    epoch: int | None = None
    step: int | None = None
    causes: tuple[str, ...] = ()
    evidence: Mapping[str, str] = field(default_factory=dict, hash=False)
    module: str | None = None
    samples: tuple[int, ...] = ()
    classes: tuple[int, ...] = ()
    groups: tuple[str, ...] = ()
    depth: tuple[Depth, ...] = field(default=(), repr=False)
    remedy: str = ""
    safe_rate: float | None = None

    def __str__(self) -> str:
        sentences = [f"Cause: {self.evidence[cause]}." for cause in self.causes[:1]]
        sentences = sentences or ["The cause is unknown."]
        if self.module is not None:
            sentences.append(f"It first shows in `{self.module or 'output'}`.")
        hit = [*(f"class {c}" for c in self.classes), *(f"group {g}" for g in self.groups)]
        if hit:
            sentences.append(f"Hit worst: {', '.join(hit)}.")
        return " ".join(filter(None, [*sentences, self.remedy]))

    def to_dict(self) -> dict[str, Any]:
        """The diagnosis as JSON types."""
        lists = {name: list(v) for name, v in vars(self).items() if isinstance(v, tuple)}
        depth = [asdict(each) for each in self.depth]
        return {**vars(self), **lists, "evidence": dict(self.evidence), "depth": depth}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Diagnosis:
        """The inverse of `to_dict`."""
        given: dict[str, Any] = {
            name: tuple(v) if isinstance(v, list) else v for name, v in data.items()
        }
        given["depth"] = tuple(Depth(**each) for each in data["depth"])
        return Diagnosis(**given)
