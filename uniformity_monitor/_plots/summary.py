"""One card with the run's verdict and a layer's course. It stays readable at 325 pixels."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from uniformity_monitor._base.moments import is_dated, moment
from uniformity_monitor._measure.table import METRICS
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    GREY,
    INK,
    STATUS_COLOURS,
    new_axes,
    new_figure,
    note,
    printable,
    write,
)
from uniformity_monitor._plots.series import Clock, latest, rank_limit
from uniformity_monitor._text.tables import shown
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._verdict import Quality, RunVerdict, run_verdict

_WIDTH, _HEIGHT, _BANNER, _MARGIN = 420, 370, 52, 10
_SHAPE = ("effective_rank", "spread", "uniformity", "modality_gap", "alignment")
_EVIDENCE = {"dimensional_collapse": "centred_effective_rank", "complete_collapse": "spread"}
"""From scratch, quality may be as low before a collapse as after, so its curve shows nothing."""


def summary_figure(
    layer: str,
    reports: Sequence[Report],
    alerts: Sequence[Alert],
    stop_reason: str | None = None,
    baseline: Report | None = None,
    *,
    caption: str = "",
) -> Figure:
    """`alerts` are the whole run's. A `caption` marks a picture that is not of the fit's course."""
    now, figure = latest(reports), new_figure(_WIDTH, _HEIGHT, zoom=1.5)
    verdict = run_verdict(alerts, stop_reason)
    _banner(figure, layer, now, verdict, caption)
    elsewhere = verdict.alert is not None and verdict.alert.layer != layer
    reason = verdict.reason.removeprefix(f"Since {verdict.since}: ") or "No alert is open."
    text = printable(f"{verdict.cause}. {reason}" if elsewhere else reason, 1000)
    lines = textwrap.wrap(text, 52, max_lines=4, placeholder=" …")
    write(figure, _MARGIN, _BANNER + 7, "\n".join(lines), size=10, linespacing=1.2)
    quality = Quality.of(now, baseline)
    _numbers(figure, now, baseline, quality)

    usual = quality.metric if quality else "effective_rank"
    metric = _EVIDENCE.get(verdict.alert.rule, usual) if verdict.alert and not elsewhere else usual
    metric = metric if metric in now.metrics else usual
    axes, clock = new_axes(figure, 66, 205, 340, 118), Clock.of(reports)
    panels.metric_axes(axes, metric, rank_limit(now))
    # The longest label must stay below the numbers.
    axes.yaxis.label.set(size=9.5, y=0.4 if len(METRICS[metric].label) > 16 else 0.5)
    panels.padded_time_axis(axes, clock, reports)
    if baseline and metric in baseline.metrics and baseline.n_samples:
        axes.axhline(baseline.metrics[metric], **panels.DASHED)
        note(axes, 1, -0.33, "dashed: the start", ha="right")
    panels.curve(axes, clock, reports, metric)
    panels.mark_alerts(axes, clock, reports, [a for a in alerts if a.layer == layer])
    return figure


def _banner(figure: Figure, layer: str, now: Report, verdict: RunVerdict, caption: str) -> None:
    headline, fill = verdict.headline, STATUS_COLOURS[verdict.status]
    if verdict.alert and verdict.status == "cannot_judge":
        headline += f": {verdict.alert.rule.replace('_', ' ')}"
    if caption:
        headline, fill = caption, GREY
    when = f" at {moment(now.epoch, now.step)}" if is_dated(now) else ""
    fact = f"run stopped{when}" if verdict.stop_reason else f"checked{when}" if when else ""
    facts = [printable(layer, max(50 - len(fact), 14)), fact]
    share, ink = _BANNER / _HEIGHT, INK if fill == STATUS_COLOURS["warning"] else "white"
    figure.add_artist(Rectangle((0, 1 - share), 1, share, facecolor=fill, linewidth=0))
    size = min(15, 470 / len(headline))
    write(figure, _MARGIN, 7, headline, size=size, weight="bold", color=ink)
    write(figure, _MARGIN, 32, " · ".join(filter(None, facts)), size=10, color=ink)


def _numbers(figure: Figure, now: Report, baseline: Report | None, quality: Quality | None) -> None:
    wanted = [quality.metric, *_SHAPE] if quality else _SHAPE
    for column, metric in enumerate([name for name in wanted if name in now.metrics][:3]):
        left = _MARGIN + 138 * column
        if baseline and metric in baseline.metrics:
            beside = f"from {_number(baseline, metric)}"
        elif metric in now.reference and now.n_samples:
            beside = f"isotropic {_number(replace(now, metrics=now.reference), metric)}"
        else:
            beside = ""
        write(figure, left, 145, METRICS[metric].label, size=10, color=GREY, va="baseline")
        write(figure, left, 167, _number(now, metric), size=15, weight="bold", va="baseline")
        write(figure, left, 184, beside, size=10, color=GREY, va="baseline")


def _number(report: Report, metric: str) -> str:
    value = report.metrics[metric]
    if not report.n_samples:
        return shown(report, metric)
    return (f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}").replace("-", "−")
