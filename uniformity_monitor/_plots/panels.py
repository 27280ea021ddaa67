"""The panels that figures are made of. Only a time axis changes from one check to the next."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from uniformity_monitor._core.metric_table import METRICS, RESTORED, directions_used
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
from uniformity_monitor.rules._readings import QUALITIES, RANK
from uniformity_monitor.rules._status import Status, status_of

ACTIVE = "active_dims"
EIGENVALUE_TICKS = {FLOOR: "≤1e-8", 1e-6: "1e-6", 1e-4: "1e-4", 1e-2: "0.01", 1.0: "1"}
HEAT: dict[str, Any] = {"cmap": "cividis", "vmin": math.log10(FLOOR), "vmax": 0}
ALERT_MARKERS: dict[Status, str] = {"warning": "v", "collapsed": "X", "healthy": "o"}
DASHED: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1.3, "marker": ""}

_EARLIER_SPECTRA = 10
_HEAT_ROWS = 96
_MOST_ALERTS = 40
# Finite samples fall a little below −4, the limit on a wide sphere.
_UNIFORMITY_LIMITS = (-4.2, 0.15)
_UNIFORMITY_TICKS = {-4.0: "−4", -3.0: "−3", -2.0: "−2", -1.0: "−1", 0.0: "0"}


def line(axes: Axes, x: Any, y: Any, **style: Any) -> None:
    """Draw a curve that ends in a dot, so that a single point shows too."""
    style = {"color": BLUE, "linewidth": 2, "linestyle": "-", "markersize": 5, **style}
    axes.plot(x, y, marker="o", markevery=[-1] if len(x) else None, **style)


def spectrum_axes(axes: Axes, limit: int) -> None:
    axes.set(xscale="log", yscale="log")
    label_axis(axes.xaxis, "eigenvalue number", _rank_ticks(limit))
    label_axis(axes.yaxis, "eigenvalue", EIGENVALUE_TICKS)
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
        annotate(axes, 0.5, 0.5, "all rows are zero or not finite", ha="center", color=INK)
        return
    reference = isotropic_spectrum(now.n_samples, now.dim)
    axes.plot(np.arange(1, len(reference) + 1), np.maximum(reference, FLOOR), **DASHED)
    line(axes, now.spectrum_ranks, eigenvalues(now), linewidth=2.5)
    mark_active_dims(axes, now, PURPLE)


def directions_label(report: Report) -> str:
    """Return the words for the directions in use, without a remark that no picture has room for."""
    return directions_used(report).partition(" (")[0]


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


def metric_axes(axes: Axes, metric: str, limit: int) -> None:
    """Set up the y-axis for a quality, an effective rank, spread, uniformity or alignment."""
    label = METRICS[metric].label
    if metric in ("effective_rank", RANK, ACTIVE):
        axes.set_yscale("log")
        label_axis(axes.yaxis, label, _rank_ticks(limit))
        axes.set_ylim(1 / 1.2, limit * 1.2)
    elif metric in (*QUALITIES, "spread"):
        label_axis(axes.yaxis, label, {y: f"{y:g}" for y in (0, 0.5, 1)})
        axes.set_ylim(-0.03, 1.03)
    elif metric == "uniformity":
        label_axis(axes.yaxis, label, _UNIFORMITY_TICKS)
        axes.set_ylim(*_UNIFORMITY_LIMITS)
    else:
        # Alignment can reach 4 and is mostly below 0.5. A root scale shows both.
        axes.set_yscale("function", functions=(_signed_root, lambda y: y * np.abs(y)))
        label_axis(axes.yaxis, label, {y: f"{y:g}" for y in (0, 0.1, 0.5, 1, 2, 4)})
        axes.set_ylim(-0.03, 4.2)


def curve(
    axes: Axes, time_scale: TimeScale, reports: Sequence[Report], metric: str, **style: Any
) -> None:
    times, shown = spaced(time_scale.times(reports), MOST_POINTS), spaced(reports, MOST_POINTS)
    line(axes, times, _on_axis(shown, metric), **style)


def path_metric(*histories: Sequence[Report]) -> str:
    """Return the metric to draw against uniformity. Without a second view there is no alignment."""
    paired = all(any("alignment" in r.metrics for r in reports) for reports in histories)
    return "alignment" if paired else "effective_rank"


def path_axes(axes: Axes, metric: str, limit: int) -> None:
    label_axis(axes.xaxis, METRICS["uniformity"].chart_title.lower(), _UNIFORMITY_TICKS)
    axes.set_xlim(*_UNIFORMITY_LIMITS)
    metric_axes(axes, metric, limit)


def path(axes: Axes, reports: Sequence[Report], metric: str, **style: Any) -> None:
    """Draw the run's path from a ring at its first check to a dot at its latest."""
    shown = spaced(reports, MOST_POINTS)
    x, y = _on_axis(shown, "uniformity"), _on_axis(shown, metric)
    line(axes, x[:1], y[:1], markersize=9, markerfacecolor="white", markeredgewidth=1.5, **style)
    line(axes, x, y, markersize=9, linewidth=1.5, **style)


