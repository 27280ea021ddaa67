"""What a diagnosis compares with, measured beside the baseline."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

SampleScores = dict[int, int]
"""By a sample's place, how well it is told from the others, in tenths of a natural logarithm."""


@dataclass(frozen=True)
class Point:
    """One call of a module."""

    module: str
    route: int
    turn: int
    """How many calls of the module come before it on the route. Below 0 it is a layer itself."""
    spread: float | None
    """None if some row is not finite."""
    rank: float
    dead: float
    """The share of its units, or of those that it is given, that are zero for every sample."""
    is_half: bool

    @property
    def call(self) -> tuple[str, int, int]:
        return self.module, self.route, self.turn


@dataclass(frozen=True)
class Profile:
    points: tuple[Point, ...] = ()
    """In the order in which the calls end, and after each route its layers."""
    entry: str | None = None
    """The first module with weights that the first route calls."""

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Profile":
        return Profile(tuple(Point(**each) for each in data["points"]), data["entry"])


@dataclass(frozen=True)
class Weights:
    norm: float | None
    """None if some are not finite."""
    count: int
    are_adapters: bool = False
    """Whether they are a small part of a model that is otherwise frozen."""

    @property
    def typical(self) -> float:
        """Their root mean square."""
        return (self.norm or 0) / math.sqrt(self.count)


@dataclass(frozen=True)
class Start:
    weights: Weights | None = None
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    """By held-out set."""
    standings: Mapping[str, SampleScores] = field(default_factory=dict)
    """By logged name."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights and asdict(self.weights),
            "profiles": {
                key: {"entry": each.entry, "points": [dict(vars(p)) for p in each.points]}
                for key, each in self.profiles.items()
            },
            # JSON has no numbers for keys.
            "standings": {k: [list(own), list(own.values())] for k, own in self.standings.items()},
        }

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Start":
        return Start(
            data["weights"] and Weights(**data["weights"]),
            {key: Profile.from_dict(each) for key, each in data["profiles"].items()},
            {key: dict(zip(*own, strict=True)) for key, own in data["standings"].items()},
        )
