"""The summary card's rows: a number, what it is compared with, and its curve."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uniformity_monitor._core.digits import in_digits
from uniformity_monitor._core.metric_table import METRICS, TRAINING_LOSS
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import GREY, add_text, label_axis, new_axes
from uniformity_monitor._plots.series import TimeScale, leading_rank
from uniformity_monitor._text.tables import shown
from uniformity_monitor.report import Report
from uniformity_monitor.rules._counting import Problem
from uniformity_monitor.rules._outcome import SHOWN_QUALITIES
from uniformity_monitor.rules._readings import QUALITIES

ROW_HEIGHT = 73
_LEFT, _CHART_LEFT, _CHART_WIDTH, _CHART_HEIGHT = 10, 186, 220, 42


@dataclass(frozen=True)
class Measure:
    metric: str
    beside: str
    """What the number is compared with."""
    level: float | None = None
    """That value, which is drawn as a dashed line."""


def measures_of(
    reports: Sequence[Report], baseline: Report | None, fall: Problem | None
) -> list[Measure]:
    """Return the rank, the quality and the loss, behind any other measure that has fallen."""
    now = reports[-1]
    fallen = [fall.metric] if fall and fall.metric in now.metrics else []
    quality = [name for name in (*fallen, *SHOWN_QUALITIES) if name in QUALITIES]
    usual = [leading_rank(now), *[name for name in quality if name in now.metrics][:1]]
    names = [*(name for name in fallen if name not in usual), *usual, TRAINING_LOSS]
    start = baseline.metrics if baseline and baseline.n_samples else {}

    def measure(name: str) -> Measure:
        level = fall.level if fall and name == fall.metric else None
        if level is not None and level != start.get(name):
            return Measure(name, f"earlier: {number(level)}", level)
        if name == TRAINING_LOSS:
            return against_the_first_check(name, reports)
        # A sound network also loses the rank of its random weights.
        if name == leading_rank(now) and level is None:
            return Measure(name, f"of {now.dim:,} possible")
        if name in start:
            return Measure(name, f"at the start: {number(start[name])}", start[name])
        chance = now.reference.get(name) if name in QUALITIES else None
        return Measure(name, "" if chance is None else f"chance: {number(chance)}", chance)

    return [measure(name) for name in names if name in now.metrics]


def against_the_first_check(metric: str, reports: Sequence[Report]) -> Measure:
    first = next(each.metrics[metric] for each in reports if metric in each.metrics)
    return Measure(metric, f"first check: {number(first)}", first)


def draw_measure(figure: Figure, top: int, measure: Measure, reports: Sequence[Report]) -> Axes:
    now, metric, time_scale = reports[-1], measure.metric, TimeScale.of(reports)
    heading = METRICS[metric].chart_title
    value = number(now.metrics[metric]) if now.n_samples else shown(now, metric)
    add_text(figure, _LEFT, top, heading, size=min(10, 530 / len(heading)))
    add_text(figure, _LEFT, top + 41, value, size=17, weight="bold", va="baseline")
    add_text(figure, _LEFT, top + 59, measure.beside, size=10, color=GREY, va="baseline")
    axes = new_axes(figure, _CHART_LEFT, top + 22, _CHART_WIDTH, _CHART_HEIGHT)
    panels.fitted_axis(axes, metric, [reports], measure.level, ticks=2)
    panels.padded_time_axis(axes, time_scale, reports)
    if measure.level is not None:
        axes.axhline(measure.level, **panels.DASHED)
    panels.curve(axes, time_scale, reports, metric)
    panels.mark_rollbacks(axes, time_scale, reports)
    return axes


def hide_time_axis(axes: Axes) -> None:
    limits = axes.get_xlim()
    label_axis(axes.xaxis, "", dict.fromkeys(axes.get_xticks(), ""))
    axes.set_xlim(limits)


def number(value: float) -> str:
    return in_digits(value).replace("-", "−")
