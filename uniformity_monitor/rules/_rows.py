"""Rules about the rows themselves: whether they are finite, and whether there are enough."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import LOST_STEPS
from uniformity_monitor.rules._advice import CHECK_FOR_DEAD_UNITS, USUAL_ADVICE, with_advice
from uniformity_monitor.rules._episodes import ONLY_WARNS, Finding, bad_check
from uniformity_monitor.rules._readings import (
    count,
    count_latest,
    is_measurable,
    is_mostly_non_finite,
    is_point,
    is_zero,
    rows_seen,
)
from uniformity_monitor.rules._run_state import run_state
from uniformity_monitor.rules._settings import require_count, require_number
from uniformity_monitor.rules._thresholds import (
    CEILING,
    FEW_CODES,
    MIN_SAMPLES,
    RANK_LEFT,
    REPEATED_SHARE,
    SPREAD_FLOOR,
)


@dataclass(frozen=True, kw_only=True)
class NonFinite:
    """Rows hold NaN or infinity, or the training loss does. Any such row is a warning.

    Attributes:
        share: The share of the rows that must be non-finite for a critical alert.
        patience: The checks in a row that must reach `share`. A loss that is hardly ever finite
            is critical after one more.
    """

    name: ClassVar[str] = "non_finite"
    metrics: ClassVar[tuple[str, ...]] = ("non_finite_rows",)
    judges_further_layers: ClassVar[bool] = True

    share: float = 0.5
    patience: int = 2

    def __post_init__(self) -> None:
        require_number(self, "share", 0, 1)
        require_count(self, "patience", 1)

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        now = history[-1]
        bad = count(now, "non_finite_rows")
        facts = [f"{bad} of {rows_seen(now)} embeddings hold NaN or infinity"] * bool(bad)
        if (lost := now.metrics.get(LOST_STEPS, 0)) >= 1 / 2:
            facts.append(f"{lost:.0%} of the losses seen since the last check were not finite")
        if not facts:
            return None
        widespread = count_latest(history, self._is_widespread, self.patience)
        # One check more, since a loss may be masked out for a while and come back.
        stuck = count_latest(history, _trains_nothing, self.patience + 1)
        is_critical = widespread == self.patience or stuck > self.patience
        checks = stuck if stuck > self.patience else widespread if is_critical else 1
        finding = with_advice(
            "critical" if is_critical else "warning",
            f"Non-finite output: {', and '.join(facts)}.",
            USUAL_ADVICE[NonFinite.name],
            checks,
        )
        if widespread or stuck:
            counted = (widespread, self.patience) if widespread else (stuck, self.patience + 1)
            return replace(finding, outlook=bad_check(*counted))
        shares = f"{self.share:.0%} of the embeddings, or {CEILING:.0%} of the steps"
        return replace(finding, outlook=f"It stays a warning until it reaches {shares}.")

    def _is_widespread(self, report: Measurement) -> bool:
        return count(report, "non_finite_rows") >= max(self.share * rows_seen(report), 1)


def _trains_nothing(report: Measurement) -> bool:
    return report.metrics.get(LOST_STEPS, 0) >= CEILING


@dataclass(frozen=True, kw_only=True)
class TooFewSamples:
    """A notice, never critical, that a check had too few rows for the collapse rules to judge."""

    name: ClassVar[str] = "too_few_samples"
    metrics: ClassVar[tuple[str, ...]] = ()

    def can_judge(self, report: Measurement) -> bool:
        return report.n_samples >= MIN_SAMPLES

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        now = history[-1]
        # Zero and non-finite output leave few usable rows too, and have their own diagnoses.
        if now.n_samples >= MIN_SAMPLES or is_zero(now) or is_mostly_non_finite(now):
            return None
        return Finding(
            "warning",
            f"Too few samples to judge collapse: {now.n_samples} usable embeddings, and the rules "
            f"need {MIN_SAMPLES}. Measure more samples; a few hundred are enough.",
            outlook=ONLY_WARNS,
        )


@dataclass(frozen=True, kw_only=True)
class RepeatedRows:
    """A warning, never critical, that many rows are zero or coincide, or that few codes are used.

    Attributes:
        share: The share of the rows that must be zero, or repeat another.
    """

    name: ClassVar[str] = "repeated_rows"
    metrics: ClassVar[tuple[str, ...]] = ("distinct_rows", "row_perplexity", "zero_rows")
    judges_further_layers: ClassVar[bool] = True

    share: float = REPEATED_SHARE

    def __post_init__(self) -> None:
        require_number(self, "share", 0, 1)

    def can_judge(self, report: Measurement) -> bool:
        return rows_seen(report) >= MIN_SAMPLES and not is_point(report)

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        now = history[-1]
        rows, zero = rows_seen(now), count(now, "zero_rows")
        if not self.can_judge(now) or is_mostly_non_finite(now):
            return None
        if zero and zero >= self.share * rows:
            facts = f"Repeated embeddings: {zero} of {rows} are zero."
            return replace(with_advice("warning", facts, CHECK_FOR_DEAD_UNITS), outlook=ONLY_WARNS)
        # Equal inputs give equal rows. Where the inputs are not known, all count as different.
        inputs = now.reference.get("distinct_rows", now.n_samples)
        evenly = now.reference.get("row_perplexity", inputs)
        distinct, used = (now.metrics.get(m, inputs) for m in ("distinct_rows", "row_perplexity"))
        # Near one point, half precision alone makes rows coincide.
        rounded = not is_measurable(now) or now.metrics["spread"] < SPREAD_FLOOR
        if rounded or inputs - distinct < max(self.share * inputs, 1):
            return None
        # A quantiser repeats its rows by design, but a healthy one uses many codes evenly.
        best = run_state(history).reference("row_perplexity").value
        if used >= max(min(distinct, evenly) / 2, RANK_LEFT * best, min(FEW_CODES, evenly / 4)):
            return None
        facts = (
            f"Repeated embeddings: {now.n_samples - distinct:.0f} of {rows} repeat another. The "
            f"{distinct:.0f} different ones count as {used:.3g} evenly used."
        )
        to_check = "duplicate or empty inputs", "a quantiser that uses few of its codes"
        return replace(with_advice("warning", facts, to_check), outlook=ONLY_WARNS)
