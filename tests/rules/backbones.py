"""Real reports of rows with a known number of directions, marked as a monitor marks a backbone."""

from dataclasses import replace

import torch

from uniformity_monitor import analyze
from uniformity_monitor._core.metric_table import ALLOWED_DIMS, SAVED_ROWS, WARNS_ONLY, WEIGHT_SPIKE
from uniformity_monitor.rules import replay
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._verdict import verdict_inputs

WIDTH = 64
BACKBONE = {WARNS_ONLY: 1, ALLOWED_DIMS: WIDTH}
UNTRAINED, PRETRAINED = 1.0, 2.0


def rows(directions=WIDTH, n=256, width=WIDTH):
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q[:directions]
    return torch.randn(n, directions, generator=generator) @ basis


def of_a_layer(z, keys=BACKBONE, **options):
    report = analyze(z, **options)
    reference = {name: value for name, value in report.reference.items() if name != SAVED_ROWS}
    return replace(report, reference=reference | keys)


def judge(start, checks, spike=UNTRAINED, rules=None):
    """Return a run's alerts, as (epoch, rule, severity), and its last status."""
    baseline = start and replace(
        start, epoch=0, step=0, reference={**start.reference, WEIGHT_SPIKE: spike}
    )
    reports = [replace(r, epoch=i, step=100 * (i + 1)) for i, r in enumerate(checks)]
    alerts = replay(reports, rules, "backbone", baseline=baseline)
    verdict = verdict_inputs(alerts, {"backbone": Track(reports, baseline).history()}).verdict()
    return [(alert.epoch, alert.rule, alert.severity) for alert in alerts], verdict.status


def status_alone(report):
    """Return the status of a lone evaluation."""
    return verdict_inputs([], {"backbone": Track([report], None).history()}).verdict().status
