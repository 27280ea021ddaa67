"""Where and why a layer was damaged, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

UNKNOWN_CAUSE = "The cause is unknown."
_LOCAL_CAUSES = ("overflow", "dead_units", "batch_norm")


@dataclass(frozen=True)
class Depth:
    """The spread and rank of one module's output on a few held-out samples.

    Attributes:
        module: The module's path in the model.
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
    """Why an episode began, in which module it first shows, and which samples it harmed most.

    Attributes:
        causes: The causes that have evidence, the likeliest first. It may be empty.
        evidence: For each cause, a sentence with its numbers.
        module: The path of the first module, from input to layer, whose output has collapsed.
        samples: The held-out indices of the samples that got worse the most, the worst first.
        classes, groups: The labels and group names that got clearly worse than the rest.
        depth: Each module from the input to the layer, in the order in which they finish.
        layer, epoch, step: The layer's logged name, and the check that was diagnosed.
        remedy: What to change for the likeliest cause.
        safe_rate: If the learning rate is a cause, a peak learning rate to resume with.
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

    @property
    def has_a_place(self) -> bool:
        """Whether the cause lies in one module. Others harm all, so the first says little."""
        return self.module is not None and not set(self.causes[:1]).isdisjoint(_LOCAL_CAUSES)

    @property
    def place(self) -> str:
        return f"It first shows in `{self.module or 'output'}`." if self.has_a_place else ""

    def __str__(self) -> str:
        sentences = [f"Cause: {self.evidence[cause]}." for cause in self.causes[:1]]
        sentences = sentences or [UNKNOWN_CAUSE]
        sentences.append(self.place)
        hit = [*(f"class {c}" for c in self.classes), *(f"group {g}" for g in self.groups)]
        if hit:
            sentences.append(f"Hit worst: {', '.join(hit)}.")
        return " ".join(filter(None, [*sentences, self.remedy]))

    def to_dict(self) -> dict[str, Any]:
        """Return the diagnosis as JSON types."""
        lists = {name: list(v) for name, v in vars(self).items() if isinstance(v, tuple)}
        depth = [asdict(each) for each in self.depth]
        return {**vars(self), **lists, "evidence": dict(self.evidence), "depth": depth}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Diagnosis:
        """Rebuild a diagnosis from the output of `to_dict`."""
        given: dict[str, Any] = {
            name: tuple(v) if isinstance(v, list) else v for name, v in data.items()
        }
        given["depth"] = tuple(Depth(**each) for each in data["depth"])
        return Diagnosis(**given)
