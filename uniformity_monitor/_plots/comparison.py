"""Several runs, or several layers, on shared axes. Each curve ends in its number."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from uniformity_monitor._core.metric_table import METRICS, TRAINING_LOSS, with_loss_as_a_metric
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    GREY,
    PALETTE,
    add_text,
    annotate,
    label_axis,
    new_axes,
    new_figure,
    printable,
)
from uniformity_monitor._plots.series import (
    TimeScale,
    eigenvalues,
    latest,
    leading_rank,
    rank_limit,
    values,
)
from uniformity_monitor.report import Report
from uniformity_monitor.rules._outcome import SHOWN_QUALITIES
from uniformity_monitor.rules._readings import QUALITIES

Histories = Sequence[Sequence[Report]]

NUMBERED = 14
"""This many curves have a style and a number of their own. The rest are grey."""

_WIDTH, _ROW, _KEY_ROW = 440, 330, 22
_DASHES = ("-", "--")
_GREY = "#BBBBBB"
_LABEL_HEIGHT = 0.062
_NEAR_THE_BEST = 0.75


def style_of(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(PALETTE))
    if index >= NUMBERED:
        return {"color": _GREY, "linestyle": "-", "zorder": 1}
    return {"color": PALETTE[colour], "linestyle": _DASHES[lap]}


def comparison_figure(
    runs: Mapping[str, Sequence[Report]], baselines: Mapping[str, Report] | None = None
) -> Figure:
    """Draw the four charts of `comparison_charts` in one figure, under a legend."""
    if not runs:
        raise ValueError("There are no runs to compare. Pass {run name: reports}.")
    shown = [list(map(with_loss_as_a_metric, reports)) for reports in runs.values()]
    histories = from_the_start(shown, [(baselines or {}).get(run) for run in runs])
    key_height = 14 + _KEY_ROW * math.ceil(len(runs) / 2)
    figure = new_figure(2 * _WIDTH, key_height + 2 * _ROW)
    for index, run in enumerate(runs):
        _key_entry(figure, index, run)
    for index, kind in enumerate(_kinds(histories)):
        row, column = divmod(index, 2)
        _chart(figure, _WIDTH * column, key_height + _ROW * row, kind, histories)
    return figure


def comparison_charts(
    scored: tuple[str, Histories], shaped: tuple[str, Histories] | None = None
) -> dict[str, Figure]:
    """Return charts by title: the rank, the quality and the loss if measured, and the spectrum.

    Each argument is a layer's name and its histories. The quality is that of the first.
    """
    charts = {}
    for kind in _kinds(scored[1]):
        layer, histories = scored if kind in QUALITIES else shaped or scored
        figure = new_figure(_WIDTH, _ROW + _KEY_ROW, zoom=1.5)
        add_text(figure, 20, 6, printable(layer, 48) * (kind != TRAINING_LOSS), color=GREY)
        charts[_chart(figure, 0, _KEY_ROW - 4, kind, histories)] = figure
    return charts


def from_the_start(histories: Histories, baselines: Sequence[Report | None]) -> Histories:
    """Prepend each history's baseline, if every report has a step after 0."""
    if not any(baselines) or not all(report.step for each in histories for report in each):
        return histories
    return [
        [*filter(None, [start]), *each] for start, each in zip(baselines, histories, strict=True)
    ]


def _kinds(histories: Histories) -> list[str]:
    found = [name for name in SHOWN_QUALITIES for each in histories if name in latest(each).metrics]
    quality = [max(found, key=found.count)] if found else []
    rank = max(leading_rank(latest(each)) for each in histories)
    loss = [TRAINING_LOSS] * any(TRAINING_LOSS in each[-1].metrics for each in histories)
    return [rank, *quality, *loss, "spectrum", "uniformity"][:4]


