"""One sheet that says whether a layer is collapsing, and since when."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from uniformity_monitor._base.moments import moment
from uniformity_monitor._measure.table import CHARTED
from uniformity_monitor._plots import panels
from uniformity_monitor._plots.canvas import (
    GREY,
    INK,
    STATUS_COLOURS,
    new_axes,
    new_figure,
    printable,
    write,
)
from uniformity_monitor._plots.series import Clock, latest, rank_limit
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._status import Status, status_of, worst_open_alert

_WIDTH, _HEIGHT, _BANNER = 900, 600, 84
_HEADLINES: dict[Status, str] = {
    "healthy": "No collapse detected",
    "cannot_judge": "Cannot judge",
    "warning": "Warning",
    "collapsed": "Collapsed",
}


def summary_figure(
    layer: str,
    reports: Sequence[Report],
    alerts: Sequence[Alert],
    stop_reason: str | None = None,
) -> Figure:
    """The verdict and its reason, the latest numbers, the spectrum and the effective rank."""
    now, figure = latest(reports), new_figure(_WIDTH, _HEIGHT)
    alert = worst_open_alert(layer, alerts)
    _banner(figure, layer, now, alert, stopped=bool(stop_reason))
    reason = alert.message if alert else stop_reason or f"No alert is open at check {len(reports)}."
    lines = textwrap.wrap(printable(reason, 1000), 108, max_lines=3, placeholder=" …")
    write(figure, 20, _BANNER + 12, "\n".join(lines), size=10, linespacing=1.35)
    _numbers(figure, now)

    write(figure, 70, 262, "Spectrum (dashed: isotropic)", weight="bold")
    panels.spectrum_panel(new_axes(figure, 70, 290, 350, 255), reports)
    write(figure, 520, 262, "Effective rank (▼ warning  ✖ critical)", weight="bold")
    axes, clock = new_axes(figure, 520, 290, 350, 255), Clock.of(reports)
    panels.metric_axes(axes, "effective_rank", rank_limit(now))
    panels.padded_time_axis(axes, clock, reports)
    panels.curve(axes, clock, reports, "effective_rank")
    panels.mark_alerts(axes, clock, reports, [a for a in alerts if a.layer == layer])
    return figure


def _banner(figure: Figure, layer: str, now: Report, alert: Alert | None, stopped: bool) -> None:
    status = status_of(alert) if alert else "healthy"
    headline = _HEADLINES[status]
    facts = [printable(layer, 28)]
    if alert and status == "cannot_judge":
        headline += f": {alert.rule.replace('_', ' ')}"
    elif alert:
        facts.append(printable(alert.rule.replace("_", " "), 24))
        if alert.since_epoch is not None or alert.since_step is not None:
            headline += f" since {moment(alert.since_epoch, alert.since_step)}"
    if now.epoch is not None or now.step is not None:
        facts.append(f"{'run stopped' if stopped else 'checked'} at {moment(now.epoch, now.step)}")
    elif stopped:
        facts.append("run stopped")

    share = _BANNER / _HEIGHT
    fill, ink = STATUS_COLOURS[status], INK if status == "warning" else "white"
    figure.add_artist(Rectangle((0, 1 - share), 1, share, facecolor=fill, linewidth=0))
    write(figure, 20, 13, headline, size=22, weight="bold", color=ink)
    write(figure, 20, 56, "  ·  ".join(facts), size=12, color=ink)


def _numbers(figure: Figure, now: Report) -> None:
    cells = [("rows × width", f"{now.n_samples}×{now.dim}", "")]
    for metric, info in CHARTED.items():
        if metric in now.metrics and now.n_samples:
            reference = now.reference.get(metric)
            isotropic = "" if reference is None else f"isotropic {_number(reference)}"
            cells.append((info.label, _number(now.metrics[metric]), isotropic))
    for column, (label, value, isotropic) in enumerate([*cells[1:], cells[0]]):
        left = 20 + 140 * column
        write(figure, left, 184, label, size=10, color=GREY, va="baseline")
        write(figure, left, 212, value, size=17, va="baseline")
        write(figure, left, 232, isotropic, size=9, color=GREY, va="baseline")


def _number(value: float) -> str:
    text = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return text.replace("-", "−")
