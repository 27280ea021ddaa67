"""Unused directions: the tail of the spectrum has dropped to zero."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import (
    ALLOWED_DIMS,
    BATCHNORM,
    WEIGHT_SPIKE,
    different_rows,
    directions_used,
)
from uniformity_monitor.rules._advice import USUAL_ADVICE, with_advice
from uniformity_monitor.rules._episodes import ONLY_WARNS, Finding
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._readings import (
    RANK,
    count,
    count_latest,
    has_measurable_rank,
    label_metric,
    separates_classes,
)
from uniformity_monitor.rules._run_state import run_state
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import (
    DIRECTIONS_IN_A_SAMPLE,
    NEARLY_DEAD,
    NORMALISED_AWAY,
    PATIENCE,
    RANK_LEFT,
    TRAINED_WEIGHTS,
    UNUSED_SHARE,
)

ACTIVE = "active_dims"


def has_unused_directions(report: Measurement, allowed: float, share: float = UNUSED_SHARE) -> bool:
    """Return whether `share` of the `allowed` directions are unused, and labels do not say why."""
    if ACTIVE not in report.metrics or not has_measurable_rank(report):
        return False
    room = min(allowed, DIRECTIONS_IN_A_SAMPLE * (different_rows(report) - 1))
    lost = room - report.metrics[ACTIVE]
    return lost >= share * room and lost > NORMALISED_AWAY and not _fits_its_classes(report, room)


def _fits_its_classes(report: Measurement, room: float) -> bool:
    """Return whether the embeddings tell a few classes apart, and vary in little else."""
    metric = label_metric(report)
    if metric is None or not separates_classes(report):
        return False
    return report.metrics[RANK] / 2 <= 1 / report.reference[metric] < room


def unused_finding(report: Measurement, context: str = "", checks: int = 1) -> Finding:
    facts = (
        f"Unused directions: it {directions_used(report)}{context}. The other singular values "
        "are under 1% of their root mean square."
    )
    return with_advice("warning", facts, USUAL_ADVICE[UnusedDirections.name], checks)


@dataclass(frozen=True, kw_only=True)
class UnusedDirections:
    """A warning, never critical, that a backbone has lost directions that its size allows.

    It judges only a layer whose task needs every direction, and so never a projector.

    Attributes:
        share: The share of the directions that must be lost.
        patience: The checks in a row that must show the loss.
    """

    name: ClassVar[str] = "unused_directions"
    metrics: ClassVar[tuple[str, ...]] = (ACTIVE,)
    judges_further_layers: ClassVar[bool] = True

    share: float = UNUSED_SHARE
    patience: int = PATIENCE

    def __post_init__(self) -> None:
        require_number(self, "share", 0, 1)
        require_count(self, "patience", 1)

    def can_judge(self, report: Measurement) -> bool:
        return has_measurable_rank(report)

    def has_problem(self, history: Sequence[Measurement]) -> bool:
        """Return whether an open warning stands. It ends once half of `share` is regained."""
        return has_unused_directions(history[-1], _expected(History.of(history)), self.share / 2)

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        now, expected = history[-1], _expected(History.of(history))
        checks = count_latest(
            history, lambda each: has_unused_directions(each, expected, self.share), self.patience
        )
        if checks < self.patience:
            return None
        context = f", where {expected:,.0f} were expected" if expected < now.dim else ""
        return replace(unused_finding(now, context, checks), outlook=ONLY_WARNS)


def _expected(history: History) -> float:
    """Return the directions that the layer's task needs and its architecture and inputs allow."""
    now, start = history[-1], history.baseline
    if not (allowed := now.reference.get(ALLOWED_DIMS, 0)):
        return 0
    if not now.reference.get(BATCHNORM):
        # Without normalisation, sound training switches off many of a last ReLU's units.
        live = now.dim - NEARLY_DEAD * count(now, "dead_dims")
        allowed = min(allowed, max(live, RANK_LEFT * now.dim))
    if start is None or start.reference.get(WEIGHT_SPIKE, 0) >= TRAINED_WEIGHTS:
        return allowed
    # A tail that the untrained network has too is no loss, unless training had filled it.
    return min(allowed, max(count(start, ACTIVE), run_state(history).reference(ACTIVE).value))
