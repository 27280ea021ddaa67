"""A summary card with the run's verdict and a layer's history. It stays readable at 244 pixels."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from uniformity_monitor._core.alert import without_onset
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    FAINT,
    GREY,
    INK,
    STATUS_COLOURS,
    add_text,
    annotate,
    new_axes,
    new_figure,
    printable,
)
from uniformity_monitor._plots.series import TimeScale, latest, rank_limit
from uniformity_monitor._text.tables import shown
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._outcome import Quality
from uniformity_monitor.rules._readings import RANK
from uniformity_monitor.rules._verdict import RunVerdict, run_verdict

_WIDTH, _HEIGHT, _BANNER, _MARGIN = 420, 437, 52, 10
_LINE, _LINE_HEIGHT = 52, 17
"""The characters in a line of text, and its pixels."""
_BOLD_LINE = 46
_LAYER_TOP = 172
"""What lies above is about the run, and what lies below is about the layer."""
_SHAPE = ("effective_rank", "spread", "uniformity", "modality_gap", "alignment")
_UNCHARTED = ("mean_norm", "modality_gap")
"""These metrics have no fixed range to draw an axis for."""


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
    now, figure = latest(reports), new_figure(_WIDTH, _HEIGHT, zoom=1.5)
    verdict = verdict or run_verdict(alerts)
    _banner(figure, layer, now, verdict, caption)
    elsewhere = verdict.alert is not None and verdict.alert.layer != layer
    # The banner already says since when.
    reason = without_onset(verdict.alert) if verdict.alert else verdict.reason
    reason = " ".join(filter(None, [reason or "No alert is open.", story]))
    text = printable(f"{verdict.cause}. {reason}" if elsewhere else reason, 1000)
    lines = textwrap.wrap(text, _LINE, max_lines=4, placeholder=" …")
    add_text(figure, _MARGIN, _BANNER + 7, "\n".join(lines), size=10, linespacing=1.2)
    _run_quality(figure, verdict, _BANNER + 9 + _LINE_HEIGHT * len(lines))
    _layer_heading(figure, layer, now)
    quality = Quality.of(now, baseline)
    usual = [quality.metric, *_SHAPE] if quality else list(_SHAPE)
    fall = None if elsewhere else verdict.fall
    wanted = dict.fromkeys([fall.metric, *usual] if fall else usual)
    if RANK in wanted:
        # The uncentred rank can rise while the centred one falls, which reads as a contradiction.
        wanted.pop("effective_rank")
    metrics = [name for name in wanted if name in now.metrics]
    levels = dict(baseline.metrics) if baseline and baseline.n_samples else {}
    levels |= {fall.metric: fall.level} if fall and fall.level is not None else {}
    _numbers(figure, now, metrics[:3], levels)

    metric = next(name for name in metrics if name not in _UNCHARTED)
    axes, time_scale = new_axes(figure, 66, _LAYER_TOP + 100, 340, 118), TimeScale.of(reports)
    panels.metric_axes(axes, metric, rank_limit(now))
    # The longest label must stay below the numbers.
    axes.yaxis.label.set(size=9.5, y=0.4 if len(METRICS[metric].label) > 16 else 0.5)
    panels.padded_time_axis(axes, time_scale, reports)
    if metric in levels:
        axes.axhline(levels[metric], **panels.DASHED)
        at_the_start = baseline is not None and baseline.metrics.get(metric) == levels[metric]
        annotate(
            axes, 1, -0.33, f"dashed: {'the start' if at_the_start else 'its level'}", ha="right"
        )
    panels.curve(axes, time_scale, reports, metric)
    panels.mark_rollbacks(axes, time_scale, reports)
    panels.mark_alerts(axes, time_scale, reports, [a for a in alerts if a.layer == layer])
    return figure


def _banner(figure: Figure, layer: str, now: Report, verdict: RunVerdict, caption: str) -> None:
    headline, fill = verdict.headline, STATUS_COLOURS[verdict.status]
    if verdict.alert and verdict.status == "cannot_judge":
        headline += f": {verdict.alert.rule.replace('_', ' ')}"
    elif verdict.alert and verdict.alert.layer != layer:
        headline = f"{printable(verdict.alert.layer, 16)}: {headline.lower()}"
    if caption:
        headline, fill = caption, GREY
    when = f" at {moment(now.epoch, now.step)}" if is_from_training(now) else ""
    fact = f"run stopped{when}" if verdict.stop_reason else f"checked{when}" if when else ""
    facts = [printable(layer, max(50 - len(fact), 14)), fact]
    share, ink = _BANNER / _HEIGHT, INK if fill == STATUS_COLOURS["warning"] else "white"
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


def _layer_heading(figure: Figure, layer: str, now: Report) -> None:
    height = 1 - _LAYER_TOP / _HEIGHT
    figure.add_artist(Line2D([0, 1], [height, height], color=FAINT, linewidth=1, linestyle="-"))
    _heading(figure, _LAYER_TOP + 8, f"{printable(layer, 20)} {panels.directions_label(now)}")


def _heading(figure: Figure, top: int, text: str) -> None:
    """Write one line. A long one is not bold, which leaves room for larger letters."""
    weight = "bold" if len(text) <= _BOLD_LINE else "normal"
    add_text(figure, _MARGIN, top, text, size=min(10, 10 * _LINE / len(text)), weight=weight)


def _numbers(
    figure: Figure, now: Report, metrics: Sequence[str], levels: Mapping[str, float]
) -> None:
    for column, metric in enumerate(metrics):
        left, label = _MARGIN + 138 * column, METRICS[metric].label
        if metric in levels:
            beside = f"from {_number(levels[metric])}"
        elif metric in now.reference and now.n_samples:
            beside = f"isotropic {_number(now.reference[metric])}"
        else:
            beside = ""
        value = _number(now.metrics[metric]) if now.n_samples else shown(now, metric)
        top, size = _LAYER_TOP + 42, min(10, 180 / len(label))
        add_text(figure, left, top, label, size=size, color=GREY, va="baseline")
        add_text(figure, left, top + 22, value, size=15, weight="bold", va="baseline")
        add_text(figure, left, top + 39, beside, size=10, color=GREY, va="baseline")


def _number(value: float) -> str:
    return (f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}").replace("-", "−")