def _chart(figure: Figure, left: int, top: int, kind: str, histories: Histories) -> str:
    is_spectrum, time_scale = kind == "spectrum", TimeScale.of(*histories)
    title = "Latest spectrum (flatter is better)" if is_spectrum else METRICS[kind].chart_title
    axes = new_axes(figure, left + 66, top + 32, 335, 250)
    if is_spectrum:
        panels.spectrum_axes(axes, max(rank_limit(reports[-1]) for reports in histories))
    else:
        panels.fitted_axis(axes, kind, histories, None, ticks=5)
        panels.padded_time_axis(axes, time_scale, *histories)
    is_cut = kind in QUALITIES and len(histories) > 1 and _zoom_to_best_runs(axes, kind, histories)
    add_text(figure, left + 20, top + 8, title + ", near the best" * is_cut, weight="bold", size=10)
    for index, reports in enumerate(histories):
        style, now = style_of(index), reports[-1]
        if is_spectrum:
            panels.line(axes, now.spectrum_ranks, eigenvalues(now), **style)
            # Lower for each curve, so that equal counts do not hide one another.
            panels.mark_active_dims(axes, now, style["color"], 1 - index / len(histories))
        else:
            panels.curve(axes, time_scale, reports, kind, **style)
            panels.mark_rollbacks(axes, time_scale, reports)
    if len(histories) > 1:
        _number_the_ends(axes)
    return title


def _zoom_to_best_runs(axes: Axes, metric: str, histories: Histories) -> bool:
    """Fit the axis to the best runs' later checks. Return whether any curve is then cut off."""
    curves = [own[np.isfinite(own)] for own in (values(each, metric) for each in histories)]
    curves = [own for own in curves if len(own)]
    best = max((own[-1] for own in curves), default=0)
    later = [own[len(own) // 3 :] for own in curves if own[-1] >= _NEAR_THE_BEST * best]
    if len(later) < 2:
        return False
    low, high = min(map(min, later)), max(map(max, curves))
    margin = max((high - low) / 10, 0.002)
    low, high = low - margin, high + margin
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
    label_axis(axes.yaxis, "", {y: f"{y:.3g}" for y in ticks if low <= y <= high})
    axes.set_ylim(low, high)
    return any(own.min() < low for own in curves)


def _number_the_ends(axes: Axes) -> None:
    """Number the curves in the right margin, in the order of their ends and without overlap."""
    to_share = axes.transData + axes.transAxes.inverted()
    points = {
        i: np.asarray(line.get_xydata()) for i, line in enumerate(list(axes.lines)[:NUMBERED])
    }
    known = {i: xy[np.isfinite(xy).all(1)] for i, xy in points.items()}
    ends = {i: to_share.transform(xy[-1]).clip(0, 1) for i, xy in known.items() if len(xy)}
    order = sorted(ends, key=lambda index: (ends[index][1], -index))
    steps = _LABEL_HEIGHT * np.arange(len(order))
    heights = np.array([ends[index][1] for index in order]) - steps
    heights = np.minimum(np.maximum.accumulate(heights), 1 - steps.max(initial=0)) + steps
    for index, height in zip(order, heights, strict=True):
        colour, (x, y) = style_of(index)["color"], ends[index]
        leader_style: Any = {"transform": axes.transAxes, "clip_on": False, "color": colour}
        axes.add_artist(Line2D([x, 1, 1.035], [y, y, height], lw=0.7, ls=":", **leader_style))
        annotate(axes, 1.04, height, str(index + 1), color=colour, weight="bold", va="center")


def _key_entry(figure: Figure, index: int, run: str) -> None:
    row, column = divmod(index, 2)
    left, top = 66 + _WIDTH * column, 18 + _KEY_ROW * row
    x, y = np.array([left - 45, left - 8]) / (2 * _WIDTH), 1 - top / figure.bbox.height
    figure.add_artist(Line2D(x, [y, y], lw=3, **style_of(index)))
    add_text(figure, left, top, f"{index + 1}  {printable(run, 38)}", va="center")
