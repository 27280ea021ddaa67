"""The measurements that are taken with the baseline, for a diagnosis to compare with."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

SampleScores = dict[int, int]
"""For each sample index, how distinct the sample is, in tenths of a natural logarithm."""


@dataclass(frozen=True)
class Point:
    """Measurements of the output of one call of a module."""

    module: str
    route: int
    turn: int
    """The number of earlier calls of the module on the route. It is negative for a layer."""
    spread: float | None
    """It is None if some embedding is not finite."""
    rank: float
    dead: float
    """The share of the module's output or input units that are zero for every sample."""
    is_half: bool

    @property
    def call(self) -> tuple[str, int, int]:
        return self.module, self.route, self.turn


@dataclass(frozen=True)
class Profile:
    points: tuple[Point, ...] = ()
    """The calls in the order in which they end. Each route is followed by its layers."""
    entry: str | None = None
    """The first module with weights that the first route calls."""

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Profile":
        return Profile(tuple(Point(**each) for each in data["points"]), data["entry"])


@dataclass(frozen=True)
class Weights:
    norm: float | None
    """It is None if some weights are not finite."""
    count: int
    are_adapters: bool = False
    """Whether the trainable weights are a small part of a model that is otherwise frozen."""

    @property
    def typical(self) -> float:
        """The root mean square of the weights."""
        return (self.norm or 0) / math.sqrt(self.count)


@dataclass(frozen=True)
class Start:
    weights: Weights | None = None
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    """The profile of each held-out set."""
    standings: Mapping[str, SampleScores] = field(default_factory=dict)
    """The samples' scores for each logged key."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights and asdict(self.weights),
            "profiles": {
                key: {"entry": each.entry, "points": [dict(vars(p)) for p in each.points]}
                for key, each in self.profiles.items()
            },
            # JSON keys cannot be numbers.
            "standings": {k: [list(own), list(own.values())] for k, own in self.standings.items()},
        }

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Start":
        return Start(
            data["weights"] and Weights(**data["weights"]),
            {key: Profile.from_dict(each) for key, each in data["profiles"].items()},
            {key: dict(zip(*own, strict=True)) for key, own in data["standings"].items()},
        )
