"""The likely causes that fit what a run shows, and the page to read."""

from uniformity_monitor.rules._course import CLOSENESS, Course
from uniformity_monitor.rules._readings import RANK, is_measurable, view_distance
from uniformity_monitor.rules._thresholds import (
    CLIMB,
    FEW_DIRECTIONS,
    POINT_SPREAD,
    RANK_LEFT,
    SMALL_SPREAD,
    SPREAD_FLOOR,
    SPREAD_LEFT,
    VIEWS_APART,
)

_LEAD = " Likely causes: "
CENTRE = "Its rows are still told apart, so subtract their mean before you compare them by cosine"
HIGH_RATE = "too high a learning rate"
NO_REPULSION = "positives only, with nothing to keep samples apart (WassersteinLoss or VNELoss can)"
NO_GUARD = (
    "a missing stop-gradient, predictor or covariance term (or add VNELoss or WassersteinLoss)"
)
UNPAIRED = ("mispaired data", "augmentations that destroy the content", "too strong a regulariser")
_MOST = 3


def with_causes(facts: str, rule: str, course: Course) -> str:
    if CENTRE in facts:
        return facts
    return advised(facts, rule, *(UNPAIRED if rule == "misalignment" else _causes(course)[:_MOST]))


def advised(facts: str, rule: str, *causes: str) -> str:
    return f"{facts}{_LEAD}{'; '.join(causes)}. See docs/remedies.md#{rule.replace('_', '-')}."


def without_causes(message: str) -> str:
    return message.partition(_LEAD)[0]


def _causes(course: Course) -> list[str]:
    now, past, pretrained = course.report, course.past, course.pretrained
    if not is_measurable(now):
        return ["units that have died", HIGH_RATE]
    spread, rank = course.now("spread"), course.now(RANK)
    best_rank = max(past.earned_rank.value, past.early_rank.value)
    first_norm = course.start.metrics.get("mean_norm", 0) if pretrained else 0
    shrunk = CLIMB**2 * course.now("mean_norm") < max(past.best["mean_norm"], first_norm)
    bunched = spread < max(SMALL_SPREAD, SPREAD_LEFT * past.best["spread"])
    flattened = not bunched and rank < max(RANK_LEFT * best_rank, FEW_DIRECTIONS)
    # A layer that is nearly one point still shows whether its views are nearer than other rows.
    paired = "alignment" in now.metrics and spread > POINT_SPREAD
    fitting = {
        "hard-negative mining or weight decay, which shrink the embeddings": shrunk,
        NO_REPULSION: bunched,
        "too high a temperature": pretrained and flattened and paired,
        NO_GUARD: not bunched and (rank < best_rank / 2 or flattened),
        HIGH_RATE: True,
        "mispaired data": paired and view_distance(now) > max(VIEWS_APART, _was_apart(course)),
    }
    causes = [cause for cause, fits in fitting.items() if fits]
    if pretrained and spread < SPREAD_FLOOR**2:
        return sorted(causes, key=lambda cause: cause != HIGH_RATE)
    return causes


def _was_apart(course: Course) -> float:
    """A distance between views that is clearly more than the run has had."""
    start, closest = course.start, course.past.best[CLOSENESS]
    if course.pretrained and "alignment" in start.metrics:
        return CLIMB * view_distance(start)
    return CLIMB / closest if closest else float("inf")