def heat_panel(axes: Axes, reports: Sequence[Report], alerts: Sequence[Alert]) -> None:
    time_scale, limit = TimeScale.of(reports), rank_limit(reports[-1])
    times = np.array(spaced(time_scale.times(reports), MOST_POINTS), dtype=np.float64)
    gaps = np.diff(times) if len(times) > 1 else np.ones(1)
    padded = np.concatenate([times[:1] - gaps[0], times, times[-1:] + gaps[-1]])
    time_edges = (padded[1:] + padded[:-1]) / 2
    ranks = np.unique(np.geomspace(1, limit, _HEAT_ROWS).round())
    rank_edges = np.concatenate([[0.7], np.sqrt(ranks[1:] * ranks[:-1]), [limit + 0.5]])
    columns = [_log_spectrum_at(ranks, report) for report in spaced(reports, MOST_POINTS)]

    axes.grid(False)
    axes.set_yscale("log")
    axes.pcolormesh(time_edges, rank_edges, np.transpose(columns), shading="flat", **HEAT)
    if any(ACTIVE in report.metrics for report in reports):
        # With every direction in use, the curve lies on the upper edge.
        edge: Any = {"clip_on": False, "zorder": 3, "markersize": 4}
        curve(axes, time_scale, reports, ACTIVE, color="white", linewidth=3.5, **edge)
        curve(axes, time_scale, reports, ACTIVE, color=PURPLE, linestyle=":", **edge)
    curve(axes, time_scale, reports, "effective_rank", color="black", linewidth=3.5, markersize=6)
    curve(axes, time_scale, reports, "effective_rank", color="white", linewidth=1.5, markersize=4)
    label_axis(axes.yaxis, "eigenvalue number", _rank_ticks(limit))
    axes.set_ylim(rank_edges[0], rank_edges[-1])
    time_axis(axes, time_scale, time_edges[0], time_edges[-1])
    mark_alerts(axes, time_scale, reports, alerts)


def mark_alerts(
    axes: Axes, time_scale: TimeScale, reports: Sequence[Report], alerts: Sequence[Alert]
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
            LineCollection([[(t, 0), (t, 1)] for t in times], linewidths=2, **style), autolim=False
        )
        axes.plot(times, [1] * len(times), marker, markersize=10, clip_on=False, zorder=5, **style)


def mark_rollbacks(axes: Axes, time_scale: TimeScale, reports: Sequence[Report]) -> None:
    """Shade each stretch of training that a rollback has undone."""
    kept = None
    for time, report in zip(time_scale.times(reports), reports, strict=True):
        if RESTORED in report.reference:
            start = axes.get_xlim()[0] if kept is None else kept
            axes.axvspan(start, time, color=GREY, alpha=0.2, linewidth=0, zorder=1.5)
        if RESTORED in report.reference or not is_undone(report):
            kept = time


def _log_spectrum_at(ranks: Any, report: Report) -> Any:
    if not report.spectrum:
        return np.full(len(ranks), math.nan)
    known = np.log(report.spectrum_ranks), np.log10(eigenvalues(report))
    return np.interp(np.log(ranks), *known, right=math.log10(FLOOR))


def _on_axis(reports: Sequence[Report], metric: str) -> Any:
    lowest = {"uniformity": _UNIFORMITY_LIMITS[0], "effective_rank": 1, ACTIVE: 1}.get(metric, 0)
    return np.maximum(values(reports, metric), lowest)


def _rank_ticks(limit: int) -> dict[float, str]:
    powers = [10**power for power in range(len(str(limit))) if _has_room(10**power, limit)]
    return {rank: f"{rank:,}" for rank in [*powers, limit]}


def _has_room(rank: int, limit: int) -> bool:
    """Return whether the tick labels of `rank` and of the axis's end stay apart."""
    return math.log(rank) < 0.86 * math.log(limit)


def _signed_root(y: Any) -> Any:
    return np.sign(y) * np.sqrt(np.abs(y))
