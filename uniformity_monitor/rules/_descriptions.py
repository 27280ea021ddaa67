"""The numbers that show each kind of collapse, as text."""

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor.rules._readings import (
    RANK,
    count,
    directions_needed,
    is_zero,
    isotropic_rank,
    non_zero_share,
    rows_seen,
    size,
    view_distance,
)


def describe_spread(report: Measurement, level: float | None = None) -> str:
    if is_zero(report):
        return f"{count(report, 'zero_rows')} of {rows_seen(report)} rows are zero"
    fallen = f", down from {level:.2g}" if level else ""
    return (
        f"spread is {report.metrics['spread']:.2g}{fallen} (0 is one point, 1 is no shared mean) "
        f"and the effective rank is {report.metrics['effective_rank']:.3g}"
    )


def describe_zero_rows(report: Measurement, level: float) -> str:
    return (
        f"{count(report, 'zero_rows')} of {rows_seen(report)} rows are zero, so the share that is "
        f"not zero is {non_zero_share(report):.3g}, down from {level:.3g}"
    )


def describe_rank(report: Measurement, level: float | None = None) -> str:
    fallen = f", down from {level:.3g}" if level else ""
    needed, most = directions_needed(report), isotropic_rank(report)
    context = (
        f"the loss needs {needed:.0f} directions"
        if needed < most
        else f"isotropic data would score {most:.0f} at N={report.n_samples}, d={report.dim}"
    )
    return f"the centred effective rank is {report.metrics[RANK]:.3g}{fallen} ({context})"


def describe_views(report: Measurement) -> str:
    return (
        f"alignment is {report.metrics['alignment']:.3g}, which is "
        f"{view_distance(report):.0%} of the squared distance between unrelated samples"
    )


def describe_rankme(report: Measurement) -> str:
    return (
        f"RankMe is {report.metrics['rankme']:.3g} (isotropic data would score "
        f"{report.reference['rankme']:.0f} at N={report.n_samples}, d={report.dim})"
    )


def describe_chance(report: Measurement, metric: str) -> str:
    return (
        f"{METRICS[metric].label} is {report.metrics[metric]:.2g}, where chance gives "
        f"{report.reference.get(metric, 0):.2g}"
    )


def describe_size(report: Measurement, level: float) -> str:
    return f"the embeddings' size has shrunk from {level:.3g} to {size(report):.3g}"
