"""What a diagnosis compares with, measured beside the baseline."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from uniformity_monitor._diagnose.depth import Profile
from uniformity_monitor._diagnose.victims import Standings
from uniformity_monitor._diagnose.weights import Weights


@dataclass(frozen=True)
class Start:
    weights: Weights | None = None
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    """By held-out set."""
    standings: Mapping[str, Standings] = field(default_factory=dict)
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
