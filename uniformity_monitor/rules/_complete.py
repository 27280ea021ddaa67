"""Complete collapse: every input maps to one point, or a shared mean hides the differences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._advice import SUBTRACT_MEAN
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
    quality_holds,
)
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    RANK,
    count,
    has_dominant_class,
    is_measurable,
    is_mostly_mean,
    is_narrow_cone,
    is_point,
    is_spread_out,
    is_zero,
    room_for_spread,
    rows_seen,
    separates_classes,
)
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import (
    LARGE_CHANGE,
    PATIENCE,
    SPREAD_FLOOR,
    SPREAD_LEFT,
    WARMUP,
    WIDE_SPREAD,
)
from uniformity_monitor.rules._warmup import has_been_spread_out, is_gaining


def describe(report: Measurement, level: float | None = None) -> str:
    """Return the numbers that show a complete collapse, as text."""
    if is_zero(report):
        return f"{count(report, 'zero_rows')} of {rows_seen(report)} rows are zero"
    fallen = f", down from {level:.2g}" if level else ""
    return (
        f"spread is {report.metrics['spread']:.2g}{fallen} (0 is one point, 1 is no shared mean) "
        f"and the effective rank is {report.metrics['effective_rank']:.3g}"
    )


def _problem(run: RunState, lead: str = "", *, severe: bool = True) -> Problem:
    highest = run.past.best["spread"] or run.past.widest
    level = highest if highest > LARGE_CHANGE * run.now("spread") else None
    return Problem("spread", lead + describe(run.report, level), level, severe)


def _one_class_explains(rule: CompleteCollapse, run: RunState) -> bool:
    """Return whether a dominant class, which contracts before rare ones separate, is the cause."""
    has_room = run.now("spread") >= rule.fall * room_for_spread(run.report)
    return has_dominant_class(run.report) and has_room and not has_knn_accuracy_dropped(run)


# Each of these detects a problem at the latest check.


def _one_point(rule: CompleteCollapse, run: RunState, was_warned: bool) -> Problem | None:
    return _problem(run, "every input gives the same output: ") if is_point(run.report) else None


def _nearly_one_point(rule: CompleteCollapse, run: RunState, was_warned: bool) -> Problem | None:
    if is_zero(run.report) or (is_measurable(run.report) and run.now("spread") < rule.floor):
        return _problem(run, "the output is nearly one point: ")
    return None


def _fallen(rule: CompleteCollapse, run: RunState, was_warned: bool) -> Problem | None:
    now, level = run.report, run.past.best["spread"]
    if not is_measurable(now) or not level:
        return None
    # With a large shared mean, a healthy layer's spread fluctuates more.
    drop = 1 - (rule.fall if level >= WIDE_SPREAD else rule.fall**2)
    lost = 1 - run.now("spread") / level
    learning = _one_class_explains(rule, run) and are_labels_learnt(run, run.start)
    if learning or (has_dominant_class(now) and separates_classes(now)):
        return None
    if lost <= warning_threshold(drop, was_warned=was_warned):
        return None
    quality_held = run.pretrained and quality_holds(run)
    if quality_held and is_spread_out(now) and not was_warned:
        return None
    problem = _problem(run, severe=lost > drop)
    if is_finetune_without_quality(run):
        return replace(problem, note=GIVE_QUALITY)
    if quality_held and is_narrow_cone(now):
        return replace(problem, note=SUBTRACT_MEAN, to_check=())
    return problem


def _mostly_mean(rule: CompleteCollapse, run: RunState, was_warned: bool) -> Problem | None:
    if not is_mostly_mean(run.report):
        return None
    return _problem(run, "a shared mean swamps the differences: ")


def _shrunk(rule: CompleteCollapse, run: RunState, was_warned: bool) -> Problem | None:
    level, now = run.past.best["mean_norm"], run.now("mean_norm")
    quality_held = quality_holds(run) and not has_knn_accuracy_dropped(run)
    if not is_measurable(run.report) or (quality_held and not was_warned):
        return None
    if not level or now >= level * (rule.fall if was_warned else rule.fall**2):
        return None
    description = f"the mean norm has shrunk from {level:.3g} to {now:.3g}"
    return Problem(
        "mean_norm", description, level, to_check=("hard-negative mining", "weight decay")
    )


# Each of these returns the factor on the rule's patience before the run is stopped.


def _unless_growing(rule: CompleteCollapse, run: RunState) -> float:
    """A deep network can start as one point, until BatchNorm or LayerScale has adapted."""
    return NEVER if is_gaining(run) and not has_been_spread_out(run) else 1


def _once_it_had_time(rule: CompleteCollapse, run: RunState) -> float:
    is_young = run.age < 2 * rule.warmup
    if not has_been_spread_out(run) and (is_young or run.is_rising("spread")):
        return NEVER
    # Hard-negative mining first draws all embeddings together, while it learns to order them.
    return NEVER if is_young and has_gained_quality(run, BY_LABELS) else 1


def _unless_harmless(rule: CompleteCollapse, run: RunState) -> float:
    if run.pretrained:
        excused = is_finetune_without_quality(run) or quality_holds(run)
    elif run.past.best["spread"] < WIDE_SPREAD:
        # The reference may be an untrained network's spread, which dips as learning starts.
        excused = run.age < 2 * rule.warmup or is_gaining(run)
    else:
        excused = run.spaced_checks < rule.warmup
    # A shared mean can be useful: under a dot product it encodes an item's popularity.
    is_of_use = has_gained_quality(run) and "alignment" not in run.report.metrics
    if excused or is_of_use or _one_class_explains(rule, run):
        return NEVER
    return 2 if run.is_rising("spread") else 1


def _only_while_sinking(rule: CompleteCollapse, run: RunState) -> float:
    """Stop only while the metrics keep falling, since a slow start also looks collapsed."""
    # Under a small spread, the centred effective rank falls in a healthy start too.
    followed = ("spread", RANK) if is_spread_out(run.report) else ("spread",)
    sinking = any(map(run.is_sinking, followed)) and not is_gaining(run)
    return 1 if sinking and not run.pretrained and run.age >= 2 * rule.warmup else NEVER


_CONDITIONS = {
    "one point": Condition(_one_point, _unless_growing, steps_apart=1),
    "fallen": Condition(_fallen, _unless_harmless),
    "nearly one point": Condition(_nearly_one_point, _once_it_had_time, steps_apart=1),
    "mostly mean": Condition(_mostly_mean, _only_while_sinking),
    "shrunk": Condition(_shrunk),
}


@dataclass(frozen=True, kw_only=True)
class CompleteCollapse(Conditional):
    """The output is one point, or its spread has fallen and is not recovering.

    Attributes:
        floor: A spread below this is collapsed.
        fall: A spread below this share of the best spread so far is collapsed.
        patience: The bad checks in a row that make an alert critical. A recovering run gets
            twice as many.
        warmup: A layer that has looked collapsed from the start gets twice this many checks.
    """

    name: ClassVar[str] = "complete_collapse"
    title: ClassVar[str] = "Complete collapse"
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS
    metrics: ClassVar[tuple[str, ...]] = ("spread", "effective_rank")

    floor: float = SPREAD_FLOOR
    fall: float = SPREAD_LEFT
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_number(self, "floor", 0, 1)
        require_number(self, "fall", 0, 1)
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)
