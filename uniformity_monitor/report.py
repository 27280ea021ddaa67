"""Report and Alert: the plain data that rules, sinks and pictures read."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from importlib import import_module
from typing import Any, Literal

from uniformity_monitor._base.versions import require_version

__all__ = ["Alert", "Report"]

_FORMAT_VERSION = 1


class _Values(Mapping[str, float]):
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
class Report:
    """Everything that one check measured on one layer. It prints as a table, with a verdict.

    Attributes:
        metrics: Each metric's name and value.
        spectrum: The min(N, d) largest eigenvalues of ρ = UᵀU/N, in descending order.
        centred_spectrum: The same for the covariance Σ of the unit rows U.
        n_samples: The rows that were measured. Zero and non-finite rows are not among them.
        dim: The width of a row.
        epoch: The epoch of the check, if it was made in training.
        step: The optimiser steps taken before the check, if it was made in training.
        reference: What isotropic data would score at the same `n_samples` and `dim`.
        spectrum_ranks: The rank, from 1, of each eigenvalue. It has gaps only in the older
            reports of a monitor's history, whose long spectra are thinned.
    """

    metrics: Mapping[str, float]
    spectrum: tuple[float, ...] = field(repr=False)
    centred_spectrum: tuple[float, ...] = field(repr=False)
    n_samples: int
    dim: int
    epoch: int | None = None
    step: int | None = None
    reference: Mapping[str, float] = field(default_factory=dict, repr=False)
    spectrum_ranks: tuple[int, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        ranks = self.spectrum_ranks or range(1, len(self.spectrum) + 1)
        object.__setattr__(self, "metrics", _Values(self.metrics))
        object.__setattr__(self, "reference", _Values(self.reference))
        object.__setattr__(self, "spectrum", tuple(map(float, self.spectrum)))
        object.__setattr__(self, "centred_spectrum", tuple(map(float, self.centred_spectrum)))
        object.__setattr__(self, "spectrum_ranks", tuple(map(int, ranks)))

    def __str__(self) -> str:
        return _worded("report_text", self)

    def _repr_html_(self) -> str:
        return _worded("report_html", self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON types, with its format version."""
        data = {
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
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """The inverse of `to_dict`."""
        require_version(data, _FORMAT_VERSION, "report")
        try:
            return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"This report is damaged or incomplete: {error}") from error

    def to_json(self) -> str:
        """The report as one line of versioned JSON."""
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """The inverse of `to_json`."""
        return cls.from_dict(json.loads(text))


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


def _worded(form: str, report: Report) -> str:
    # On first use, as the package's root loads its names: the verdict needs rules, which read this.
    return str(getattr(import_module("uniformity_monitor._text.tables"), form)(report))


def _strict_json(values: Mapping[str, float]) -> dict[str, float | str]:
    # JSON has no infinity, and float() reads "inf" back.
    return {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
