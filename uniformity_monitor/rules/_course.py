"""The one fold over a history: where a run stands after each check, and what it has held."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from uniformity_monitor.report import Report
from uniformity_monitor.rules._readings import (
    RANK,
    is_measurable,
    is_paired,
    looks_trained,
    view_distance,
)
from uniformity_monitor.rules._trend import Trend

QUALITIES = ("knn_accuracy", "view_retrieval", "pair_retrieval")
"""In order of authority: where labels and views disagree, labels know the task."""
CLIMB = 1.25

_STEPS_APART = 20
_STEPS_FOR_AN_EPOCH = 200
_WARMUPS_TO_SETTLE = 4
# Under a larger mean, RANK is that of an untrained network's small differences.
_LEVEL_SPREAD = 0.3
_ABRUPT = 0.4
_FOLLOWED = ("spread", RANK, "effective_rank", "mean_norm", "row_perplexity", *QUALITIES)


@dataclass(frozen=True)
class Levels:
    """The best that the run has held since its warm-up."""

    spread: float = 0.0
    rank: float = 0.0
    """One that the run climbed to or held late, and so the trained network's."""
    early_rank: float = 0.0
    """One that may be the untrained network's. With BatchNorm, a healthy run settles far below."""
    early_distance: float | None = None
    """The distance between views at that rank."""
    left_abruptly: bool = False
    distance: float = float("inf")
    quality: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Course:
    """A run up to one check."""

    report: Report
    baseline: Report | None
    first: Report
    checks: int
    previous: Course | None
    """Up to the check before."""
    spaced: Course | None
    """Up to the last check that is an epoch or 20 steps earlier. Trends are made of such checks,
    so that frequent ones do not make a passing dip look like a lasting one."""
    trends: dict[str, Trend]
    levels: Levels = Levels()
    lowest_rank: tuple[float, float] = (float("inf"), 0.0)
    """The lowest rank since the spread last grew, and the spread then."""

    @property
    def age(self) -> int:
        """The checks so far, counting at most one for each epoch or 200 steps."""
        now, first = self.report, self.first
        if now.step is None or first.step is None:
            return self.checks
        epochs = (now.epoch or 0) - (first.epoch or 0)
        return 1 + min(self.checks - 1, max(epochs, (now.step - first.step) // _STEPS_FOR_AN_EPOCH))

    @property
    def trained_start(self) -> Report | None:
        """The baseline, if it is that of a trained network."""
        return self.baseline if self.baseline and looks_trained(self.baseline) else None

    @property
    def spread(self) -> Trend:
        return self.trends["spread"]

    @property
    def rank(self) -> Trend:
        return self.trends[RANK]


def advance(course: Course | None, report: Report, baseline: Report | None, warmup: int) -> Course:
    """The course after one more check."""
    base = course
    if course and not _counts(course):
        base = course.spaced
    trends = base.trends if base else dict.fromkeys((*_FOLLOWED, "closeness"), Trend())
    first, checks = (course.first, course.checks + 1) if course else (report, 1)
    after = Course(report, baseline, first, checks, course, base, trends)
    after = replace(after, levels=base.levels, lowest_rank=base.lowest_rank) if base else after
    if not is_measurable(report):
        return after
    values = {**report.metrics}
    if is_paired(report):
        values["closeness"] = 1 / max(view_distance(report), 1e-12)
    after = replace(
        after, trends={name: trend.then(values.get(name)) for name, trend in trends.items()}
    )
    rank, spread = after.lowest_rank
    # BatchNorm's running statistics raise the rank too, but the spread along with it.
    if after.rank.now < rank or spread < 0.9 * after.spread.now:
        after = replace(after, lowest_rank=(after.rank.now, after.spread.now))
    return replace(after, levels=_levels(after, warmup)) if after.spread.count >= warmup else after


def _counts(course: Course) -> bool:
    """Whether its check is far enough from the last one that counted."""
    if course.spaced is None:
        return True
    a, b = course.report, course.spaced.report
    if a.step is None or b.step is None or a.step == b.step or a.epoch != b.epoch:
        return True
    return abs(a.step - b.step) >= _STEPS_APART


def _levels(course: Course, warmup: int) -> Levels:
    levels, rank, closeness = course.levels, course.rank, course.trends["closeness"]
    abrupt = len(rank.recent) > 1 and rank.now < _ABRUPT * rank.recent[-2]
    levels = replace(
        levels,
        spread=max(levels.spread, course.spread.level),
        left_abruptly=levels.left_abruptly or abrupt,
        distance=min(levels.distance, 1 / closeness.level) if closeness.level else levels.distance,
    )
    if course.spread.level < _LEVEL_SPREAD:
        return levels
    quality = {
        name: max(levels.quality.get(name, 0.0), course.trends[name].level) for name in QUALITIES
    }
    levels = replace(levels, quality=quality)
    if rank.level > CLIMB * course.lowest_rank[0] or course.age >= _WARMUPS_TO_SETTLE * warmup:
        return replace(levels, rank=max(levels.rank, rank.level))
    if rank.level > levels.early_rank:
        distance = view_distance(course.report) if is_paired(course.report) else None
        return replace(levels, early_rank=rank.level, early_distance=distance, left_abruptly=False)
    return levels
