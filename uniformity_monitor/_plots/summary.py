"""A summary card with the run's verdict and a layer's history. It stays readable at 244 pixels."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from uniformity_monitor._core.message import sentence, sentences
from uniformity_monitor._core.metric_table import with_loss_as_a_metric
from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    FAINT,
    GREY,
    INK,
    STATUS_COLOURS,
    add_text,
    new_figure,
    printable,
)
from uniformity_monitor._plots.measures import (
    ROW_HEIGHT,
    against_the_first_check,
    draw_measure,
    hide_time_axis,
    measures_of,
)
from uniformity_monitor._plots.series import TimeScale, latest
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._verdict import RunVerdict, run_verdict
from uniformity_monitor.rules._words import measured_in, problem_of

_WIDTH, _BANNER, _MARGIN = 420, 52, 10
_LINE, _LINE_HEIGHT = 52, 17
"""The characters in a line of text, and its pixels."""
_BOLD_LINE = 46
_LAYER_TOP, _TIME_AXIS = 172, 38
"""What lies above the layer's top is about the whole run."""


def summary_figure(
    layer: str,
    reports: Sequence[Report],
    alerts: Sequence[Alert],
    verdict: RunVerdict | None = None,
    baseline: Report | None = None,
    *,
    caption: str = "",
    story: str = "",
) -> Figure:
    """Draw the summary card. `verdict` is the whole run's, and by default that of `alerts`.

    A `caption` marks a picture that is not of the fit. `story` describes its rollbacks and resumes.
    """
    reports = list(map(with_loss_as_a_metric, reports))
    now, verdict = latest(reports), verdict or run_verdict(alerts)
    elsewhere = verdict.alert is not None and verdict.alert.layer != layer
    measures = measures_of(reports, baseline, None if elsewhere else verdict.fall)
    height = _LAYER_TOP + 8 + ROW_HEIGHT * len(measures) + _TIME_AXIS
    figure = new_figure(_WIDTH, height, zoom=1.5)
    _banner(figure, layer, now, verdict, caption, height)
    text = printable(_reason(verdict, story), 1000)
    lines = textwrap.wrap(text, _LINE, max_lines=4, placeholder=" …")
    add_text(figure, _MARGIN, _BANNER + 7, "\n".join(lines), size=10, linespacing=1.2)
    _run_quality(figure, verdict, _BANNER + 9 + _LINE_HEIGHT * len(lines))
    rule = 1 - _LAYER_TOP / height
    figure.add_artist(Line2D([0, 1], [rule, rule], color=FAINT, linewidth=1, linestyle="-"))
    own = [alert for alert in alerts if alert.layer == layer]
    for place, measure in enumerate(measures):
        axes = draw_measure(figure, _LAYER_TOP + 8 + ROW_HEIGHT * place, measure, reports)
        panels.mark_alerts(axes, TimeScale.of(reports), reports, own, markers=place == 0)
        if place < len(measures) - 1:
            hide_time_axis(axes)
    return figure


def path_figure(layer: str, reports: Sequence[Report]) -> Figure:
    """Draw uniformity over the run, with alignment or, without a second view, the spread."""
    now = latest(reports)
    names = [name for name in ("uniformity", "alignment", "spread") if name in now.metrics][:2]
    figure = new_figure(_WIDTH, 36 + ROW_HEIGHT * len(names) + _TIME_AXIS, zoom=1.5)
    add_text(figure, _MARGIN, 7, printable(layer, 35), size=12, weight="bold")
    for place, name in enumerate(names):
        measure = against_the_first_check(name, reports)
        axes = draw_measure(figure, 36 + ROW_HEIGHT * place, measure, reports)
        if place < len(names) - 1:
            hide_time_axis(axes)
    return figure


def _reason(verdict: RunVerdict, story: str) -> str:
    """The banner says since when, and the rows below give the numbers."""
    if (alert := verdict.alert) is None:
        return story or verdict.stop_reason or "No alert is open."
    return sentences(
        sentence(verdict.cause), alert.diagnosis or sentence(measured_in(alert)), story
    )


def _banner(
    figure: Figure, layer: str, now: Report, verdict: RunVerdict, caption: str, height: int
) -> None:
    headline, fill = verdict.headline, STATUS_COLOURS[verdict.status]
    if verdict.alert and verdict.status == "cannot_judge":
        headline += f": {problem_of(verdict.alert)}"
    elif verdict.alert and verdict.alert.layer != layer:
        headline = f"{printable(verdict.alert.layer, 16)}: {headline.lower()}"
    if caption:
        headline, fill = caption, GREY
    when = f" at {moment(now.epoch, now.step)}" if is_from_training(now) else ""
    fact = f"run stopped{when}" if verdict.stop_reason else f"checked{when}" if when else ""
    facts = [printable(layer, max(50 - len(fact), 14)), fact]
    share, ink = _BANNER / height, INK if fill == STATUS_COLOURS["warning"] else "white"
    figure.add_artist(Rectangle((0, 1 - share), 1, share, facecolor=fill, linewidth=0))
    size = min(15, 470 / len(headline))
    add_text(figure, _MARGIN, 7, headline, size=size, weight="bold", color=ink)
    add_text(figure, _MARGIN, 32, " · ".join(filter(None, facts)), size=10, color=ink)


def _run_quality(figure: Figure, verdict: RunVerdict, top: int) -> None:
    """Say how the run's leading layer has fared, whichever layer the card is of."""
    if (scored := verdict.scored) is None:
        return
    words, bracket, numbers = str(scored.quality).partition(" (")
    _heading(figure, top, f"{printable(scored.key, 20)} {words}")
    add_text(figure, _MARGIN, top + _LINE_HEIGHT, (bracket + numbers).strip(), size=10)


def _heading(figure: Figure, top: int, text: str) -> None:
    """Write one line. A long one is not bold, which leaves room for larger letters."""
    weight = "bold" if len(text) <= _BOLD_LINE else "normal"
    add_text(figure, _MARGIN, top, text, size=min(10, 10 * _LINE / len(text)), weight=weight)
