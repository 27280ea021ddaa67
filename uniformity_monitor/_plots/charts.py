"""The charts of a spectrum. Their text is large, since dashboards show them at half size."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    VERMILION,
    add_text,
    label_axis,
    new_axes,
    new_figure,
    printable,
)
from uniformity_monitor._plots.series import FLOOR, MOST_POINTS, TimeScale, latest, spaced
from uniformity_monitor.report import Alert, Report

_TOP, _HEIGHT = 74, 190
_BANDS = {
    "shared mean": "#555555",
    "direction 1": VERMILION,
    "direction 2": ORANGE,
    "3 to 10": "#56B4E9",
    "the rest": BLUE,
}
_LAST_OF_A_BAND = (1, 2, 10)


def spectrum_figure(layer: str, reports: Sequence[Report]) -> Figure:
    """Draw the latest spectrum on log axes, over earlier ones and that of random embeddings."""
    curves = "bold: now   faded: earlier" if len(reports) > 1 else "bold: measured"
    figure, axes = _chart(layer, reports, f"{curves}   dashed: random data")
    panels.spectrum_panel(axes, reports)
    remark = "Flatter is better."
    if reports[-1].n_samples and (used := reports[-1].metrics.get(panels.ACTIVE)) is not None:
        remark += f" Dotted: {used:,.0f} directions are not empty."
    add_text(figure, 10, 47, remark, size=min(10, 510 / len(remark)), color=PURPLE)
    return figure


def history_figure(layer: str, reports: Sequence[Report], alerts: Sequence[Alert]) -> Figure:
    """Draw how the embeddings' energy is shared among their mean and directions, over time."""
    figure, axes = _chart(layer, reports, "More blue is better. In a collapse it vanishes.", 226)
    add_text(figure, 10, 46, "▼ warning  ✖ critical  ● recovered", size=10, color=GREY)
    time_scale = TimeScale.of(reports)
    times = np.array(spaced(time_scale.times(reports), MOST_POINTS), dtype=np.float64)
    shares = np.array([energy_shares(each) for each in spaced(reports, MOST_POINTS)])
    if len(times) == 1:
        times, shares = times + np.array([-0.5, 0.5]), shares.repeat(2, 0)
    axes.grid(False)
    axes.stackplot(times, shares.T, colors=list(_BANDS.values()), linewidth=0)
    label_axis(axes.yaxis, "share of the energy", {0: "0%", 0.5: "50%", 1: "100%"})
    axes.set_ylim(0, 1)
    panels.time_axis(axes, time_scale, times[0], max(times[-1], times[0] + 1))
    panels.mark_alerts(axes, time_scale, reports, [a for a in alerts if a.layer == layer])
    for place, (name, colour) in enumerate(reversed(_BANDS.items())):
        add_text(figure, 299, _TOP + 18 + 34 * place, "■", color=colour, size=11)
        add_text(figure, 314, _TOP + 19 + 34 * place, name, size=9)
    return figure


def energy_shares(report: Report) -> NDArray[np.float64]:
    """Return each band's share of the unit embeddings' squared length. They sum to 1, or are 0."""
    if not (report.n_samples and report.centred_spectrum):
        return np.zeros(len(_BANDS))
    spread = float(np.clip(report.metrics.get("spread", 1), 0, 1))
    # An older spectrum is thinned, so the values between its points are interpolated.
    ranks = np.arange(1, _LAST_OF_A_BAND[-1] + 1)
    known = np.log(report.spectrum_ranks), np.log(np.maximum(report.centred_spectrum, FLOOR**2))
    totals = np.exp(np.interp(np.log(ranks), *known, right=-np.inf)).cumsum().clip(max=spread)
    edges = [0, *totals[np.array(_LAST_OF_A_BAND) - 1], spread]
    return np.array([1 - spread, *np.diff(edges)])


def note_figure(title: str, text: str) -> Figure:
    """Draw a note that takes the place of a picture which no longer holds."""
    figure = new_figure(420, 200, zoom=1.5)
    add_text(figure, 10, 10, printable(title, 40), size=13, weight="bold", color=INK)
    lines = textwrap.wrap(printable(text, 1000), 48, max_lines=7, placeholder=" …")
    add_text(figure, 10, 44, "\n".join(lines), size=11, color=GREY)
    return figure


def _chart(
    layer: str, reports: Sequence[Report], key: str, width: int = 310
) -> tuple[Figure, Axes]:
    now, unit = latest(reports), TimeScale.of(reports).unit
    when = "" if unit == "check" else f" at {unit} {getattr(now, unit):,}"
    figure = new_figure(400, _TOP + _HEIGHT + 49, zoom=1.4)
    add_text(figure, 10, 7, printable(layer, 35 - len(when)) + when, size=12, weight="bold")
    add_text(figure, 10, 29, key, size=10, color=GREY)
    return figure, new_axes(figure, 68, _TOP, width, _HEIGHT)
