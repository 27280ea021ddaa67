"""Prints the reports of `inspect`, and the verdict on each alone or against a baseline."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from uniformity_monitor._text.tables import (
    aligned,
    group_rows,
    metrics_text,
    side_by_side,
    verdict_text,
)
from uniformity_monitor.cli._console import note
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._against import alerts_against
from uniformity_monitor.rules._readings import QUALITIES
from uniformity_monitor.rules._status import Status
from uniformity_monitor.rules._verdict import run_verdict

if TYPE_CHECKING:
    from uniformity_monitor.cli._neighbours import NeighbourOverlap

_NEAR_CHANCE = 2


def show(reports: Mapping[str, Report], as_json: bool) -> None:
    if len(reports) == 1:
        (report,) = reports.values()
        click.echo(report.to_json() if as_json else metrics_text(report))
        click.echo(verdict_text(report), err=as_json)
        return
    if as_json:
        for name, report in reports.items():
            click.echo(json.dumps({"file": name, **report.to_dict()}))
    else:
        click.echo(side_by_side(reports))
        for name, report in reports.items():
            if report.groups:
                click.echo(f"{name}\n{aligned(group_rows(report))}\n")
    for name, report in reports.items():
        click.echo(verdict_text(report, name), err=as_json)


def show_against_baseline(
    reports: Mapping[str, Report], kept: Mapping[str, NeighbourOverlap | None], as_json: bool
) -> list[Status]:
    """Print each report against the last one, which is the baseline, and return the statuses."""
    *_, (baseline_name, baseline) = reports.items()
    if not as_json:
        click.echo(side_by_side({baseline_name: baseline, **reports}))
    if not any(metric in each.metrics for each in reports.values() for metric in QUALITIES):
        note("Without --labels or second views only the shapes are compared, and noise would pass.")
    statuses = []
    for name, own in kept.items():
        report = reports[name]
        alerts = alerts_against(name, report, baseline)
        if own and own.share < _NEAR_CHANCE * own.chance < 1 / 2:
            text = (
                "Hardly a neighbour is kept. The embeddings are damaged, or are in another order."
            )
            alerts.append(Alert(layer=name, rule="neighbours", severity="warning", message=text))
        if as_json:
            beside = {"baseline": baseline.to_dict(), "neighbours_kept": own and own.share}
            click.echo(json.dumps({"file": name, **report.to_dict(), **beside}))
        elif report.groups:
            click.echo(f"{name}\n{aligned(group_rows(report))}\n")
        lines = [
            verdict_text(report, f"{name} beside {baseline_name}", alerts),
            f"  {own}" if own else "",
        ]
        click.echo("\n".join(filter(None, lines)), err=as_json)
        statuses.append(run_verdict(alerts).status)
    return statuses
