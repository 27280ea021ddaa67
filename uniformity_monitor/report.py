"""Report and Alert: what a check measured, and what the rules found."""

from dataclasses import dataclass
from typing import Any

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._text.tables import report_html, report_text

__all__ = ["Alert", "Report"]


@dataclass(frozen=True, kw_only=True)
class Report(Measurement):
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
        groups: With `groups=`, each one's `name`, `n_samples`, `spread`, `rank` and `quality`.
        classes: With labels, each large class's `label`, `n_samples` and kNN recall, as `value`.
    """

    def __str__(self) -> str:
        return report_text(self)

    def _repr_html_(self) -> str:
        return report_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
