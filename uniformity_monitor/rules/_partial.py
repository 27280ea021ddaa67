"""Partial collapse: some of the embeddings have collapsed, while the averages may look healthy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._conditions import Condition, Conditional, Problem
from uniformity_monitor.rules._groups import collapsed_group_in
from uniformity_monitor.rules._parts import clump_in, collapsed_tokens_in, merged_classes_in
from uniformity_monitor.rules._readings import has_measurable_rank, token_shares
from uniformity_monitor.rules._run_state import GROUP_SHAPES, RunState
from uniformity_monitor.rules._settings import require_count
from uniformity_monitor.rules._start import is_wide
from uniformity_monitor.rules._thresholds import PATIENCE, SPREAD_FLOOR, WARMUP


def _group(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    return collapsed_group_in(run.report, run.baseline, was_warned=was_warned)


def _clump(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    return clump_in(run.report, run.start, was_warned=was_warned)


def _merged_classes(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    levels, baseline = dict(run.past.recalls), run.baseline
    # Training may rightly merge classes that random weights happened to separate.
    for recall in baseline.classes if baseline and (run.pretrained or is_wide(baseline)) else ():
        levels[recall.label] = max(levels.get(recall.label, 0), recall.value)
    return merged_classes_in(run.report, levels, was_warned=was_warned)


def _tokens(rule: PartialCollapse, run: RunState, was_warned: bool) -> Problem | None:
    first = token_shares(run.start)
    levels = {name: max(value, run.past.best[name]) for name, value in first.items()}
    return collapsed_tokens_in(run.report, levels, was_warned=was_warned)


def _is_recovering(run: RunState) -> bool:
    problem = collapsed_group_in(run.report, run.baseline, was_warned=True)
    if problem is None or run.now("worst_group_spread") < SPREAD_FLOOR:
        return False
    return problem.metric in GROUP_SHAPES and run.is_rising(problem.metric)


def _longer_if_young_or_recovering(rule: PartialCollapse, run: RunState) -> float:
    """From scratch, one group may start to learn later than the others."""
    is_young = not run.pretrained and run.spaced_checks < rule.warmup
    return 2 if is_young or _is_recovering(run) else 1


_CONDITIONS = {
    "group": Condition(_group, _longer_if_young_or_recovering),
    "merged classes": Condition(_merged_classes),
    "clump": Condition(_clump),
    "tokens": Condition(_tokens),
}


@dataclass(frozen=True, kw_only=True)
class PartialCollapse(Conditional):
    """A group, some classes, a clump of rows or each sample's tokens have collapsed.

    It is critical only for a group of `groups=` that stays collapsed.

    Attributes:
        patience: The bad checks in a row that make an alert critical.
        warmup: The checks that a layer gets to warm up, or twice that if it is untrained.
    """

    name: ClassVar[str] = "partial_collapse"
    title: ClassVar[str] = "Partial collapse"
    drop_prefix: ClassVar[str] = "over all the rows, "
    metrics: ClassVar[tuple[str, ...]] = (
        *("worst_group_spread", "worst_group_rank", "worst_group_quality", "clump_share"),
        *("knn_balanced_accuracy", "token_spread", "token_dependence"),
    )
    conditions: ClassVar[Mapping[str, Condition]] = _CONDITIONS

    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def can_judge(self, report: Measurement) -> bool:
        return has_measurable_rank(report)


def collapsed_part_in(report: Measurement) -> Problem | None:
    """Return the partial collapse that one report shows on its own, if any."""
    return (
        collapsed_group_in(report, None, was_warned=False)
        or clump_in(report, None, was_warned=False)
        or collapsed_tokens_in(report, {}, was_warned=False)
    )
