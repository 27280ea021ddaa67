"""The numbers of one check. Rules judge these, and a Report adds their verdict when it prints."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, field, fields
from typing import Any, TypeVar

from uniformity_monitor._core.parts import Group, Recall
from uniformity_monitor._core.versions import require_version

_FORMAT_VERSION = 1
_Own = TypeVar("_Own", bound="Measurement")


class Values(Mapping[str, float]):
    """A read-only mapping that, unlike MappingProxyType, can be pickled and hashed."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = {name: float(value) for name, value in values.items()}

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values))

    def __repr__(self) -> str:
        return repr(self._values)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The fields of a Report and their JSON form. Report's docstring describes the fields."""

    metrics: Mapping[str, float]
    spectrum: tuple[float, ...] = field(repr=False)
    centred_spectrum: tuple[float, ...] = field(repr=False)
    n_samples: int
    dim: int
    epoch: int | None = None
    step: int | None = None
    reference: Mapping[str, float] = field(default_factory=dict, repr=False)
    spectrum_ranks: tuple[int, ...] = field(default=(), repr=False)
    groups: tuple[Group, ...] = field(default=(), repr=False)
    classes: tuple[Recall, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        ranks = self.spectrum_ranks or range(1, len(self.spectrum) + 1)
        object.__setattr__(self, "metrics", Values(self.metrics))
        object.__setattr__(self, "reference", Values(self.reference))
        object.__setattr__(self, "spectrum", tuple(map(float, self.spectrum)))
        object.__setattr__(self, "centred_spectrum", tuple(map(float, self.centred_spectrum)))
        object.__setattr__(self, "spectrum_ranks", tuple(map(int, ranks)))

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON types, with its format version."""
        data: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "n_samples": self.n_samples,
            "dim": self.dim,
            "epoch": self.epoch,
            "step": self.step,
            "metrics": _strict_json(self.metrics),
            "reference": _strict_json(self.reference),
            "spectrum": list(self.spectrum),
            "centred_spectrum": list(self.centred_spectrum),
        }
        if self.spectrum_ranks and self.spectrum_ranks[-1] != len(self.spectrum_ranks):
            data["spectrum_ranks"] = list(self.spectrum_ranks)
        if self.groups:
            data["groups"] = list(map(asdict, self.groups))
        if self.classes:
            data["classes"] = [list(astuple(recall)) for recall in self.classes]
        return data

    @classmethod
    def from_dict(cls: type[_Own], data: Mapping[str, Any]) -> _Own:
        """Rebuild a report from the output of `to_dict`."""
        require_version(data, _FORMAT_VERSION, "report")
        try:
            given = {f.name: data[f.name] for f in fields(cls) if f.name in data}
            given["groups"] = tuple(Group(**group) for group in given.get("groups", ()))
            given["classes"] = tuple(Recall(*recall) for recall in given.get("classes", ()))
            return cls(**given)
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"This report is damaged or incomplete: {error}") from error

    def to_json(self) -> str:
        """Return the report as one line of versioned JSON."""
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_json(cls: type[_Own], text: str | bytes) -> _Own:
        """Rebuild a report from the output of `to_json`."""
        return cls.from_dict(json.loads(text))


def _strict_json(values: Mapping[str, float]) -> dict[str, float | str]:
    # JSON has no infinity, and float() reads "inf" back.
    return {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
