"""Spread and rank at each module on a route, before training and now."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.position import moment
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    GREY,
    VERMILION,
    add_text,
    label_axis,
    new_axes,
    new_figure,
    printable,
)

_LEAST_SPREAD = 1e-6
_SPREAD_TICKS = {_LEAST_SPREAD: "≤1e-6", 1e-3: "0.001", 1.0: "1"}
_RANK_TICKS = {1.0: "1", 10.0: "10", 100.0: "100"}


def diagnosis_figure(diagnosis: Diagnosis) -> Figure:
    figure, depth = new_figure(420, 370, zoom=1.5), diagnosis.depth
    title = f"{printable(diagnosis.layer, 16)} at {moment(diagnosis.epoch, diagnosis.step)}"
    add_text(figure, 10, 6, title, weight="bold", size=11)
    lines = textwrap.wrap(printable(str(diagnosis), 1000), 48, max_lines=5, placeholder=" …")
    add_text(figure, 10, 26, "\n".join(lines), size=11, linespacing=1.15)
    upper, lower = (new_axes(figure, 72, top, 335, 85) for top in (132, 232))
    _curves(upper, "spread", _SPREAD_TICKS, [(d.baseline_spread, d.spread) for d in depth])
    _curves(lower, "rank", _RANK_TICKS, [(d.baseline_rank, d.rank) for d in depth])
    place = next((i for i, each in enumerate(depth) if each.module == diagnosis.module), None)
    place = place if diagnosis.has_a_place else None
    named = {} if place is None else {float(place): printable(diagnosis.module or "output", 34)}
    label_axis(upper.xaxis, "", {})
    label_axis(lower.xaxis, "", named)
    for label in lower.get_xticklabels():
        label.set(color=VERMILION, ha="left" if 2 * (place or 0) < len(depth) else "right")
    for axes in (upper, lower):
        axes.set_xlim(-0.5, len(depth) - 0.5)
        if place is not None:
            axes.axvline(place, color=VERMILION, linewidth=2)
    add_text(
        figure,
        40,
        346,
        "modules in order · dashed: the start · higher is better",
        size=9,
        color=GREY,
    )
    return figure


def _curves(
    axes: Axes,
    label: str,
    ticks: dict[float, str],
    values: Sequence[tuple[float | None, float | None]],
) -> None:
    lowest, places = min(ticks), range(len(values))
    before, now = (
        [math.nan if value is None else max(value, lowest) for value in each]
        for each in zip(*values, strict=True)
    )
    axes.set_yscale("log")
    axes.plot(places, before, **panels.DASHED)
    panels.line(axes, places, now)
    label_axis(axes.yaxis, label, ticks)
    axes.set_ylim(lowest / 1.5, max(ticks) * 1.5)
