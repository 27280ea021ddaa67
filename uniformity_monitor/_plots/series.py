"""Reduce a history of any length to the few numbers that get drawn."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor._core.metric_table import RESTORED
from uniformity_monitor.report import Report
from uniformity_monitor.rules._readings import RANK

T = TypeVar("T")

FLOOR = 1e-8
"""Smaller eigenvalues, zeros among them, are drawn at this value."""

MOST_POINTS = 200


def spaced(items: Sequence[T], most: int) -> list[T]:
    """Return at most `most` evenly spaced items, including the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(index)] for index in indices.tolist()]


def latest(reports: Sequence[Report]) -> Report:
    """Return the last report, or raise if there is none."""
    if not reports:
        raise ValueError("There are no reports to draw. Pass a history with at least one check.")
    return reports[-1]


def values(reports: Sequence[Report], metric: str) -> NDArray[np.float64]:
    """Return the metric at each report, with NaN, which draws as a gap, where it is missing."""
    found = np.array(
        [r.metrics.get(metric, math.nan) if r.n_samples else math.nan for r in reports]
    )
    return np.where(np.isfinite(found), found, math.nan)


def leading_rank(report: Report) -> str:
    """Return the rank that the rules judge. A report of format version 1 may lack it."""
    return RANK if RANK in report.metrics else "effective_rank"


def eigenvalues(report: Report) -> NDArray[np.float64]:
    """Return the spectrum, clipped to what a log axis can show."""
    return np.clip(np.nan_to_num(np.array(report.spectrum, dtype=np.float64)), FLOOR, 1)


def rank_limit(report: Report) -> int:
    """Return a bound on the spectrum's length that is stable when rows turn bad or batches vary."""
    bad_rows = sum(report.metrics.get(name, 0) for name in ("zero_rows", "non_finite_rows"))
    rows = max(report.n_samples + bad_rows, 1)
    return max(min(report.dim, 1 << math.ceil(math.log2(rows))), 2)


@dataclass(frozen=True)
class TimeScale:
    """The unit of a time axis: "epoch", "step", or "check" if neither tells the checks apart."""

    unit: str

    @classmethod
    def of(cls, *histories: Sequence[Report]) -> TimeScale:
        def rises(reports: Sequence[Report], unit: str) -> bool:
            times = [getattr(report, unit) for report in reports]
            # A rollback's report may share its step with the check that it undoes.
            return None not in times and all(
                a < b or (RESTORED in report.reference and report.step == before.step and a == b)
                for (a, b), (before, report) in zip(pairwise(times), pairwise(reports), strict=True)
            )

        for unit in ("epoch", "step"):
            if all(rises(reports, unit) for reports in histories):
                return cls(unit)
        return cls("check")

    def times(self, reports: Sequence[Report]) -> list[int]:
        if self.unit == "check":
            return list(range(1, len(reports) + 1))
        return [getattr(report, self.unit) for report in reports]

    def by_moment(self, reports: Sequence[Report]) -> dict[tuple[int | None, int | None], int]:
        """Return the time of each (epoch, step), for placing alerts."""
        moments = [(report.epoch, report.step) for report in reports]
        return dict(zip(moments, self.times(reports), strict=True))
