"""A plain threshold on any metric."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor.rules._episodes import ONLY_WARNS, Finding, bad_check
from uniformity_monitor.rules._readings import count_latest
from uniformity_monitor.rules._settings import (
    require_choice,
    require_count,
    require_number,
    require_text,
)

_OPTIONAL_METRICS = [
    n for n, info in METRICS.items() if info.needs != "rows" and not info.on_request
]


@dataclass(frozen=True)
class Threshold:
    """A metric is out of bounds: a warning at once, and `severity` after `patience` checks.

    Attributes:
        metric: A key of `Report.metrics`.
        below, above: The bounds. Give either or both.
        patience: The checks in a row that must be out of bounds.
        warmup: The first checks of the run, which are ignored.
        severity: "critical", or "warning" for a rule that never stops a run.
        name: The name on its alerts; by default, such as "vne_below_2".
    """

    metric: str
    _: KW_ONLY
    below: float | None = None
    above: float | None = None
    patience: int = 3
    warmup: int = 0
    severity: Literal["warning", "critical"] = "critical"
    name: str = ""

    def __post_init__(self) -> None:
        require_text(self, "metric")
        bounds = [side for side in ("below", "above") if getattr(self, side) is not None]
        if not bounds:
            raise ValueError(f"Threshold({self.metric!r}) needs a bound: set below= or above=.")
        for side in bounds:
            require_number(self, side)
        if self.below is not None and self.above is not None and self.below >= self.above:
            raise ValueError(
                f"Every value is below {self.below:g} or above {self.above:g}. "
                "Threshold's below must be less than its above."
            )
        require_count(self, "patience", 1)
        require_count(self, "warmup", 0)
        require_choice(self, "severity", ("warning", "critical"))
        if self.name == "":
            words = (f"{side}_{getattr(self, side):g}" for side in bounds)
            object.__setattr__(self, "name", "_".join([self.metric, *words]))
        require_text(self, "name")

    @property
    def metrics(self) -> tuple[str, ...]:
        return (self.metric,)

    @property
    def judges_pairs(self) -> bool:
        return self.metric in ("alignment", "view_retrieval", "modality_gap")

    def can_judge(self, report: Measurement) -> bool:
        return self.metric in report.metrics

    def __call__(self, history: Sequence[Measurement]) -> Finding | None:
        now = history[-1]
        if self.metric not in now.metrics and self.metric not in _OPTIONAL_METRICS:
            raise ValueError(
                f"Threshold's metric {self.metric!r} is not in the report. "
                f"Choose from: {', '.join(now.metrics)}."
            )
        judged = max(len(history) - self.warmup, 0)
        checks = count_latest(history, lambda r: bool(self._breach(r)), min(self.patience, judged))
        if not checks:
            return None
        return Finding(
            self.severity if checks == self.patience else "warning",
            f"{self.metric} is {now.metrics[self.metric]:.4g}, {self._breach(now)}.",
            checks,
            outlook=ONLY_WARNS if self.severity == "warning" else bad_check(checks, self.patience),
        )

    def _breach(self, report: Measurement) -> str | None:
        value = report.metrics.get(self.metric)
        if value is not None and self.below is not None and value < self.below:
            return f"below the threshold of {self.below:g}"
        if value is not None and self.above is not None and value > self.above:
            return f"above the threshold of {self.above:g}"
        return None
