"""How much of its measured quality a run has lost."""

import math
from dataclasses import dataclass

from uniformity_monitor._measure.table import METRICS
from uniformity_monitor.report import Report
from uniformity_monitor.rules._course import QUALITIES, Course
from uniformity_monitor.rules._readings import RANK, is_measurable, sampling_noise

GIVE_QUALITY = "Give labels or a second view, so that the monitor can tell whether this is harm"

_HOLDS = 0.1
_HOLDS_FROM_A_TRAINED_START = 0.25
_RANK_FOR_ANY_TASK = 5.0


@dataclass(frozen=True)
class Loss:
    metric: str
    level: float
    report: Report
    from_baseline: bool

    @property
    def now(self) -> float:
        return self.report.metrics[self.metric]

    @property
    def share(self) -> float:
        """Of what the level had above chance."""
        return (self.level - self.now) / (self.level - self.report.reference.get(self.metric, 0))

    @property
    def is_beyond_noise(self) -> bool:
        return self.level - self.now > sampling_noise((self.level + self.now) / 2, self.report)

    def __str__(self) -> str:
        level = "at the start" if self.from_baseline else "at its best"
        label = METRICS[self.metric].label
        return f"{label} has fallen from {self.level:.2f} {level} to {self.now:.2f}"


def losses(course: Course) -> tuple[Loss | None, Loss | None]:
    """From a trained baseline and from the best level held, in the first quality that tells."""
    now, start = course.report, course.trained_start
    for metric in (name for name in QUALITIES if name in now.metrics and is_measurable(now)):
        chance = now.reference.get(metric, 0)
        levels = start.metrics.get(metric, 0) if start else 0, course.levels.quality.get(metric, 0)
        first, best = (
            Loss(metric, level, now, not index)
            if level - chance > 2 * sampling_noise(level, now)
            else None
            for index, level in enumerate(levels)
        )
        if first or best:
            return first, best
    return None, None


def loss_of_quality(course: Course) -> Loss | None:
    """The loss that says most, or nothing if no quality has been measured above chance."""
    first, best = losses(course)
    return first or best


def quality_holds(course: Course) -> bool:
    """Whether quality is measured and shows that a change of shape has done no harm."""
    if (loss := loss_of_quality(course)) is None:
        return False
    bearable = _HOLDS_FROM_A_TRAINED_START if loss.from_baseline else _HOLDS
    return loss.share < bearable or not loss.is_beyond_noise


def rank_suits_the_task(course: Course) -> bool:
    """Whether a low rank is what the model has learnt, as with a few classes.

    From scratch, a run that collapses often keeps its quality, which was an untrained network's. So
    there the rank must also be about what its classes need.
    """
    now = course.report
    classes = 1 / now.reference["knn_accuracy"] if "knn_accuracy" in now.reference else math.inf
    enough = now.metrics[RANK] >= min((classes - 1) / 2, _RANK_FOR_ANY_TASK)
    if loss_of_quality(course) is None and "knn_accuracy" in now.metrics:
        # Too early for a level: it is enough that the classes are told apart.
        return enough and now.metrics["knn_accuracy"] > (1 + 1 / classes) / 2
    return quality_holds(course) and (course.trained_start is not None or enough)


def only_the_baseline_tells(course: Course) -> bool:
    """Whether a fine-tune has no quality to show if its change of shape is harm or success."""
    return course.trained_start is not None and loss_of_quality(course) is None
