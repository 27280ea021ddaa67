"""How much of its measured quality a run has lost, and what that says about its shape."""

from dataclasses import dataclass

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    BY_VIEWS,
    QUALITIES,
    beats_chance,
    is_measurable,
    sampling_noise,
    skill,
    where_measured,
)
from uniformity_monitor.rules._start import is_wide
from uniformity_monitor.rules._thresholds import CEILING, PATIENCE, QUALITY_LOST, WARNING_SHARE

GIVE_QUALITY = "Give labels or a second view, so that the monitor can tell whether this is harm"


@dataclass(frozen=True)
class Loss:
    metric: str
    level: float
    report: Measurement
    from_baseline: bool
    is_owed: bool
    """Whether the user came with this level. One that training passed through says half as much."""
    where: str = "at its best"
    """The words that say where the level was measured."""

    @property
    def now(self) -> float:
        return self.report.metrics[self.metric]

    @property
    def share(self) -> float:
        """Of what the level had above chance, or 0 if the sample's luck could explain it."""
        lost = self.level - self.now
        if lost <= sampling_noise(self.report, self.metric, (self.level + self.now) / 2):
            return 0.0
        return lost / (self.level - self.report.reference.get(self.metric, 0))

    def exceeds(self, share: float) -> bool:
        return self.share > 0 and self.share >= (share if self.is_owed else min(2 * share, CEILING))

    @property
    def was_at_its_ceiling(self) -> bool:
        return skill(self.report, self.metric, self.level) >= CEILING

    def __str__(self) -> str:
        label = METRICS[self.metric].label
        return f"{label} has fallen from {self.level:.2f} {self.where} to {self.now:.2f}"


def losses(course: Course, metrics: tuple[str, ...] = QUALITIES) -> list[Loss]:
    """From the baseline and from the best level, in the first quality that has beaten chance."""
    now, baseline = course.report, course.baseline
    owed = baseline is not None and (course.pretrained or is_wide(baseline))
    for metric in (name for name in metrics if name in now.metrics and is_measurable(now)):
        first = baseline.metrics.get(metric, 0) if baseline else 0
        both = (
            Loss(
                metric, first, now, from_baseline=True, is_owed=owed, where=where_measured(baseline)
            ),
            Loss(metric, course.past.best[metric], now, from_baseline=False, is_owed=False),
        )
        if found := [loss for loss in both if beats_chance(now, metric, loss.level)]:
            return found
    return []


def loss_in_words(course: Course) -> str:
    return next((str(loss) for loss in losses(course) if loss.share), "")


def quality_holds(course: Course, metrics: tuple[str, ...] = QUALITIES) -> bool:
    """Whether quality has beaten chance, and has not slipped since."""
    found = losses(course, metrics)
    return bool(found) and found[0].share < WARNING_SHARE * QUALITY_LOST


def is_retrieval_at_its_ceiling(course: Course) -> bool:
    return any(loss.was_at_its_ceiling for loss in losses(course, BY_VIEWS))


def have_labels_slipped(course: Course) -> bool:
    """Whether kNN accuracy has stayed below a level for three checks, by more than its noise."""
    for loss in losses(course, BY_LABELS):
        lately = max(loss.now, *course.past.trends[loss.metric].recent[1 - PATIENCE :], 0)
        if loss.level - lately > sampling_noise(course.report, loss.metric, loss.level):
            return True
    return False


def are_labels_learnt(course: Course, since: Measurement | None) -> bool:
    """Whether the classes are told apart as well as can be, or clearly better than at `since`."""
    now = course.report
    for metric in (name for name in BY_LABELS if name in now.metrics):
        value = now.metrics[metric]
        before = since.metrics.get(metric, value) if since else value
        gained = value - before > sampling_noise(now, metric, (value + before) / 2)
        return beats_chance(now, metric, value) and (gained or skill(now, metric) >= CEILING)
    return False


def has_gained_quality(course: Course, metrics: tuple[str, ...] = QUALITIES) -> bool:
    """Whether a quality is clearly above the baseline's, and near the best that it has been."""
    now, baseline = course.report, course.baseline
    metric = next((name for name in metrics if name in now.metrics), "")
    if baseline is None or metric not in baseline.metrics or not is_measurable(now):
        return False
    value, first = now.metrics[metric], baseline.metrics[metric]
    highest = max(course.past.best[metric], *course.past.trends[metric].recent, value)
    gained = value - first > sampling_noise(now, metric, (value + first) / 2)
    kept = Loss(metric, highest, now, from_baseline=False, is_owed=False).share < QUALITY_LOST
    return gained and kept


def were_labels_given_away(course: Course) -> bool:
    """Whether a model of two views told its classes apart before it had learnt anything."""
    start = course.start
    known = [name for name in BY_LABELS if name in start.metrics][:1]
    at_once = any(skill(start, name) >= CEILING for name in known)
    return at_once and not course.pretrained and "alignment" in start.metrics


def only_the_baseline_tells(course: Course) -> bool:
    """Whether a fine-tune has no quality to show if its change of shape is harm or success."""
    return course.pretrained and not losses(course)
