"""Decide whether weights are worth keeping. Damage precedes an alert, so this is stricter."""

from collections.abc import Mapping

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._history import LOOK_BACK, History
from uniformity_monitor.rules._quality import drop_from_best, first_quality, has_risen, is_too_easy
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
    drop = drop_from_best(run)
    # A network often loses what its random weights scored before it has learnt anything.
    is_the_baselines = drop and run.reference(drop.metric).report is run.baseline
    if drop and drop.is_beyond_noise and (run.must_keep_its_quality or not is_the_baselines):
        return False
    if run.pretrained and drop and not is_too_easy(run):
        return True
    recent = [*([run.start] if run.pretrained else []), *history[-LOOK_BACK:]][-LOOK_BACK:]
    # A network sheds the rank of its random weights as it learns.
    rivals = [r for r in recent if not has_risen(now, r, first_quality(now))]
    return all(
        LARGE_CHANGE * now.metrics[m] >= r.metrics[m] for m in ("spread", RANK) for r in rivals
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
