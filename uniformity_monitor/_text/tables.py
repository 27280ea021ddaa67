"""A report as the table that `inspect`, `print` and a notebook show."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from html import escape

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.digits import in_digits
from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import TRAINING_LOSS, directions_used
from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor.rules._readings import QUALITIES, count
from uniformity_monitor.rules._snapshot import snapshot_alerts
from uniformity_monitor.rules._status import Status
from uniformity_monitor.rules._verdict import run_verdict

Rows = Sequence[Sequence[str]]

_VERDICTS: Mapping[Status, str] = {
    "healthy": "healthy, no collapse detected",
    "cannot_judge": "cannot judge",
    "warning": "warning",
    "collapsed": "collapsed",
}
_COUNTS = ("zero_rows", "non_finite_rows", "skipped_batches")


def number(value: float | None) -> str:
    """Format a metric with four significant digits, or as a whole number if it is large."""
    return "" if value is None else in_digits(value + 0.0, 4)


def shown(report: Measurement, metric: str) -> str:
    """Format one metric. A report with no usable row holds placeholders, which are not shown."""
    if (
        metric in report.metrics
        and not report.n_samples
        and metric not in (*_COUNTS, TRAINING_LOSS)
    ):
        return "not finite" if count(report, "non_finite_rows") else "no rows"
    return number(report.metrics.get(metric))


def aligned(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def snapshot_status(report: Measurement) -> Status:
    """Return the status that one report shows without a history."""
    return run_verdict(snapshot_alerts("", report)).status


def metrics_text(report: Measurement) -> str:
    tables = [aligned(rows) for rows in (_rows(report), group_rows(report)) if rows]
    return "\n\n".join([_size(report), *tables]) + "\n"


def group_rows(report: Measurement) -> Rows:
    """Return a header and a row for each group, the lowest spread first, or [] if it has none."""
    groups = sorted(report.groups, key=lambda g: math.inf if g.spread is None else g.spread)
    rows = [
        (g.name, f"{g.n_samples:,}", *map(number, (g.spread, g.rank, g.quality))) for g in groups
    ]
    return [("group", "samples", "spread", "rank", "quality"), *rows] if rows else []


def verdict_text(report: Measurement, name: str = "", alerts: Sequence[Alert] | None = None) -> str:
    """Format the verdict that follows from `alerts`, or else from the report alone."""
    headline, *reasons = _verdict(report, name, alerts)
    return "\n".join([headline, *(textwrap.indent(textwrap.fill(r, 78), "  ") for r in reasons)])


def side_by_side(reports: Mapping[str, Measurement]) -> str:
    metrics = dict.fromkeys(name for report in reports.values() for name in report.metrics)
    rows = [
        ("metric", *reports),
        ("samples", *(f"{report.n_samples:,}" for report in reports.values())),
        ("dimensions", *(f"{report.dim:,}" for report in reports.values())),
        *((name, *(shown(report, name) for report in reports.values())) for name in metrics),
    ]
    return aligned(rows) + "\n"


def report_text(report: Measurement) -> str:
    return "\n".join([metrics_text(report), verdict_text(report)]).rstrip()


def report_html(report: Measurement) -> str:
    headline, *reasons = map(escape, _verdict(report))
    return "".join(
        [
            f"<div><p>{_size(report)}</p>",
            *(_html_table(rows) for rows in (_rows(report), group_rows(report)) if rows),
            f"<p><strong>{headline}</strong></p>",
            *(f"<p>{reason}</p>" for reason in reasons),
            "</div>",
        ]
    )


def _html_table(rows: Rows) -> str:
    header, *body = [list(map(escape, row)) for row in rows]
    cells = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
    return f"<table><tr><th>{'</th><th>'.join(header)}</th></tr>{cells}</table>"


def _size(report: Measurement) -> str:
    when = f", at {moment(report.epoch, report.step)}" if is_from_training(report) else ""
    return f"{report.n_samples:,} samples, {report.dim:,} dimensions{when}"


def _rows(report: Measurement) -> Rows:
    # Quality comes first, since it is the most informative.
    names = sorted(report.metrics, key=lambda name: name not in QUALITIES)
    references = report.reference if report.n_samples else {}
    rows = [(name, shown(report, name), number(references.get(name))) for name in names]
    return [("metric", "value", "if isotropic"), *rows]


def _verdict(
    report: Measurement, name: str = "", alerts: Sequence[Alert] | None = None
) -> list[str]:
    """Return the verdict's headline, followed by the reasons for it."""
    try:
        alerts = snapshot_alerts(name, report) if alerts is None else alerts
    except KeyError as error:
        return [f"No verdict, since the report lacks {error}."]
    scope = f" on {name}" if name else " on this check alone" if is_from_training(report) else ""
    verdict = _VERDICTS[run_verdict(alerts).status]
    messages, used = [alert.message for alert in alerts], directions_used(report)
    is_stated = not used or any(used in message for message in messages)
    return [f"Verdict{scope}: {verdict}", *messages, *([] if is_stated else [f"It {used}."])]
