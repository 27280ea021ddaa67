"""The panels that figures are made of."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from uniformity_monitor._core.metric_table import RESTORED, TRAINING_LOSS
from uniformity_monitor._measure.isotropic import isotropic_spectrum
from uniformity_monitor._plots.canvas import (
    BLUE,
    GREY,
    INK,
    PURPLE,
    STATUS_COLOURS,
    annotate,
    label_axis,
)
from uniformity_monitor._plots.series import (
    FLOOR,
    MOST_POINTS,
    TimeScale,
    eigenvalues,
    rank_limit,
    spaced,
    values,
)
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._history import is_undone
from uniformity_monitor.rules._readings import RANK
from uniformity_monitor.rules._status import Status, status_of

ACTIVE = "active_dims"
EIGENVALUE_TICKS = {FLOOR: "≤1e-8", 1e-6: "1e-6", 1e-4: "1e-4", 1e-2: "0.01", 1.0: "1"}
ALERT_MARKERS: dict[Status, str] = {"warning": "v", "collapsed": "X", "healthy": "o"}
DASHED: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1.3, "marker": ""}

_EARLIER_SPECTRA = 10
_MOST_ALERTS = 40
_SPIKE = 10
_LOG_TICKS = [first * 10**power for power in range(5) for first in (1, 2, 5)]


def line(axes: Axes, x: Any, y: Any, **style: Any) -> None:
    """Draw a curve that ends in a dot, so that a single point shows too."""
    style = {"color": BLUE, "linewidth": 2, "linestyle": "-", "markersize": 5, **style}
    axes.plot(x, y, marker="o", markevery=[-1] if len(x) else None, **style)


def spectrum_axes(axes: Axes, limit: int) -> None:
    axes.set(xscale="log", yscale="log")
    label_axis(axes.xaxis, "direction, strongest first", _rank_ticks(limit))
    label_axis(axes.yaxis, "share of the energy", EIGENVALUE_TICKS)
    axes.set(xlim=(1 / 1.05, limit * 1.05), ylim=(FLOOR / 2, 2))


def spectrum_panel(axes: Axes, reports: Sequence[Report]) -> None:
    now = reports[-1]
    spectrum_axes(axes, rank_limit(now))
    earlier = [r for r in spaced(reports, _EARLIER_SPECTRA + 1)[:-1] if r.spectrum]
    if earlier:
        curves = [np.column_stack([r.spectrum_ranks, eigenvalues(r)]) for r in earlier]
        fading = [(BLUE, alpha) for alpha in np.linspace(0.45, 0.12, len(curves))[::-1]]
        behind = LineCollection(curves, colors=fading, linewidths=1, linestyles="-")
        axes.add_collection(behind, autolim=False)
    if not now.spectrum:
        annotate(axes, 0.5, 0.5, "all embeddings are zero or not finite", ha="center", color=INK)
        return
    reference = isotropic_spectrum(now.n_samples, now.dim)
    axes.plot(np.arange(1, len(reference) + 1), np.maximum(reference, FLOOR), **DASHED)
    line(axes, now.spectrum_ranks, eigenvalues(now), linewidth=2.5)
    mark_active_dims(axes, now, PURPLE)


def mark_active_dims(axes: Axes, report: Report, colour: str, height: float = 1) -> None:
    """Draw a dotted line up from the x-axis at the last direction in use, if that is known."""
    if report.n_samples and ACTIVE in report.metrics:
        used = max(report.metrics[ACTIVE], 1)
        style: Any = {"colors": colour, "linewidths": 2, "transform": axes.get_xaxis_transform()}
        mark = LineCollection([[(used, 0), (used, height)]], linestyles=":", **style)
        axes.add_collection(mark, autolim=False)


def time_axis(axes: Axes, time_scale: TimeScale, first: float, last: float) -> None:
    ticks = MaxNLocator(
        6 if last < 1000 else 3, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1
    ).tick_values(first, last)
    label_axis(
        axes.xaxis, time_scale.unit, {t: f"{round(t):,}" for t in ticks if first <= t <= last}
    )
    axes.set_xlim(first, last)


def padded_time_axis(axes: Axes, time_scale: TimeScale, *histories: Sequence[Report]) -> None:
    times = [time for reports in histories for time in time_scale.times(reports)]
    margin = (max(times) - min(times)) * 0.03 or 0.5
    time_axis(axes, time_scale, min(times) - margin, max(times) + margin)


def fitted_axis(
    axes: Axes, metric: str, histories: Sequence[Sequence[Report]], level: float | None, ticks: int
) -> None:
    """Fit the y-axis to the curves and to `level`. All axes but that of a loss reach zero."""
    drawn = np.concatenate([*(values(each, metric) for each in histories), [level or math.nan]])
    known = drawn[np.isfinite(drawn)]
    low, high = (known.min(), known.max()) if len(known) else (0, 1)
    if metric in (RANK, "effective_rank") and ticks > 2:
        # The rank of random weights is many times that of a sound or a collapsed run.
        axes.set_yscale("log")
        marks: Any = [y for y in _LOG_TICKS if y <= 2.5 * high][:: 1 + (high > 200)]
        label_axis(axes.yaxis, "", {y: f"{y:,}" for y in marks})
        axes.set_ylim(0.9, 1.2 * max(high, 2))
        return
    if metric == TRAINING_LOSS and len(known):
        # One spike must not flatten the rest.
        high = min(high, np.median(known) + _SPIKE * (abs(np.median(known)) or 1))
    elif metric == "uniformity":
        low, high = min(low, -4), 0
    else:
        low = 0
    marks = MaxNLocator(ticks, steps=[1, 2, 2.5, 4, 5, 10]).tick_values(low, max(high, low + 1e-6))
    labelled = marks if ticks > 2 else [marks[0], marks[-1]]
    label_axis(axes.yaxis, "", {y: f"{y:.4g}".replace("-", "−") for y in labelled})
    margin = (marks[-1] - marks[0]) * 0.05
    axes.set_ylim(marks[0] - margin, marks[-1] + margin)


def curve(
    axes: Axes, time_scale: TimeScale, reports: Sequence[Report], metric: str, **style: Any
) -> None:
    times, shown = spaced(time_scale.times(reports), MOST_POINTS), spaced(reports, MOST_POINTS)
    line(axes, times, values(shown, metric), **style)


def mark_alerts(
    axes: Axes,
    time_scale: TimeScale,
    reports: Sequence[Report],
    alerts: Sequence[Alert],
    *,
    markers: bool = True,
) -> None:
    """Draw a line at each alert, under a marker whose shape shows the severity without colour."""
    time_of = time_scale.by_moment(reports)
    placed = [alert for alert in alerts[-_MOST_ALERTS:] if (alert.epoch, alert.step) in time_of]
    for status, marker in ALERT_MARKERS.items():
        times = [time_of[a.epoch, a.step] for a in placed if status_of(a) == status]
        if not times:
            continue
        style: Any = {"color": STATUS_COLOURS[status], "transform": axes.get_xaxis_transform()}
        axes.add_collection(
            LineCollection([[(t, 0), (t, 1)] for t in times], linewidths=1.3, **style),
            autolim=False,
        )
        if markers:
            axes.plot(
                times, [1] * len(times), marker, markersize=8, clip_on=False, zorder=5, **style
            )


def mark_rollbacks(axes: Axes, time_scale: TimeScale, reports: Sequence[Report]) -> None:
    """Shade each stretch of training that a rollback has undone."""
    kept = None
    for time, report in zip(time_scale.times(reports), reports, strict=True):
        if RESTORED in report.reference:
            start = axes.get_xlim()[0] if kept is None else kept
            axes.axvspan(start, time, color=GREY, alpha=0.2, linewidth=0, zorder=1.5)
        if RESTORED in report.reference or not is_undone(report):
            kept = time


def _rank_ticks(limit: int) -> dict[float, str]:
    powers = [10**power for power in range(len(str(limit))) if _has_room(10**power, limit)]
    return {rank: f"{rank:,}" for rank in [*powers, limit]}


def _has_room(rank: int, limit: int) -> bool:
    """Return whether the tick labels of `rank` and of the axis's end stay apart."""
    return math.log(rank) < 0.86 * math.log(limit)
