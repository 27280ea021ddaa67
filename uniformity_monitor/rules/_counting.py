"""Count the bad checks of a built-in rule, and turn the count into a warning or a stop."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import warns_only
from uniformity_monitor.rules._advice import USUAL_ADVICE, with_advice
from uniformity_monitor.rules._episodes import ONLY_WARNS, Finding, bad_check
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._holds import Hold
from uniformity_monitor.rules._lines import TableRow
from uniformity_monitor.rules._quality import describe_drop, has_lost_quality
from uniformity_monitor.rules._readings import QUALITIES, RANK, SIZE, is_measurable, is_point
from uniformity_monitor.rules._run_state import RunState, advance
from uniformity_monitor.rules._settings import require_count
from uniformity_monitor.rules._thresholds import PATIENCE, WARMUP

_SHAPES = ("spread", SIZE, RANK)


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a layer now."""

    metric: str
    description: str
    level: float | None = None
    """The reference value that the metric fell from, if the problem is a fall."""
    is_severe: bool = True
    """Whether the metric is past the line for a bad check, and not only that for a warning."""
    to_check: tuple[str, ...] | None = None
    """What the user should check. None stands for the rule's usual advice."""
    hold: Hold | None = None
    not_yet: str = ONLY_WARNS
    """The sentence that says what would make the check bad, while the problem is not severe."""
    nearness: float = 0.0
    """How near the metric is to the line for a bad check, which it reaches at 1."""

    @property
    def is_bad(self) -> bool:
        return self.is_severe and self.hold is None

    @property
    def begins_a_warning(self) -> bool:
        return self.hold is None or (self.is_severe and self.hold.warns)


@dataclass(frozen=True)
class Count:
    """Where a rule stands at one check."""

    run: RunState
    problems: Mapping[str, Problem] = field(default_factory=dict)
    """The problems that are warned of, by the name of their row."""
    warned_checks: int = 0
    bad_checks: int = 0

    @property
    def worst(self) -> Problem | None:
        return max(self.problems.values(), key=_urgency, default=None)


@dataclass(frozen=True, kw_only=True)
class CountingRule:
    """A rule whose alert turns critical after `patience` bad checks in a row."""

    title: ClassVar[str]
    name: ClassVar[str]
    drop_prefix: ClassVar[str] = ""
    """The words before the whole layer's drop in quality, if the problem is only in a part."""
    judges_further_layers: ClassVar[bool] = True
    patience: int = PATIENCE
    warmup: int = WARMUP

    def __post_init__(self) -> None:
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)

    def problems(self, run: RunState, warned: Container[str] = ()) -> dict[str, Problem]:
        """Return the problems by row. `warned` names the rows with an open warning."""
        raise NotImplementedError

    def can_judge(self, report: Measurement) -> bool:
        return is_measurable(report)

    def count(self, history: Sequence[Measurement]) -> Count:
        return History.of(history).folded(self, _count_one_more)

    def has_problem(self, history: Sequence[Measurement]) -> bool:
        """Return whether a warning stands, even if it is too mild to raise a new alert."""
        return bool(self.count(history).problems)

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        count = self.count(history)
        run, problem, is_critical = count.run, count.worst, count.bad_checks >= self.patience
        if problem is None or not (is_critical or _is_worth_a_warning(run, problem)):
            return None
        title = self.title if is_critical else f"Possible {self.title.lower()}"
        lost = "" if problem.metric in QUALITIES else describe_drop(run)
        facts = "; ".join(filter(None, [problem.description, lost and self.drop_prefix + lost]))
        finding = with_advice(
            "critical" if is_critical else "warning",
            f"{title}: {facts}.",
            USUAL_ADVICE.get(self.name, ()) if problem.to_check is None else problem.to_check,
            count.warned_checks,
        )
        if problem.is_bad:
            return replace(finding, outlook=bad_check(count.bad_checks, self.patience))
        held = problem.hold and f"There is no stop {problem.hold.text}."
        return replace(finding, outlook=held or problem.not_yet)


class TableRule(CountingRule):
    """A rule that is made of rows of the table."""

    def rows(self, run: RunState) -> list[TableRow | None]:
        """Return each row at this check, or None for a row that does not apply to this run."""
        raise NotImplementedError

    def problems(self, run: RunState, warned: Container[str] = ()) -> dict[str, Problem]:
        return {
            each.name: _problem(each)
            for each in filter(None, self.rows(run))
            if each.is_past(each.recovered if each.name in warned else each.warned)
        }


def _problem(row: TableRow) -> Problem:
    level = None if row.higher_is_worse else row.reference
    problem = Problem(
        row.metric, row.description, level, row.is_past(row.bad), row.to_check, row.hold
    )
    if row.bad is None or problem.is_severe:
        return problem
    lower, higher = sorted((row.value, row.bad))
    side = "over" if row.higher_is_worse else "under"
    not_yet = f"It stays a warning unless the value goes {side} {row.bad:.3g}."
    return replace(problem, not_yet=not_yet, nearness=lower / higher if higher else 0)


def _urgency(problem: Problem) -> tuple[bool, bool, float]:
    return problem.is_bad, problem.is_severe, 0 if problem.is_severe else problem.nearness


def _restored(problem: Problem) -> Problem:
    return Problem(problem.metric, "its shape has recovered, but not its quality", is_severe=False)


def _is_worth_a_warning(run: RunState, problem: Problem) -> bool:
    """The loss does not act on a further layer directly, and it often dips and recovers."""
    if not warns_only(run.report):
        return True
    return problem.is_bad and (run.has_been_healthy or is_point(run.report))


def _count_one_more(
    rule: CountingRule, before: Count | None, report: Measurement, baseline: Measurement | None
) -> Count:
    run = advance(rule.warmup, before.run if before else None, report, baseline)
    before = before or Count(run)
    problems = {
        row: problem
        for row, problem in rule.problems(run, before.problems).items()
        if row in before.problems or problem.begins_a_warning
    }
    if is_measurable(report) and not rule.can_judge(report):
        # The layer has become too collapsed for this rule to judge, so its problems still stand.
        problems = {**before.problems, **problems}
    if not problems and has_lost_quality(run):
        # A regulariser can restore the shape and leave the embeddings as useless as they were.
        problems = {row: _restored(p) for row, p in before.problems.items() if p.metric in _SHAPES}
    if not problems:
        return Count(run)
    is_bad = any(problem.is_bad for problem in problems.values())
    return Count(run, problems, before.warned_checks + 1, before.bad_checks + 1 if is_bad else 0)
