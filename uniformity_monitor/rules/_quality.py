"""Measure how far a run's quality metrics have dropped or risen."""

from dataclasses import dataclass

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    BY_VIEWS,
    QUALITIES,
    beats_chance,
    is_measurable,
    is_wide,
    normalised_quality,
    sampling_noise,
    where_measured,
)
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._thresholds import CEILING, PATIENCE, QUALITY_LOST, WARNING_SHARE

GIVE_QUALITY = "Give labels or a second view, so that the monitor can tell whether this is harm"


@dataclass(frozen=True)
class QualityDrop:
    metric: str
    level: float
    report: Measurement
    from_baseline: bool
    must_keep: bool
    """Whether the model came with this level. From any other, a drop must be twice as large."""
    where: str = "at its best"
    """The words that say where the level was measured."""

    @property
    def now(self) -> float:
        return self.report.metrics[self.metric]

    @property
    def share(self) -> float:
        """The drop as a share of the level above chance, or 0 if it is within sampling noise."""
        lost = self.level - self.now
        if lost <= sampling_noise(self.report, self.metric, (self.level + self.now) / 2):
            return 0.0
        return lost / (self.level - self.report.reference.get(self.metric, 0))

    def exceeds(self, share: float) -> bool:
        return self.share > 0 and self.share >= (
            share if self.must_keep else min(2 * share, CEILING)
        )

    @property
    def was_at_its_ceiling(self) -> bool:
        return normalised_quality(self.report, self.metric, self.level) >= CEILING

    def __str__(self) -> str:
        label = METRICS[self.metric].label
        return f"{label} has fallen from {self.level:.2f} {self.where} to {self.now:.2f}"


def quality_drops(run: RunState, metrics: tuple[str, ...] = QUALITIES) -> list[QualityDrop]:
    """Return the drops from the baseline and the best value, in the first metric above chance."""
    now, baseline = run.report, run.baseline
    must_keep = baseline is not None and (run.pretrained or is_wide(baseline))
    for metric in (name for name in metrics if name in now.metrics and is_measurable(now)):
        first = baseline.metrics.get(metric, 0) if baseline else 0
        both = (
            QualityDrop(
                metric,
                first,
                now,
                from_baseline=True,
                must_keep=must_keep,
                where=where_measured(baseline),
            ),
            QualityDrop(metric, run.past.best[metric], now, from_baseline=False, must_keep=False),
        )
        if found := [drop for drop in both if beats_chance(now, metric, drop.level)]:
            return found
    return []


def describe_drop(run: RunState) -> str:
    return next((str(drop) for drop in quality_drops(run) if drop.share), "")


def quality_holds(run: RunState, metrics: tuple[str, ...] = QUALITIES) -> bool:
    """Return whether quality has beaten chance and has not dropped since."""
    found = quality_drops(run, metrics)
    return bool(found) and found[0].share < WARNING_SHARE * QUALITY_LOST


def is_retrieval_at_its_ceiling(run: RunState) -> bool:
    return any(drop.was_at_its_ceiling for drop in quality_drops(run, BY_VIEWS))


def has_knn_accuracy_dropped(run: RunState) -> bool:
    """Return whether kNN accuracy has been more than its noise below a level for three checks."""
    for drop in quality_drops(run, BY_LABELS):
        lately = max(drop.now, *run.past.trends[drop.metric].recent[1 - PATIENCE :], 0)
        if drop.level - lately > sampling_noise(run.report, drop.metric, drop.level):
            return True
    return False


def are_labels_learnt(run: RunState, since: Measurement | None) -> bool:
    """Return whether kNN accuracy is near perfect, or clearly better than at `since`."""
    now = run.report
    for metric in (name for name in BY_LABELS if name in now.metrics):
        value = now.metrics[metric]
        before = since.metrics.get(metric, value) if since else value
        gained = value - before > sampling_noise(now, metric, (value + before) / 2)
        return beats_chance(now, metric, value) and (
            gained or normalised_quality(now, metric) >= CEILING
        )
    return False


def has_gained_quality(run: RunState, metrics: tuple[str, ...] = QUALITIES) -> bool:
    """Return whether quality is clearly above the baseline's, and near its best value."""
    now, baseline = run.report, run.baseline
    metric = next((name for name in metrics if name in now.metrics), "")
    if baseline is None or metric not in baseline.metrics or not is_measurable(now):
        return False
    value, first = now.metrics[metric], baseline.metrics[metric]
    highest = max(run.past.best[metric], *run.past.trends[metric].recent, value)
    gained = value - first > sampling_noise(now, metric, (value + first) / 2)
    kept = (
        QualityDrop(metric, highest, now, from_baseline=False, must_keep=False).share < QUALITY_LOST
    )
    return gained and kept


def were_labels_trivial(run: RunState) -> bool:
    """Return whether an untrained model with two views already separated the classes."""
    start = run.start
    known = [name for name in BY_LABELS if name in start.metrics][:1]
    at_once = any(normalised_quality(start, name) >= CEILING for name in known)
    return at_once and not run.pretrained and "alignment" in start.metrics


def is_finetune_without_quality(run: RunState) -> bool:
    """Return whether a fine-tune has no quality metric to tell harm from success."""
    return run.pretrained and not quality_drops(run)
