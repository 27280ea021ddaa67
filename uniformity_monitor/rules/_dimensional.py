"""Dimensional collapse: the embeddings vary along few directions, or far fewer than they did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import (
    NEVER,
    Condition,
    Conditional,
    Problem,
    warning_threshold,
)
from uniformity_monitor.rules._quality import (
    GIVE_QUALITY,
    are_labels_learnt,
    has_gained_quality,
    has_knn_accuracy_dropped,
    is_finetune_without_quality,
    is_retrieval_at_its_ceiling,
    quality_drops,
    quality_holds,
    were_labels_trivial,
)
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    BY_VIEWS,
    RANK,
    has_measurable_rank,
    has_no_tail,
    has_room_for_its_task,
    is_flat,
    is_mostly_mean,
    is_paired,
    isotropic_rank,
    view_distance,
)
from uniformity_monitor.rules._run_state import Level, RunState, has_rank_halved, have_views_aligned
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import (
    FEW_DIRECTIONS,
    HIGH_RANK,
    LARGE_CHANGE,
    LOW_RANK,
    PATIENCE,
    RANK_FLOOR,
    RANK_LEFT,
    VIEWS_APART,
    WARMUP,
)
from uniformity_monitor.rules._warmup import has_been_spread_out, is_gaining


def describe(report: Measurement, level: float | None = None) -> str:
    """Return the numbers that show a dimensional collapse, as text."""
    fallen = f", down from {level:.3g}" if level else ""
    return (
        f"the centred effective rank is {report.metrics[RANK]:.3g}{fallen} (isotropic data would "
        f"score {isotropic_rank(report):.0f} at N={report.n_samples}, d={report.dim})"
    )


def _problem(run: RunState, level: float, *, severe: bool = True) -> Problem:
    fell_from = level if level > LARGE_CHANGE * run.now(RANK) else None
    note = GIVE_QUALITY if is_finetune_without_quality(run) else ""
    return Problem(RANK, describe(run.report, fell_from), fell_from, severe, note)


def _highest(run: RunState) -> float:
    past = run.past
    return max(past.trained_rank.value, past.early_rank.value) or run.start.metrics[RANK]


def _reference_rank(run: RunState) -> Level:
    """Return the trained rank, or a higher early one unless it fell as an untrained one does."""
    trained, early = run.past.trained_rank, run.past.early_rank
    if early.report is None or early.value <= trained.value:
        return trained
    if "alignment" in early.report.metrics:
        # Views also get closer as directions are lost, but then fewer find their partner.
        harmed = early.value >= HIGH_RANK and any(
            drop.share for drop in quality_drops(run, BY_VIEWS)
        )
        return trained if have_views_aligned(early.report, run.report) and not harmed else early
    return early if has_rank_halved(run) else trained


def _was_aligned(report: Measurement) -> bool:
    """Return whether the views were already as close as training usually brings them."""
    return is_paired(report) and view_distance(report) < VIEWS_APART / 2


def _is_low(rule: DimensionalCollapse, run: RunState) -> bool:
    return is_flat(run.report, rule.floor * LOW_RANK / RANK_FLOOR)


def _labels_need_no_more(run: RunState) -> bool:
    holds = quality_holds(run, BY_LABELS) and not has_knn_accuracy_dropped(run)
    return holds and has_room_for_its_task(run.report)


def _quality_shows_no_harm(run: RunState) -> bool:
    """Return whether a quality metric that could have shown harm shows none."""
    if is_retrieval_at_its_ceiling(run):
        return False
    if run.pretrained and _labels_need_no_more(run):
        # A fine-tune that drops directions to fit its classes loses no accuracy on them.
        first = quality_drops(run, BY_LABELS)[0]
        if first.now >= first.level:
            return True
    # From scratch, a run that collapses often keeps the kNN accuracy of its untrained network.
    by_views = quality_holds(run) and quality_holds(run, BY_VIEWS)
    return by_views and run.now(RANK) >= FEW_DIRECTIONS


def _has_learnt_its_classes(run: RunState, level: Level) -> bool:
    learnt = are_labels_learnt(run, level.report) and not were_labels_trivial(run)
    return learnt and has_room_for_its_task(run.report)


# Each of these detects a problem at the latest check.


def _fallen(rule: DimensionalCollapse, run: RunState, was_warned: bool) -> Problem | None:
    level, drop = _reference_rank(run), 1 - rule.fall
    if (
        not has_measurable_rank(run.report)
        or not level.value
        or _has_learnt_its_classes(run, level)
    ):
        return None
    lost = 1 - run.now(RANK) / level.value
    if lost <= warning_threshold(drop, was_warned=was_warned):
        return None
    if _quality_shows_no_harm(run) and not was_warned:
        return None
    return _problem(run, level.value, severe=lost > drop)


def _settled(rule: DimensionalCollapse, run: RunState, was_warned: bool) -> Problem | None:
    """Detect a fall from an early rank, if there is reason to think that rank was trained."""
    early, drop = run.past.early_rank, 1 - rule.fall
    if (
        not has_measurable_rank(run.report)
        or early.report is None
        or _has_learnt_its_classes(run, early)
    ):
        return None
    lost = 1 - run.now(RANK) / early.value
    if lost <= warning_threshold(drop, was_warned=was_warned):
        return None
    if quality_drops(run):
        quality_held = quality_holds(run) and not is_retrieval_at_its_ceiling(run)
    else:
        quality_held = have_views_aligned(early.report, run.report) and not _was_aligned(
            early.report
        )
    doubtful = _was_aligned(early.report) or (early.value >= HIGH_RANK and lost > drop)
    return _problem(run, early.value) if was_warned or (doubtful and not quality_held) else None


def _flat(rule: DimensionalCollapse, run: RunState, was_warned: bool) -> Problem | None:
    flat = has_measurable_rank(run.report) and is_flat(run.report, rule.floor)
    return _problem(run, _highest(run)) if flat else None


def _low(rule: DimensionalCollapse, run: RunState, was_warned: bool) -> Problem | None:
    """Detect a rank that stays just above the floor. Healthy runs only pass through there."""
    stalled = was_warned or (run.age >= 2 * rule.warmup and not is_gaining(run))
    low = has_no_tail(run.report) or (stalled and _is_low(rule, run))
    return _problem(run, _highest(run)) if low and has_measurable_rank(run.report) else None


# Each of these returns the factor on the rule's patience before the run is stopped.


def _unless_young_or_harmless(rule: DimensionalCollapse, run: RunState) -> float:
    is_young = not run.pretrained and run.spaced_checks < rule.warmup
    harmless = _labels_need_no_more(run) or _quality_shows_no_harm(run)
    if is_young or harmless or is_finetune_without_quality(run):
        return NEVER
    return 2 if run.is_rising(RANK) else 1


def _unless_gaining(rule: DimensionalCollapse, run: RunState) -> float:
    """A network that leaves its untrained state grows one direction first, and then others."""
    never_high = _reference_rank(run).value <= 2 * rule.floor
    starting = run.age < rule.warmup or is_gaining(run) or not has_been_spread_out(run)
    # Ordered labels, such as the bins of a regression, need only one direction.
    supervised = "alignment" not in run.report.metrics and has_gained_quality(run, BY_LABELS)
    if supervised and _reference_rank(run).value < HIGH_RANK:
        return NEVER
    return NEVER if never_high and starting else _unless_young_or_harmless(rule, run)


def _only_while_sinking(rule: DimensionalCollapse, run: RunState) -> float:
    sinking = _is_low(rule, run) and run.is_sinking(RANK)
    return _unless_gaining(rule, run) if sinking else NEVER


_CONDITIONS = {
    "fallen": Condition(_fallen, _unless_young_or_harmless),
    "flat": Condition(_flat, _unless_gaining),
    "low": Condition(_low, _only_while_sinking),
    "settled": Condition(_settled),
}


@dataclass(frozen=True, kw_only=True)
class DimensionalCollapse(Conditional):
    """The centred effective rank is near 1, or far below a value that the run had sustained.

    Attributes:
        floor: A rank below this is collapsed. It is lower for d under 6. Under 1.5 times this, a
            rank is warned, and collapsed if it keeps sinking.
        fall: A rank below this share of the run's reference rank is collapsed.
        patience: The bad checks in a row that make an alert critical. A recovering run gets
            twice as many.
        warmup: The check from which a rank can become the reference, and an alert can be critical.
    """

    name: ClassVar[str] = "dimensional_collapse"
    title: ClassVar[str] = "Dimensional collapse"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = (RANK,)

    floor: float = RANK_FLOOR
    fall: float = RANK_LEFT
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_number(self, "floor", 0)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Measurement) -> bool:
        """Skip embeddings that shrink to a point. They can gain rank, which is no recovery."""
        return has_measurable_rank(report) and not is_mostly_mean(report)
