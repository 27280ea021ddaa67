"""Named conditions on a run's course, and the one way from a condition to a warning or a stop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from uniformity_monitor.report import Report
from uniformity_monitor.rules._causes import with_causes
from uniformity_monitor.rules._course import Course
from uniformity_monitor.rules._episodes import Finding
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._quality import loss_of_quality

NEVER = math.inf

_FURTHEST_ONSET = 256


@dataclass(frozen=True)
class Condition:
    """Each function takes the rule, for its settings, and the course."""

    holds: Callable[[Any, Course], bool]
    words: Callable[[Any, Course], str]
    patience: Callable[[Any, Course], float] = lambda rule, course: NEVER
    """How many times the rule's patience it must last to be critical."""
    spared: Callable[[Any, Course], bool] = lambda rule, course: False
    """Whether the run may just be starting. It is then not told, but an open warning stays."""
    every_check: bool = False
    """Whether it counts every check, however close together they are."""


class Conditional:
    """A rule that is a table of conditions. Of equally severe ones, the first speaks."""

    conditions: ClassVar[Mapping[str, Condition]]
    title: ClassVar[str]
    name: ClassVar[str]
    patience: int
    warmup: int

    def __call__(self, history: Sequence[Report]) -> Finding | None:
        course = History.of(history).course(self.warmup)
        found = [
            (*self._escalate(condition, course), condition)
            for condition in self.conditions.values()
            if condition.holds(self, course) and not condition.spared(self, course)
        ]
        if not found:
            return None
        critical, checks, condition = max(found, key=lambda each: each[0])
        title = self.title if critical else f"Possible {self.title.lower()}"
        loss = loss_of_quality(course)
        lost = str(loss) if loss and loss.is_beyond_noise else ""
        facts = "; ".join(dict.fromkeys(filter(None, [lost, condition.words(self, course)])))
        message = with_causes(f"{title}: {facts}.", self.name, course)
        return Finding("critical" if critical else "warning", message, checks)

    def lingers(self, history: Sequence[Report]) -> bool:
        course = History.of(history).course(self.warmup)
        return any(condition.holds(self, course) for condition in self.conditions.values())

    def _escalate(self, condition: Condition, course: Course) -> tuple[bool, int]:
        """Whether it has lasted long enough to be critical, and how many checks it has."""
        needed = self.patience * condition.patience(self, course)
        streak = [course]
        while len(streak) < _FURTHEST_ONSET or len(streak) < needed < NEVER:
            earlier = streak[-1].previous if condition.every_check else streak[-1].spaced
            if earlier is None or not condition.holds(self, earlier):
                break
            streak.append(earlier)
        lasted = len(streak) >= needed
        critical = lasted and not any(
            condition.spared(self, c) for c in streak[: math.ceil(needed)]
        )
        return critical, course.checks - streak[-1].checks + 1
