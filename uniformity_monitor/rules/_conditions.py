"""The two layers of a built-in rule: what is wrong with a layer now, and whether to stop for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._advice import USUAL_ADVICE, with_advice
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._quality import describe_drop
from uniformity_monitor.rules._readings import QUALITIES, is_measurable
from uniformity_monitor.rules._run_state import RunState, advance, checks_between
from uniformity_monitor.rules._thresholds import STEPS_APART, WARNING_SHARE
from uniformity_monitor.rules._warmup import is_warming_up

NEVER = math.inf


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a layer now."""

    metric: str
    description: str
    level: float | None = None
    """What the metric fell from, if it is wrong for having fallen."""
    is_severe: bool = True
    """Whether it is past the line for a stop, and not only that for a warning."""
    note: str = ""
    """A sentence that follows the numbers."""
    to_check: tuple[str, ...] | None = None
    """What the user should check. None stands for the rule's usual advice."""


@dataclass(frozen=True)
class Condition:
    detect: Callable[[Any, RunState, bool], Problem | None]
    """From the rule, the course, and whether the condition held at the check before."""
    patience: Callable[[Any, RunState], float] = lambda rule, run: NEVER
    """How many times the rule's patience a grave trouble must last. All exemptions are here."""
    steps_apart: int = STEPS_APART


def warning_threshold(drop: float, *, was_warned: bool) -> float:
    """The share of a level whose loss is warned, where `loss` would stop the run.

    Once it has been, the measure must come halfway back from there.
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
    """What a rule makes of one check."""

    run: RunState
    problems: Mapping[str, Problem] = field(default_factory=dict)
    """By condition."""
    warned: Streak | None = None
    """The checks in a row with any trouble. It does not begin while the layer is opening out."""
    severe: Mapping[str, Streak] = field(default_factory=dict)


class Conditional:
    """A rule that is a table of conditions. Of equally severe ones, the first speaks."""

    conditions: ClassVar[Mapping[str, Condition]]
    title: ClassVar[str]
    name: ClassVar[str]
    drop_prefix: ClassVar[str] = ""
    """What introduces the layer's loss of quality, where the trouble is only a part's."""
    patience: int
    warmup: int

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        state = History.of(history).folded(self, _step)
        if state.warned is None:
            return None
        run, problems = state.run, state.problems
        stopping = [problems[name] for name in problems if _has_lasted(self, state, name)]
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
        """Whether anything is wrong with the layer, alert or no alert."""
        return bool(History.of(history).folded(self, _step).problems)


def problems_at(
    rule: Conditional, run: RunState, already_warned: Container[str] = ()
) -> dict[str, Problem]:
    """The state: what is wrong now, by condition. `told` are those with an open warning."""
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
        # The layer has become too bad to read, which ends no trouble.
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
    """The stop: a grave trouble has lasted, and nothing excuses it."""
    streak, condition, run = state.severe.get(name), rule.conditions[name], state.run
    if streak is None:
        return False
    lasted = checks_between(streak.first, run.report, streak.checks, condition.steps_apart)
    return lasted >= rule.patience * condition.patience(rule, run)
