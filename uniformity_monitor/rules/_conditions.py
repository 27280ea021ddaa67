"""The base of the built-in rules, which detect problems and then decide whether to stop."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import warns_only
from uniformity_monitor.rules._advice import USUAL_ADVICE, with_advice
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._quality import describe_drop
from uniformity_monitor.rules._readings import QUALITIES, is_measurable, is_point
from uniformity_monitor.rules._run_state import RunState, advance, checks_between
from uniformity_monitor.rules._thresholds import PATIENCE, STEPS_APART, WARNING_SHARE
from uniformity_monitor.rules._warmup import is_warming_up

NEVER = math.inf


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a layer now."""

    metric: str
    description: str
    level: float | None = None
    """The reference value that the metric fell from, if the problem is a fall."""
    is_severe: bool = True
    """Whether the metric is past the threshold for a stop, and not only that for a warning."""
    note: str = ""
    """A sentence that follows the numbers."""
    to_check: tuple[str, ...] | None = None
    """What the user should check. None stands for the rule's usual advice."""


@dataclass(frozen=True)
class Condition:
    detect: Callable[[Any, RunState, bool], Problem | None]
    """Takes the rule, the run's state, and whether this condition already has an open warning."""
    patience: Callable[[Any, RunState], float] = lambda rule, run: NEVER
    """The factor on the rule's patience for a severe problem. Every exemption is made here."""
    steps_apart: int = STEPS_APART


def warning_threshold(drop: float, *, was_warned: bool) -> float:
    """Return the relative drop that raises a warning, given the `drop` that stops the run.

    An open warning ends only when the metric has come halfway back from that threshold.
    """
    return WARNING_SHARE * drop / (2 if was_warned else 1)


@dataclass(frozen=True)
class Streak:
    first: Measurement
    checks: int = 1


def _longer(streak: Streak | None, report: Measurement) -> Streak:
    return Streak(streak.first, streak.checks + 1) if streak else Streak(report)


@dataclass(frozen=True)
class RuleState:
    """What a rule has found at one check."""

    run: RunState
    problems: Mapping[str, Problem] = field(default_factory=dict)
    """The problems by the name of their condition."""
    warned: Streak | None = None
    """The consecutive checks with a problem. It does not begin while the layer is warming up."""
    severe: Mapping[str, Streak] = field(default_factory=dict)


class Conditional:
    """A rule made of a table of conditions. Of equally severe ones, the first is reported."""

    conditions: ClassVar[Mapping[str, Condition]]
    title: ClassVar[str]
    name: ClassVar[str]
    drop_prefix: ClassVar[str] = ""
    """The words before the whole layer's drop in quality, if the problem is only in a part."""
    judges_further_layers: ClassVar[bool] = True
    patience: int
    warmup: int

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        state = History.of(history).folded(self, _step)
        if state.warned is None:
            return None
        run, problems = state.run, state.problems
        stopping = [problems[name] for name in problems if _has_lasted(self, state, name)]
        if warns_only(run.report) and not stopping:
            problems = _of_a_further_layer(run, problems)
        if not problems:
            return None
        problem = next(iter(stopping or problems.values()))
        title = self.title if stopping else f"Possible {self.title.lower()}"
        lost = "" if problem.metric in QUALITIES else describe_drop(run)
        facts = "; ".join(filter(None, [problem.description, lost and self.drop_prefix + lost]))
        facts = ". ".join(filter(None, [facts, problem.note]))
        usual = USUAL_ADVICE.get(self.name, ())
        return with_advice(
            "critical" if stopping else "warning",
            f"{title}: {facts}.",
            usual if problem.to_check is None else problem.to_check,
            state.warned.checks,
        )

    def can_judge(self, report: Measurement) -> bool:
        return is_measurable(report)

    def has_problem(self, history: Sequence[Measurement]) -> bool:
        """Return whether any condition holds at the latest check, even if it raises no alert."""
        return bool(History.of(history).folded(self, _step).problems)


def _of_a_further_layer(run: RunState, problems: Mapping[str, Problem]) -> dict[str, Problem]:
    """Return the problems that a further layer is warned of before they would stop a run.

    The loss does not act on a backbone directly, and from scratch it often dips and recovers.
    """
    is_trained = run.pretrained or run.past.healthy_checks >= PATIENCE
    counts = is_trained or is_point(run.report)
    return {name: problem for name, problem in problems.items() if counts and problem.is_severe}


def problems_at(
    rule: Conditional, run: RunState, already_warned: Container[str] = ()
) -> dict[str, Problem]:
    """Return the problems by condition. `already_warned` names those with an open warning."""
    found = {
        name: each.detect(rule, run, name in already_warned)
        for name, each in rule.conditions.items()
    }
    return {name: problem for name, problem in found.items() if problem}


def _step(
    rule: Conditional, before: RuleState | None, report: Measurement, baseline: Measurement | None
) -> RuleState:
    run = advance(rule.warmup, before.run if before else None, report, baseline)
    before = before or RuleState(run)
    problems = problems_at(rule, run, before.problems if before.warned else ())
    if before.warned and is_measurable(report) and not rule.can_judge(report):
        # The layer has become too collapsed for this rule to judge, so its problems still stand.
        problems = {**before.problems, **problems}
    if not problems or (before.warned is None and is_warming_up(run, rule.warmup)):
        return RuleState(run, problems)
    severe = {
        name: _longer(before.severe.get(name), report)
        for name, problem in problems.items()
        if problem.is_severe
    }
    return RuleState(run, problems, _longer(before.warned, report), severe)


def _has_lasted(rule: Conditional, state: RuleState, name: str) -> bool:
    """Return whether a severe problem has lasted long enough to stop the run."""
    streak, condition, run = state.severe.get(name), rule.conditions[name], state.run
    if streak is None:
        return False
    lasted = checks_between(streak.first, run.report, streak.checks, condition.steps_apart)
    return lasted >= rule.patience * condition.patience(rule, run)
