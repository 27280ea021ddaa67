"""The state of a run at one check: its reference values, and whether it is still warming up.

The state does not grow with the run, and each check's state is computed from the one before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import BATCHNORM, LR_RISING
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._readings import (
    CLOSENESS,
    NON_ZERO,
    QUALITIES,
    RANK,
    SIZE,
    TOKEN_SHARES,
    followed_values,
    is_clearly_healthy,
    is_measurable,
    is_pretrained,
    is_wide,
    looks_collapsed,
)
from uniformity_monitor.rules._thresholds import (
    PATIENCE,
    RECENT,
    STEPS_APART,
    WARMUP,
)

_FOLLOWED: tuple[str, ...] = ("spread", SIZE, NON_ZERO, RANK, CLOSENESS, *QUALITIES)
_FOLLOWED += ("row_perplexity", "active_dims", *TOKEN_SHARES.values())


@dataclass(frozen=True)
class Reference:
    """The highest value of a measure that three checks in a row have held, or the baseline's."""

    value: float = 0.0
    report: Measurement | None = None
    """The last of those checks, or the baseline."""


@dataclass(frozen=True, eq=False, repr=False)
class RunState:
    recent: tuple[Measurement, ...]
    """The last ten checks, which end with this one."""
    baseline: Measurement | None
    first: Measurement
    pretrained: bool
    checks: int = 1
    warmup_reason: str = ""
    """Why the warm-up goes on, or "" once it has ended."""
    checks_since_warmup: int = 0
    """The checks since the warm-up ended, with this one."""
    references: Mapping[str, Reference] = field(default_factory=dict)
    """Like the fields below, they cover only the earlier checks."""
    healthy_checks: int = 0
    recalls: Mapping[int, float] = field(default_factory=dict)
    """Each class's highest recall that two checks in a row have reached."""

    @property
    def report(self) -> Measurement:
        return self.recent[-1]

    @property
    def start(self) -> Measurement:
        return self.baseline or self.first

    @property
    def age(self) -> int:
        """The checks so far, with at most one for each epoch or 20 steps."""
        first, last = self.first, self.report
        if first.step is None or last.step is None or first.step == last.step:
            return self.checks
        epochs = abs((last.epoch or 0) - (first.epoch or 0))
        return 1 + min(self.checks - 1, max(epochs, abs(last.step - first.step) // STEPS_APART))

    @property
    def has_a_warmup(self) -> bool:
        """Pretrained weights need none, unless their BatchNorm layers must adapt to new data."""
        return not self.pretrained or bool(self.report.reference.get(BATCHNORM))

    @property
    def has_been_healthy(self) -> bool:
        return self.pretrained or self.healthy_checks >= PATIENCE

    @property
    def must_keep_its_quality(self) -> bool:
        """Whether the baseline is far from an untrained network's, even if its weights are not."""
        start = self.baseline
        return self.pretrained or (
            start is not None and is_wide(start) and not looks_collapsed(start)
        )

    def reference(self, measure: str) -> Reference:
        return self.references.get(measure, Reference())


def run_state(history: Sequence[Measurement], warmup: int = WARMUP) -> RunState:
    return History.of(history).folded(warmup, advance)


def advance(
    warmup: int, run: RunState | None, report: Measurement, baseline: Measurement | None
) -> RunState:
    """Return the run's state after one more check."""
    if run is None:
        pretrained = baseline is not None and is_pretrained(baseline)
        references = _of_the_baseline(baseline, pretrained=pretrained) if baseline else {}
        if report.reference.get(BATCHNORM):
            # The baseline's statistics were not those of this data, so its size is arbitrary.
            references.pop(SIZE, None)
        run = RunState((report,), baseline, report, pretrained, references=references)
    else:
        run = replace(
            run,
            recent=(*run.recent[1 - RECENT :], report),
            checks=run.checks + 1,
            references=_references_after(run),
            healthy_checks=run.healthy_checks + is_clearly_healthy(run.report),
            recalls=_best_recalls(run),
        )
    reason = "" if run.checks_since_warmup else _why_warming_up(run, warmup)
    since = 0 if reason else run.checks_since_warmup + 1
    return replace(run, warmup_reason=reason, checks_since_warmup=since)


def _why_warming_up(run: RunState, warmup: int) -> str:
    first, more = run.first, warmup - 1
    if run.age < min(warmup, run.checks) and first.step is not None:
        sooner = "" if first.epoch is None else f", or epoch {first.epoch + more} if that is sooner"
        return f"it lasts until step {first.step + more * STEPS_APART}{sooner}"
    if run.age < warmup:
        return f"this is check {run.age} of its first {warmup}"
    return "the learning rate is still rising" if run.report.reference.get(LR_RISING) else ""


def _of_the_baseline(baseline: Measurement, *, pretrained: bool) -> dict[str, Reference]:
    values = followed_values(baseline) if is_measurable(baseline) else {}
    # Random weights can have a higher rank and closer views than any sound run ends with.
    counted = _FOLLOWED if pretrained else ("spread", SIZE, NON_ZERO, *QUALITIES)
    return {name: Reference(values[name], baseline) for name in counted if name in values}


def _references_after(run: RunState) -> Mapping[str, Reference]:
    last = run.recent[-PATIENCE:]
    if len(last) < PATIENCE or not all(map(is_measurable, last)):
        return run.references
    references, values = dict(run.references), [followed_values(each) for each in last]
    # An untrained network's rank can last through the warm-up, and then settle far lower.
    is_trained = run.pretrained or run.checks_since_warmup
    for name in _FOLLOWED:
        held = min(each.get(name, 0) for each in values)
        if held > run.reference(name).value and (name != RANK or is_trained):
            references[name] = Reference(held, run.report)
    return references


def _best_recalls(run: RunState) -> dict[int, float]:
    earlier = run.recent[-2].classes if len(run.recent) > 1 else ()
    before = {each.label: each.value for each in earlier}
    return {
        each.label: max(run.recalls.get(each.label, 0), min(each.value, before.get(each.label, 0)))
        for each in run.report.classes
    } or dict(run.recalls)
