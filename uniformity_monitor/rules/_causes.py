"""The likely causes that fit what a run shows, and the page to read."""

from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._readings import CENTRE, RANK, SMALL_SPREAD, is_paired, view_distance

_LEAD = " Likely causes: "
HIGH_RATE = "too high a learning rate"
NO_REPULSION = "positives only, with nothing to keep samples apart (WassersteinLoss or VNELoss can)"
NO_GUARD = (
    "a missing stop-gradient, predictor or covariance term (or add VNELoss or WassersteinLoss)"
)
UNPAIRED = ("mispaired data", "augmentations that destroy the content", "too strong a regulariser")
_MOST = 3


def with_causes(facts: str, rule: str, course: Course) -> str:
    if course.trained_start and CENTRE in facts:
        return facts
    return advised(facts, rule, *(UNPAIRED if rule == "misalignment" else _causes(course)[:_MOST]))


def advised(facts: str, rule: str, *causes: str) -> str:
    return f"{facts}{_LEAD}{'; '.join(causes)}. See docs/remedies.md#{rule.replace('_', '-')}."


def without_causes(message: str) -> str:
    return message.partition(_LEAD)[0]


def _causes(course: Course) -> list[str]:
    now, start = course.report, course.trained_start
    if not course.spread.recent:
        return ["units that have died", HIGH_RATE]
    spread, rank, norm = course.spread, course.rank, course.trends["mean_norm"]
    best_rank = max(rank.peak, start.metrics[RANK] if start else 0)
    best_norm = max(norm.peak, start.metrics.get("mean_norm", 0) if start else 0)
    bunched = spread.now < max(SMALL_SPREAD, spread.peak / 2)
    was_close = view_distance(start) if start and is_paired(start) else course.levels.distance
    # A layer that is nearly one point still shows whether its views are nearer than other rows.
    distance = view_distance(now) if "alignment" in now.metrics and spread.now > 1e-9 else None
    fitting = {
        "hard-negative mining or weight decay, which shrink the embeddings": bool(norm.recent)
        and norm.now < best_norm / 1.5,
        NO_REPULSION: bunched,
        "too high a temperature": bool(start)
        and not bunched
        and rank.now < best_rank / 3
        and distance is not None,
        NO_GUARD: not start and not bunched and rank.now < max(best_rank / 2, 4),
        HIGH_RATE: True,
        "mispaired data": distance is not None and distance > max(0.7, 1.2 * was_close),
    }
    causes = [cause for cause, fits in fitting.items() if fits]
    return (
        sorted(causes, key=lambda cause: cause != HIGH_RATE)
        if spread.now < 1e-5 and start
        else causes
    )
