"""Decide whether weights are worth keeping. Damage precedes an alert, so this is stricter."""

from collections.abc import Mapping

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._history import LOOK_BACK, History
from uniformity_monitor.rules._quality import is_retrieval_at_its_ceiling, quality_drops
from uniformity_monitor.rules._readings import (
    QUALITIES,
    RANK,
    beats_chance,
    count,
    is_zero,
    sampling_noise,
)
from uniformity_monitor.rules._run_state import run_state
from uniformity_monitor.rules._thresholds import LARGE_CHANGE, POINT_SPREAD


def is_usable(report: Measurement) -> bool:
    """Return whether the embeddings are finite and differ at all, however few they are."""
    is_degenerate = is_zero(report) or count(report, "non_finite_rows")
    return not is_degenerate and report.metrics["spread"] >= POINT_SPREAD


def is_intact(history: History) -> bool:
    """Return whether the last check kept its quality or, failing that measure, spread and rank."""
    if not history or not is_usable(now := history[-1]):
        return False
    run = run_state(history)
    drops = [drop for drop in quality_drops(run) if drop.must_keep or not drop.from_baseline]
    if any(drop.share for drop in drops):
        return False
    if run.pretrained and drops and not is_retrieval_at_its_ceiling(run):
        return True
    recent = [*([run.start] if run.pretrained else []), *history[-LOOK_BACK:]][-LOOK_BACK:]
    return all(
        LARGE_CHANGE * now.metrics[m] >= r.metrics[m] for m in ("spread", RANK) for r in recent
    )


def is_near_the_best(report: Measurement, best: Mapping[str, float]) -> bool:
    """Return whether the first quality metric that has beaten chance is within noise of `best`."""
    for metric in (name for name in QUALITIES if name in report.metrics and name in best):
        if beats_chance(report, metric, level := best[metric]):
            return report.metrics[metric] >= level - sampling_noise(report, metric, level)
    return True


def updated_best(best: Mapping[str, float], report: Measurement) -> dict[str, float]:
    own = {name: report.metrics[name] for name in QUALITIES if name in report.metrics}
    return {name: max(value, best.get(name, value)) for name, value in own.items()}
