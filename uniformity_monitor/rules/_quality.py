"""Compare a run's quality with chance, with its baseline and with its best value."""

from dataclasses import dataclass

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor.rules._readings import (
    BY_VIEWS,
    QUALITIES,
    beats_chance,
    is_measurable,
    normalised_quality,
    sampling_noise,
    where_measured,
)
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._thresholds import CEILING, QUALITY_LOST, WARNING_SHARE


@dataclass(frozen=True)
class QualityDrop:
    metric: str
    level: float
    report: Measurement
    where: str
    """The words that say where the level was measured."""

    @property
    def now(self) -> float:
        return self.report.metrics[self.metric]

    def line(self, share: float) -> float:
        """Return the value under which `share` of the lead over chance is lost, beyond noise."""
        line = self.level - share * (self.level - self.report.reference.get(self.metric, 0))
        noise = sampling_noise(self.report, self.metric, (self.level + line) / 2)
        return min(line, self.level - noise)

    @property
    def is_beyond_noise(self) -> bool:
        return self.now < self.line(0)

    def __str__(self) -> str:
        label = METRICS[self.metric].label
        return f"{label} has fallen from {self.level:.2f} {self.where} to {self.now:.2f}"


def main_quality(run: RunState, metrics: tuple[str, ...] = QUALITIES) -> str | None:
    """Return the first of these metrics that has been far enough above chance to show a loss."""
    now = run.report
    measured = (name for name in metrics if name in now.metrics and is_measurable(now))
    return next((m for m in measured if beats_chance(now, m, run.reference(m).value)), None)


def drop_from_pretrained(run: RunState) -> QualityDrop | None:
    metric = main_quality(run)
    if metric is None or not run.must_keep_its_quality:
        return None
    level = run.start.metrics.get(metric, 0)
    drop = QualityDrop(metric, level, run.report, where_measured(run.start))
    return drop if beats_chance(run.report, metric, level) else None


def drop_from_best(run: RunState) -> QualityDrop | None:
    if (metric := main_quality(run)) is None:
        return None
    best = run.reference(metric)
    where = where_measured(run.baseline) if best.report is run.baseline else "at its best"
    return QualityDrop(metric, best.value, run.report, where)


def describe_drop(run: RunState) -> str:
    drops = filter(None, [drop_from_pretrained(run), drop_from_best(run)])
    return next((str(drop) for drop in drops if drop.is_beyond_noise), "")


def keeps_pretrained_quality(run: RunState) -> bool:
    """Return whether a fine-tune has a quality that is too high for a warning."""
    drop = (drop_from_pretrained(run) or drop_from_best(run)) if run.pretrained else None
    return drop is not None and drop.now >= drop.line(WARNING_SHARE * QUALITY_LOST)


def has_lost_quality(run: RunState) -> bool:
    drop = drop_from_best(run)
    return drop is not None and drop.now < drop.line(WARNING_SHARE * QUALITY_LOST)


def is_too_easy(run: RunState) -> bool:
    """Return whether the quality is a retrieval so high that it would not show lost directions."""
    metric = main_quality(run)
    if metric is None or metric not in BY_VIEWS:
        return False
    return normalised_quality(run.report, metric, run.reference(metric).value) >= CEILING


def first_quality(report: Measurement) -> str:
    """Return the first of the qualities that the report has, or "" if it has none."""
    return next((name for name in QUALITIES if name in report.metrics), "")


def has_risen(report: Measurement, since: Measurement, metric: str) -> bool:
    """Return whether a quality is higher than at `since` by more than sampling noise."""
    if metric not in report.metrics or metric not in since.metrics:
        return False
    now, before = report.metrics[metric], since.metrics[metric]
    return now - before > sampling_noise(report, metric, (now + before) / 2)
