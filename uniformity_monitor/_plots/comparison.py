"""Several runs on shared axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from uniformity_monitor._measure.table import METRICS
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import PALETTE, new_axes, new_figure, printable, write
from uniformity_monitor._plots.series import Clock, eigenvalues, latest, rank_limit
from uniformity_monitor.report import Report

_WIDTH, _ROW, _KEY_ROW = 900, 335, 22
_DASHES = ("-", "--", ":", "-.")


def comparison_figure(runs: Mapping[str, Sequence[Report]]) -> Figure:
    """Effective rank, uniformity, latest spectrum and path of each run's history of one layer."""
    if not runs:
        raise ValueError("There are no runs to compare. Pass {run name: reports}.")
    histories = list(runs.values())
    limit = max(rank_limit(latest(reports)) for reports in histories)
    clock, metric = Clock.of(*histories), panels.path_metric(*histories)
    key_height = 20 + _KEY_ROW * math.ceil(len(runs) / 2)
    figure = new_figure(_WIDTH, key_height + 2 * _ROW)

    def panel(row: int, column: int, title: str) -> Axes:
        left, top = 70 + 450 * column, key_height + _ROW * row
        write(figure, left, top + 6, title, weight="bold")
        return new_axes(figure, left, top + 30, 350, 250)

    charted = enumerate(("effective_rank", "uniformity"))
    curves = {name: panel(0, column, METRICS[name].chart_title) for column, name in charted}
    spectra, paths = panel(1, 0, "Latest spectrum"), panel(1, 1, "Path (○ first check  ● latest)")
    for name, axes in curves.items():
        panels.metric_axes(axes, name, limit)
        panels.padded_time_axis(axes, clock, *histories)
    panels.spectrum_axes(spectra, limit)
    panels.path_axes(paths, metric, limit)

    for index, (run, reports) in enumerate(runs.items()):
        lap, colour = divmod(index, len(PALETTE))
        style = {"color": PALETTE[colour], "linestyle": _DASHES[lap % len(_DASHES)]}
        _key_entry(figure, index, run, style)
        for name, axes in curves.items():
            panels.curve(axes, clock, reports, name, **style)
        panels.line(spectra, reports[-1].spectrum_ranks, eigenvalues(reports[-1]), **style)
        panels.path(paths, reports, metric, **style)
    return figure


def _key_entry(figure: Figure, index: int, run: str, style: dict[str, Any]) -> None:
    row, column = divmod(index, 2)
    left, top = 70 + 450 * column, 20 + _KEY_ROW * row
    y = 1 - top / figure.bbox.height
    figure.add_artist(Line2D([(left - 45) / _WIDTH, (left - 8) / _WIDTH], [y, y], lw=3, **style))
    write(figure, left, top, printable(run, 44), va="center")
