"""The three single charts. Their text is large, since dashboards show them at half size."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    GREY,
    INK,
    PURPLE,
    add_text,
    annotate,
    label_axis,
    new_axes,
    new_figure,
    printable,
)
from uniformity_monitor._plots.series import FLOOR, TimeScale, latest, rank_limit
from uniformity_monitor.report import Alert, Report

_TOP, _HEIGHT = 74, 190
_BEHIND = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}


def spectrum_figure(layer: str, reports: Sequence[Report]) -> Figure:
    """Draw the latest spectrum on log axes, over earlier ones and that of isotropic data."""
    curves = "bold: now   faded: earlier" if len(reports) > 1 else "bold: measured"
    figure, axes = _chart(layer, reports, f"{curves}   dashed: isotropic")
    panels.spectrum_panel(axes, reports)
    rank = reports[-1].metrics.get("effective_rank")
    if rank is not None and reports[-1].spectrum:
        annotate(axes, 0.99, 0.9, f"effective rank {rank:.1f}", ha="right", color=INK, bbox=_BEHIND)
    _directions_key(figure, reports[-1])
    return figure


def heatmap_figure(layer: str, reports: Sequence[Report], alerts: Sequence[Alert]) -> Figure:
    """Draw the spectrum over time, with the effective rank and the layer's alerts."""
    key = "— effective rank  ▼ warning  ✖ critical  ● recovered"
    figure, axes = _chart(layer, reports, key, width=250)
    panels.heat_panel(axes, reports, [alert for alert in alerts if alert.layer == layer])
    _directions_key(figure, reports[-1])

    bar = new_axes(figure, 380, _TOP, 12, _HEIGHT)
    levels = np.linspace(np.log10(FLOOR), 0, 65)
    bar.grid(False)
    bar.pcolormesh([0, 1], levels, levels[1:, None], shading="flat", **panels.HEAT)
    label_axis(bar.xaxis, "", {})
    label_axis(
        bar.yaxis, "", {np.log10(value): text for value, text in panels.EIGENVALUE_TICKS.items()}
    )
    add_text(figure, 394, _TOP + _HEIGHT + 26, "eigenvalue", ha="right")
    return figure


def path_figure(layer: str, reports: Sequence[Report]) -> Figure:
    """Draw uniformity against alignment over the run, or against effective rank with one view."""
    metric = panels.path_metric(reports)
    paired = metric == "alignment"
    key = "○ first check   ● now" + ("" if paired else "   (one view: no alignment)")
    figure, axes = _chart(layer, reports, key)
    panels.path_axes(axes, metric, rank_limit(reports[-1]))
    panels.path(axes, reports, metric)
    annotate(axes, 0.01, 0.015 if paired else 0.92, "ideal", size=9)
    annotate(axes, 0.93, 0.015, "one point", ha="right", size=9)
    return figure


def _directions_key(figure: Figure, now: Report) -> None:
    if used := panels.directions_label(now):
        text = f"dotted: {used}"
        add_text(figure, 10, 47, text, size=min(10, 510 / len(text)), color=PURPLE)


def _chart(
    layer: str, reports: Sequence[Report], key: str, width: int = 310
) -> tuple[Figure, Axes]:
    now, unit = latest(reports), TimeScale.of(reports).unit
    when = "" if unit == "check" else f" at {unit} {getattr(now, unit):,}"
    figure = new_figure(400, _TOP + _HEIGHT + 49, zoom=1.4)
    add_text(figure, 10, 7, printable(layer, 35 - len(when)) + when, size=12, weight="bold")
    add_text(figure, 10, 29, key, size=10, color=GREY)
    return figure, new_axes(figure, 68, _TOP, width, _HEIGHT)
