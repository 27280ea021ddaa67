"""The three single charts. They are small, to stay legible as a dashboard's thumbnails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from uniformity_monitor.plots import _panels as panels
from uniformity_monitor.plots._canvas import (
    GREY,
    mark,
    new_axes,
    new_figure,
    note,
    printable,
    write,
)
from uniformity_monitor.plots._series import FLOOR, latest, rank_limit
from uniformity_monitor.report import Alert, Report, moment

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def spectrum_figure(layer: str, reports: Sequence[Report]) -> Figure:
    """The latest spectrum on log axes, over earlier ones and that of isotropic data."""
    figure, axes = _chart(layer, reports, "bold: now    faded: earlier    dashed: isotropic")
    panels.spectrum_panel(axes, reports)
    rank = reports[-1].metrics.get("effective_rank")
    if rank is not None and reports[-1].spectrum:
        note(axes, 0.98, 0.93, f"effective rank {rank:.1f}", ha="right", size=12)
    return figure


def heatmap_figure(layer: str, reports: Sequence[Report], alerts: Sequence[Alert]) -> Figure:
    """The spectrum over time, with the effective rank and the layer's alerts."""
    key = "line: effective rank    ▼ warning    ✖ critical    ● recovered"
    figure, axes = _chart(layer, reports, key, width=385)
    panels.heat_panel(axes, reports, [alert for alert in alerts if alert.layer == layer])

    bar = new_axes(figure, 530, 66, 14, 280)
    levels = np.linspace(np.log10(FLOOR), 0, 65)
    bar.grid(False)
    bar.pcolormesh([0, 1], levels, levels[1:, None], shading="flat", **panels.HEAT)
    mark(bar.xaxis, "", {})
    mark(bar.yaxis, "", {np.log10(value): text for value, text in panels.EIGENVALUE_TICKS.items()})
    write(figure, 552, 372, "eigenvalue", ha="right")
    return figure


def path_figure(layer: str, reports: Sequence[Report]) -> Figure:
    """The run's path in the plane of uniformity and alignment, or effective rank without it."""
    metric = panels.path_metric(reports)
    key = "○ first check    ● now" + (
        "" if metric == "alignment" else "    (one view: no alignment)"
    )
    figure, axes = _chart(layer, reports, key)
    panels.path_axes(axes, metric, rank_limit(reports[-1]))
    panels.path(axes, reports, metric)
    note(axes, 0.02, 0.09 if metric == "alignment" else 0.88, "ideal")
    note(axes, 0.98, 0.09, "one point", ha="right")
    return figure


def _chart(
    layer: str, reports: Sequence[Report], key: str, width: int = 465
) -> tuple[Figure, Axes]:
    now, figure = latest(reports), new_figure(560, 400)
    when = "" if now.epoch is None and now.step is None else f" at {moment(now.epoch, now.step)}"
    write(figure, 14, 10, printable(layer, 48 - len(when)) + when, size=13, weight="bold")
    write(figure, 14, 36, key, size=10, color=GREY)
    return figure, new_axes(figure, 70, 66, width, 280)
