"""The two layers of a built-in rule: what is wrong with a layer now, and whether to stop for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._advice import USUAL_ADVICE, with_advice
from uniformity_monitor.rules._course import Course, advance, checks_between
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._opening import is_opening_out
from uniformity_monitor.rules._quality import loss_in_words
from uniformity_monitor.rules._readings import QUALITIES, is_measurable
from uniformity_monitor.rules._thresholds import STEPS_APART, WARNING_SHARE

NEVER = math.inf


@dataclass(frozen=True)
class Trouble:
    """One thing that is wrong with a layer now."""

    metric: str
    words: str
    level: float | None = None
    """What the metric fell from, if it is wrong for having fallen."""
    is_grave: bool = True
    """Whether it is past the line for a stop, and not only that for a warning."""
    note: str = ""
    """A sentence that follows the numbers."""
    to_check: tuple[str, ...] | None = None
    """What the user should check. None stands for the rule's usual advice."""


@dataclass(frozen=True)
class Condition:
    state: Callable[[Any, Course, bool], Trouble | None]
    """From the rule, the course, and whether the condition held at the check before."""
    patience: Callable[[Any, Course], float] = lambda rule, course: NEVER
    """How many times the rule's patience a grave trouble must last. All exemptions are here."""
    steps_apart: int = STEPS_APART


def line_for_a_warning(loss: float, *, held_before: bool) -> float:
    """The share of a level whose loss is warned, where `loss` would stop the run.

    Once it has been, the measure must come halfway back from there.
    """
    return WARNING_SHARE * loss / (2 if held_before else 1)


@dataclass(frozen=True)
class Streak:
    first: Measurement
    checks: int = 1


def _longer(streak: Streak | None, report: Measurement) -> Streak:
    return Streak(streak.first, streak.checks + 1) if streak else Streak(report)


@dataclass(frozen=True)
class Standing:
    """What a rule makes of one check."""

    course: Course
    troubles: Mapping[str, Trouble] = field(default_factory=dict)
    """By condition."""
    warned: Streak | None = None
    """The checks in a row with any trouble. It does not begin while the layer is opening out."""
    grave: Mapping[str, Streak] = field(default_factory=dict)


class Conditional:
    """A rule that is a table of conditions. Of equally severe ones, the first speaks."""

    conditions: ClassVar[Mapping[str, Condition]]
    title: ClassVar[str]
    name: ClassVar[str]
    before_a_loss: ClassVar[str] = ""
    """What introduces the layer's loss of quality, where the trouble is only a part's."""
    patience: int
    warmup: int

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        standing = History.of(history).folded(self, _step)
        if standing.warned is None:
            return None
        course, troubles = standing.course, standing.troubles
        stopping = [troubles[name] for name in troubles if _has_lasted(self, standing, name)]
        trouble = next(iter(stopping or troubles.values()))
        title = self.title if stopping else f"Possible {self.title.lower()}"
        lost = "" if trouble.metric in QUALITIES else loss_in_words(course)
        facts = "; ".join(filter(None, [trouble.words, lost and self.before_a_loss + lost]))
        facts = ". ".join(filter(None, [facts, trouble.note]))
        usual = USUAL_ADVICE.get(self.name, ())
        return with_advice(
            "critical" if stopping else "warning",
            f"{title}: {facts}.",
            usual if trouble.to_check is None else trouble.to_check,
            standing.warned.checks,
        )

    def can_judge(self, report: Measurement) -> bool:
        return is_measurable(report)

    def lingers(self, history: Sequence[Measurement]) -> bool:
        """Whether anything is wrong with the layer, alert or no alert."""
        return bool(History.of(history).folded(self, _step).troubles)


def troubles_at(rule: Conditional, course: Course, told: Container[str] = ()) -> dict[str, Trouble]:
    """The state: what is wrong now, by condition. `told` are those with an open warning."""
    found = {name: each.state(rule, course, name in told) for name, each in rule.conditions.items()}
    return {name: trouble for name, trouble in found.items() if trouble}


def _step(
    rule: Conditional, before: Standing | None, report: Measurement, baseline: Measurement | None
) -> Standing:
    course = advance(rule.warmup, before.course if before else None, report, baseline)
    before = before or Standing(course)
    troubles = troubles_at(rule, course, before.troubles if before.warned else ())
    if before.warned and is_measurable(report) and not rule.can_judge(report):
        # The layer has become too bad to read, which ends no trouble.
        troubles = {**before.troubles, **troubles}
    if not troubles or (before.warned is None and is_opening_out(course, rule.warmup)):
        return Standing(course, troubles)
    grave = {
        name: _longer(before.grave.get(name), report)
        for name, trouble in troubles.items()
        if trouble.is_grave
    }
    return Standing(course, troubles, _longer(before.warned, report), grave)


def _has_lasted(rule: Conditional, standing: Standing, name: str) -> bool:
    """The stop: a grave trouble has lasted, and nothing excuses it."""
    streak, condition, course = standing.grave.get(name), rule.conditions[name], standing.course
    if streak is None:
        return False
    lasted = checks_between(streak.first, course.report, streak.checks, condition.steps_apart)
    return lasted >= rule.patience * condition.patience(rule, course)
