"""The `report` command: runs in, one self-contained HTML page out."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import jinja2

from uniformity_monitor._base.moments import moment
from uniformity_monitor._measure.table import HEADLINES
from uniformity_monitor.cli._console import note, number, print_table, require_writable
from uniformity_monitor.cli._ranking import Standing, caveats, rank
from uniformity_monitor.cli._runs import load_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_page(
    runs: Sequence[str], *, output: Path, layer: str | None, by: str, tracking_uri: str | None
) -> None:
    """Write the page, and print the ranking."""
    require_writable(output, map(Path, runs))
    standings = rank(load_runs(runs, tracking_uri), layer, by)
    output.write_text(_render(standings, by), encoding="utf-8", errors="backslashreplace")
    rows = [
        (str(place), s.run.name, s.layer, s.status, number(s.latest.metrics.get(by)))
        for place, s in enumerate(standings, 1)
    ]
    print_table([("#", "run", "layer", "status", by), *rows])
    for caveat in caveats(standings):
        note(caveat)
    click.echo(f"Wrote {output}")


def _render(standings: Sequence[Standing], by: str) -> str:
    from uniformity_monitor import _plots as plots

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("uniformity_monitor.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, png=_png)
    return environment.get_template("page.html").render(
        standings=standings,
        histories={s.run.name: s.reports for s in standings},
        layers=list(dict.fromkeys(s.layer for s in standings)),
        caveats=caveats(standings),
        metrics={name: info.title for name, info in HEADLINES.items()},
        by=by,
        higher_is_better=HEADLINES[by].better == "higher",
        moment=moment,
        plots=plots,
    )


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=figure.dpi)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
