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


def describe_spread(report: Measurement, fall: str = "", *, explains: bool = True) -> str:
    """`fall` is from `describe_fall`."""
    if is_zero(report):
        return f"{count(report, 'zero_rows')} of {rows_seen(report)} embeddings are zero"
    scale = " (0 is a single point)" * explains
    return f"the spread is {report.metrics['spread']:.2g}{fall}{scale}"


def describe_fall(level: float | None, *, is_the_baselines: bool, digits: int = 3) -> str:
    when = "at the start" if is_the_baselines else "earlier in training"
    return f", down from {level:.{digits}g} {when}" if level else ""


def describe_zero_rows(report: Measurement, level: float) -> str:
    return (
        f"{count(report, 'zero_rows')} of {rows_seen(report)} embeddings are zero, so the share "
        f"that is not zero is {non_zero_share(report):.3g}, down from {level:.3g}"
    )


def describe_rank(report: Measurement, fall: str = "") -> str:
    needed = directions_needed(report)
    needs = f", and the loss needs {needed:.0f}" if needed < isotropic_rank(report) else ""
    return (
        f"the embeddings vary in about {report.metrics[RANK]:.3g} of {report.dim} directions "
        f"(centred effective rank){fall}{needs}"
    )


def describe_views(report: Measurement) -> str:
    return (
        f"a sample's two views are {view_distance(report):.0%} as far apart as unrelated samples, "
        f"by squared distance (alignment is {report.metrics['alignment']:.3g})"
    )


def describe_rankme(report: Measurement) -> str:
    return (
        f"RankMe is {report.metrics['rankme']:.3g} (random embeddings of this shape would score "
        f"{report.reference['rankme']:.0f})"
    )


def describe_chance(report: Measurement, metric: str) -> str:
    return (
        f"{METRICS[metric].label} is {report.metrics[metric]:.2g}, where chance gives "
        f"{report.reference.get(metric, 0):.2g}"
    )


def describe_size(report: Measurement, level: float) -> str:
    return f"the embeddings' size has shrunk from {level:.3g} to {size(report):.3g}"
