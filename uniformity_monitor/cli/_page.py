"""The `report` command, which compares runs on one self-contained HTML page."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
import jinja2

from uniformity_monitor._core.metric_table import HEADLINES, METRICS, TRAINING_LOSS
from uniformity_monitor._core.position import is_from_training, moment
from uniformity_monitor._core.recovery import describe_detours
from uniformity_monitor._record.record import Record
from uniformity_monitor._text.tables import group_rows, shown, snapshot_status
from uniformity_monitor.cli._console import note, print_table, require_writable
from uniformity_monitor.cli._names import labels_of, shortened
from uniformity_monitor.cli._ranking import (
    RankedRun,
    at_the_damaged_layer,
    caveats,
    default_metric,
    rank,
    ranked_by,
    why_not_the_backbone,
)
from uniformity_monitor.cli._runs import load_runs
from uniformity_monitor.report import Report
from uniformity_monitor.rules._outcome import SHOWN_QUALITIES
from uniformity_monitor.rules._readings import QUALITIES, RANK
from uniformity_monitor.rules._status import MISWIRED
from uniformity_monitor.rules._words import measured_in, subject_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RUNS_WITH_PICTURES = 10
"""How many runs get their own pictures, which take most of the time and of the page's size."""
_SPARK_POINTS = 50
_LONGEST_VALUE, _SHOWN_SETTINGS = 24, 6


def write_page(
    runs: Sequence[str],
    *,
    output: Path,
    layer: str | None,
    by: str | None,
    tracking_uri: str | None,
) -> None:
    """Write the page, and print the ranking."""
    require_writable(output, map(Path, runs))
    standings = rank(load_runs(runs, tracking_uri), layer, by)
    notes = [*(why_not_the_backbone(standings, by) if layer is None else []), *caveats(standings)]
    by = by or default_metric(standings)
    output.write_text(_render(standings, by, notes), encoding="utf-8", errors="backslashreplace")
    _print_ranking(standings, by)
    for s in standings:
        # The status is the whole run's, but the table suggests that it is the compared layer's.
        alert, verdict = s.run.verdict.alert, s.run.verdict
        if alert and alert.layer != s.layer and alert.rule != MISWIRED:
            note(f"The status of {s.run.name} comes from another layer: {verdict.cause}.")
    for caveat in notes:
        note(caveat)
    click.echo(f"Wrote {output}")


def _print_ranking(standings: Sequence[RankedRun], by: str) -> None:
    columns = {
        "#": [str(place) for place in range(1, len(standings) + 1)],
        "run": [s.run.name for s in standings],
        "layer": [s.layer for s in standings],
        "status": [str(s.status) for s in standings],
        by: [shown(s.latest, by) for s in standings],
        "at the start": [shown(s.baseline, by) if s.baseline else "" for s in standings],
        "change": [s.trend(by) for s in standings],
    }
    filled = [[title, *cells] for title, cells in columns.items() if title == by or any(cells)]
    print_table(list(zip(*filled, strict=True)))
    click.echo(f"Ranked by {ranked_by(standings, by)}.")


