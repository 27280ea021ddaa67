"""The state of a run at one check: the report, the baseline, the best values and the trends.

The state does not grow with the run, and each check's state is computed from the one before.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import correlation

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._readings import (
    QUALITIES,
    RANK,
    TOKEN_SHARES,
    is_clearly_healthy,
    is_measurable,
    is_paired,
    is_pretrained,
    is_wide,
    looks_collapsed,
    token_shares,
    view_distance,
)
from uniformity_monitor.rules._thresholds import (
    LARGE_CHANGE,
    PATIENCE,
    SMALL_CHANGE,
    STEADY_FALL,
    STEPS_APART,
    STEPS_IN_AN_EPOCH,
    WARMUP,
)

_KEPT = 3 * PATIENCE


@dataclass(frozen=True)
class Trend:
    recent: tuple[float, ...] = ()

    def with_value(self, value: float | None) -> Trend:
        if value is None or not math.isfinite(value):
            return self
        return Trend((*self.recent[1 - _KEPT :], value))

    @property
    def sustained(self) -> float:
        """The lowest of the last three values, so that a spike sets no reference."""
        return min(self.recent[-PATIENCE:]) if len(self.recent) >= PATIENCE else 0.0

    def is_falling(self) -> bool:
        """Return whether the last value is clearly below the higher of the two before it."""
        return SMALL_CHANGE * self.recent[-1] < max(self.recent[-PATIENCE:])

    def rises_to(self, value: float, by: float = SMALL_CHANGE, within: int = _KEPT) -> bool:
        """Return whether `value` exceeds `by` times the lowest of the last `within` values."""
        return value > by * min(self.recent[-within:], default=math.inf)

    def sinks_to(self, value: float) -> bool:
        """Return whether the values fall too steadily for noise, and `value` does not rise."""
        if len(self.recent) < _KEPT or min(self.recent) <= 0 or self.rises_to(value):
            return False
        start, middle, end = self.recent[:: _KEPT // 2]
        if min(start / middle, middle / end) < math.sqrt(SMALL_CHANGE):
            return False
        return correlation(range(_KEPT), [math.log(each) for each in self.recent]) < STEADY_FALL


CLOSENESS = "closeness"
"""The inverse of the distance between views, so that higher is better for every followed metric."""
_FOLLOWED: tuple[str, ...] = ("spread", RANK, "mean_norm", "row_perplexity", CLOSENESS, *QUALITIES)
GROUP_SHAPES = ("worst_group_spread", "worst_group_rank")
_FOLLOWED += (*TOKEN_SHARES.values(), *GROUP_SHAPES, "active_dims")


@dataclass(frozen=True)
class Level:
    value: float = 0.0
    report: Measurement | None = None
    """The check that reached the value."""


@dataclass(frozen=True)
class Past:
    """A summary of the checks so far."""

    trends: Mapping[str, Trend] = field(default_factory=lambda: dict.fromkeys(_FOLLOWED, Trend()))
    best: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(_FOLLOWED, 0.0))
    """Each metric's highest sustained value while the layer did not look collapsed."""
    trained_rank: Level = Level()
    """The highest rank that is known to come from training or pretraining."""
    early_rank: Level = Level()
    """The highest of the other ranks, which may be that of an untrained network."""
    rank_halved: bool = False
    """Whether the rank has halved between two consecutive checks since `early_rank`."""
    lowest_rank: tuple[float, float] = (math.inf, 0.0)
    """The lowest rank since the spread last grew, and the spread then."""
    widest: float = 0.0
    """The highest spread of the baseline or any check."""
    began_healthy: bool = False
    """Whether there is a baseline that does not look collapsed."""
    healthy_checks: int = 0
    """How many checks were clearly healthy."""
    recalls: Mapping[int, float] = field(default_factory=dict)
    """Each class's highest recall that two consecutive checks have reached."""


@dataclass(frozen=True, eq=False, repr=False)
class RunState:
    report: Measurement
    baseline: Measurement | None
    pretrained: bool
    first: Measurement
    checks: int
    past: Past
    """Covers only earlier checks, and only those that are an epoch or 20 steps apart."""
    last_counted: Measurement | None

    @property
    def start(self) -> Measurement:
        return self.baseline or self.first

    @property
    def spaced_checks(self) -> int:
        """The checks so far, counting at most one for each epoch or 20 steps."""
        return checks_between(self.first, self.report, self.checks, STEPS_APART)

    @property
    def age(self) -> int:
        """The checks so far, at most one for each epoch or 200 steps: the time given to learn."""
        return checks_between(self.first, self.report, self.checks, STEPS_IN_AN_EPOCH)

    def now(self, metric: str) -> float:
        return _followed(self.report).get(metric, 0.0)

    def is_rising(self, metric: str) -> bool:
        return self.past.trends[metric].rises_to(self.now(metric))

    def is_sinking(self, metric: str) -> bool:
        return self.past.trends[metric].sinks_to(self.now(metric))