def _render(standings: Sequence[RankedRun], by: str, notes: Sequence[str]) -> str:
    from uniformity_monitor import _plots as plots

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("uniformity_monitor.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        shown=shown,
        png=_png,
        columns=_columns,
        spark=_sparkline,
        lowered=_lowered,
        facts=measured_in,
        subject=subject_of,
    )
    environment.tests.update(dated=is_from_training)
    shaped = at_the_damaged_layer(standings)

    def curves(runs: Sequence[RankedRun]) -> tuple[str, Sequence[Sequence[Report]]]:
        baselines = [s.run.log.baseline.get(s.layer) for s in runs]
        name = " or ".join(dict.fromkeys(s.layer for s in runs))
        return name, plots.from_the_start([s.reports for s in runs], baselines)

    # The best runs and the worst.
    ends = [*standings[: _RUNS_WITH_PICTURES // 2], *standings[-_RUNS_WITH_PICTURES // 2 :]]
    return environment.get_template("page.html").render(
        standings=standings,
        pictured={id(standing) for standing in ends},
        charts=plots.comparison_charts(curves(standings), curves(shaped)),
        shaped=shaped,
        layers=list(dict.fromkeys(s.layer for s in standings)),
        caveats=notes,
        ranked_by=ranked_by(standings, by),
        settings=_differences([s.run.log.hyperparameters for s in standings]),
        metrics=_leading(by, [s.latest for s in standings]),
        labels=labels_of([s.run.name for s in standings]),
        rank=RANK,
        loss=TRAINING_LOSS,
        info=METRICS,
        by=by,
        by_quality=by in QUALITIES,
        plots=plots,
        **{f.__name__: f for f in (id, moment, snapshot_status, group_rows, describe_detours)},
    )


def _differences(runs: Sequence[Mapping[str, str]]) -> list[str]:
    """Return, for each run, the hyperparameters that differ from those of the other runs."""
    names = dict.fromkeys(name for run in runs for name in run)
    varied = [name for name in names if len({run[name] for run in runs if name in run}) > 1]
    # Long values go last: they are mostly folders and names, which differ in every run.
    varied.sort(key=lambda name: max(len(run.get(name, "")) for run in runs) > _LONGEST_VALUE)
    pairs = ([f"{k}={_value(run[k])}" for k in varied if k in run] for run in runs)
    return [", ".join(own[:_SHOWN_SETTINGS]) for own in pairs]


def _value(text: str) -> str:
    with suppress(ValueError):
        return text if text.isdigit() else f"{float(text):.3g}"
    return shortened(text, _LONGEST_VALUE)


def _lowered(log: Record) -> str:
    """Return words for a learning rate that has replaced that of the hyperparameters."""
    rates = [*(each.rate for each in log.resumes), *(each.learning_rate for each in log.recoveries)]
    rate = min(filter(None, rates), default=None)
    return f"learning rate replaced by at most {rate:g}" if rate else ""


def _leading(by: str, reports: Sequence[Report]) -> list[str]:
    """Return the metric that ranks the runs, with one quality, one rank and the loss."""
    measured = {name for report in reports for name in report.metrics}
    kinds = [
        (by, *SHOWN_QUALITIES) if by in QUALITIES else SHOWN_QUALITIES,
        (RANK,),
        (TRAINING_LOSS,),
    ]
    firsts = (next((name for name in kind if name in measured), by) for kind in kinds)
    return list(dict.fromkeys([by, *firsts]))


def _columns(reports: Sequence[Report]) -> list[str]:
    """Return the metrics that a table shows for these reports, with quality first."""
    measured = {name for report in reports for name in report.metrics}
    wanted = [*QUALITIES, RANK, TRAINING_LOSS, *HEADLINES, "modality_gap"]
    return [name for name in wanted if name in measured]


def _sparkline(reports: Sequence[Report], metric: str) -> str:
    """Return the points of an SVG sparkline, scaled from zero to the metric's extreme."""
    from uniformity_monitor._plots.series import spaced

    some = [r for r in spaced(reports, _SPARK_POINTS) if r.n_samples and metric in r.metrics]
    values = [report.metrics[metric] for report in some]
    low, high = min([0, *values]), max([0, *values])
    across, up = 80 / max(len(values) - 1, 1), 18 / (high - low or 1)
    return " ".join(f"{i * across:.0f},{19 - up * (v - low):.0f}" for i, v in enumerate(values))


def _png(figure: Figure) -> str:
    from PIL import Image

    from uniformity_monitor._plots import to_array

    buffer = io.BytesIO()
    # A palette takes a third of the space.
    picture = Image.fromarray(to_array(figure)).quantize(256, Image.Quantize.FASTOCTREE)
    picture.save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