def checks_between(first: Measurement, last: Measurement, checks: int, steps_apart: int) -> int:
    """Return `checks`, but count at most one for each epoch or `steps_apart` steps."""
    if first.step is None or last.step is None or first.step == last.step:
        return checks
    epochs = abs((last.epoch or 0) - (first.epoch or 0))
    return 1 + min(checks - 1, max(epochs, abs(last.step - first.step) // steps_apart))


def run_state(history: Sequence[Measurement], warmup: int = WARMUP) -> RunState:
    return History.of(history).folded(warmup, advance)


def advance(
    warmup: int, run: RunState | None, report: Measurement, baseline: Measurement | None
) -> RunState:
    """Return the run's state after one more check."""
    if run is None:
        pretrained = baseline is not None and is_pretrained(baseline)
        past = _before_training(baseline, pretrained=pretrained) if baseline else Past()
        return RunState(report, baseline, pretrained, report, 1, past, None)
    counted = run.last_counted
    if counted is None or checks_between(counted, run.report, 2, STEPS_APART) == 2:
        run = replace(run, past=_updated_past(run, warmup), last_counted=run.report)
    return replace(run, report=report, checks=run.checks + 1)


def _followed(report: Measurement) -> Mapping[str, float]:
    values = {**report.metrics, **token_shares(report)}
    if not is_paired(report):
        return values
    distance = view_distance(report)
    return {**values, CLOSENESS: 1 / distance if distance else 1e12}


def _before_training(baseline: Measurement, *, pretrained: bool) -> Past:
    if not is_measurable(baseline):
        return Past()
    past = Past(widest=baseline.metrics["spread"])
    if looks_collapsed(baseline):
        return past
    best = {**past.best, "spread": baseline.metrics["spread"]}
    trained = Level(baseline.metrics[RANK], baseline) if pretrained else Level()
    return replace(past, best=best, trained_rank=trained, began_healthy=True)


def _updated_past(run: RunState, warmup: int) -> Past:
    """Return the run's past with its latest check added."""
    past, report = run.past, run.report
    if not is_measurable(report):
        return past
    values = _followed(report)
    trends = {name: trend.with_value(values.get(name)) for name, trend in past.trends.items()}
    rank, spread = values[RANK], values["spread"]
    lowest, spread_then = past.lowest_rank
    # BatchNorm's running statistics raise the rank too, but the spread along with it.
    is_new_low = rank < lowest or spread > SMALL_CHANGE**2 * spread_then
    past = replace(
        past,
        trends=trends,
        widest=max(past.widest, spread),
        lowest_rank=(rank, spread) if is_new_low else past.lowest_rank,
        rank_halved=has_rank_halved(run),
        recalls=_best_recalls(run),
    )
    if looks_collapsed(report):
        return past
    best = {name: max(value, trends[name].sustained) for name, value in past.best.items()}
    past = replace(past, best=best, healthy_checks=past.healthy_checks + is_clearly_healthy(report))
    level = Level(trends[RANK].sustained, report)
    if _is_rank_from_training(run, past, warmup):
        return replace(past, trained_rank=level) if level.value > past.trained_rank.value else past
    if level.value > past.early_rank.value:
        return replace(past, early_rank=level, rank_halved=False)
    return past


def _best_recalls(run: RunState) -> dict[int, float]:
    best, earlier = run.past.recalls, run.last_counted
    before = {each.label: each.value for each in earlier.classes} if earlier else {}
    return {
        each.label: max(best.get(each.label, 0), min(each.value, before.get(each.label, 0)))
        for each in run.report.classes
    }


def has_rank_halved(run: RunState) -> bool:
    before = run.past.trends[RANK].recent[-1:]
    return run.past.rank_halved or any(run.now(RANK) < rank / 2 for rank in before)


def _is_rank_from_training(run: RunState, past: Past, warmup: int) -> bool:
    """Return whether the rank of the last three checks is a result of training."""
    rank = past.trends[RANK]
    if run.pretrained or run.age >= 4 * warmup:
        return True
    if run.spaced_checks < warmup:
        return False
    climbed = rank.sustained > SMALL_CHANGE**2 * past.lowest_rank[0]
    if is_paired(run.report) and not rank.is_falling():
        return climbed or have_views_aligned(run.start, run.report)
    return climbed or ("alignment" not in run.report.metrics and is_wide(run.start))


def have_views_aligned(then: Measurement, now: Measurement) -> bool:
    known = all("alignment" in r.metrics and r.metrics["spread"] > 0 for r in (then, now))
    return known and LARGE_CHANGE * view_distance(now) < view_distance(then)
