"""The table that says when a run is warned and when a check is bad. docs/alerts.md shows it too.

Each rule lists its rows. `_lines.py` says what a row is compared with, `_holds.py` what holds back
a stop, and `_counting.py` counts the bad checks.
"""

from dataclasses import dataclass
from typing import ClassVar

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor.rules import _lines as line
from uniformity_monitor.rules._counting import TableRule
from uniformity_monitor.rules._lines import TableRow
from uniformity_monitor.rules._readings import (
    QUALITIES,
    RANK,
    has_measurable_rank,
    is_measurable,
    is_mostly_mean,
    is_paired,
)
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._settings import require_number
from uniformity_monitor.rules._thresholds import (
    LATENT_FLOOR,
    QUALITY_LOST,
    RANK_FLOOR,
    RANK_LEFT,
    SIZE_LEFT,
    SMALL_SPREAD,
    SPREAD_FLOOR,
    SPREAD_LEFT,
    VIEWS_APART,
)


@dataclass(frozen=True, kw_only=True)
class Degraded(TableRule):
    """kNN accuracy, or else retrieval, has lost a share of what it had above chance.

    Attributes:
        loss: The share of a pretrained model's quality whose loss makes a check bad. It is twice
            this from the run's best value, and from what an untrained network scored.
        patience: The bad checks in a row that make an alert critical.
        warmup: The fewest checks in the warm-up of a run from scratch.
    """

    name: ClassVar[str] = "degraded"
    title: ClassVar[str] = "Loss of quality"
    metrics: ClassVar[tuple[str, ...]] = QUALITIES
    judges_pairs: ClassVar[bool] = True

    loss: float = QUALITY_LOST

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "loss", 0, 1)

    def rows(self, run: RunState) -> list[TableRow | None]:
        return [
            line.quality_against_pretrained(run, lost=self.loss),
            line.quality_against_best(run, lost=2 * self.loss),
            line.nothing_learnt(run, checks=self.warmup),
        ]

    def can_judge(self, report: Measurement) -> bool:
        return is_measurable(report) and any(metric in report.metrics for metric in QUALITIES)


@dataclass(frozen=True, kw_only=True)
class CompleteCollapse(TableRule):
    """The embeddings are nearly one point, or have drawn much closer together than they were.

    Attributes:
        floor: A spread below this makes a check bad.
        fall: So does a spread below this share of its reference.
        patience: The bad checks in a row that make an alert critical.
        warmup: The fewest checks in the warm-up of a run from scratch.
    """

    name: ClassVar[str] = "complete_collapse"
    title: ClassVar[str] = "Complete collapse"
    metrics: ClassVar[tuple[str, ...]] = ("spread", "effective_rank", "mean_norm")

    floor: float = SPREAD_FLOOR
    fall: float = SPREAD_LEFT

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "floor", 0, 1)
        require_number(self, "fall", 0, 1)

    def rows(self, run: RunState) -> list[TableRow | None]:
        return [
            line.spread_floor(run, bad=self.floor, warned=SMALL_SPREAD),
            line.spread_fall(run, left=self.fall),
            line.size_fall(run, left=SIZE_LEFT),
            line.non_zero_fall(run, left=SIZE_LEFT),
            line.latent_size_floor(run, bad=LATENT_FLOOR),
        ]


@dataclass(frozen=True, kw_only=True)
class DimensionalCollapse(TableRule):
    """The centred effective rank is near 1, or far below what the run had and the loss needs.

    Attributes:
        floor: A rank below this makes a check bad, and one below 1.5 times this is warned. Both
            are lower where the layer or the loss has room for under 6 directions.
        fall: A rank below this share of its reference makes a check bad.
        patience: The bad checks in a row that make an alert critical.
        warmup: The fewest checks in the warm-up of a run from scratch.
    """

    name: ClassVar[str] = "dimensional_collapse"
    title: ClassVar[str] = "Dimensional collapse"
    metrics: ClassVar[tuple[str, ...]] = (RANK,)

    floor: float = RANK_FLOOR
    fall: float = RANK_LEFT

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "floor", 0)
        require_number(self, "fall", 0, 1)

    def rows(self, run: RunState) -> list[TableRow | None]:
        return [
            line.rank_fall(run, left=self.fall),
            line.rank_floor(run, bad=self.floor, warned=1.5 * self.floor),
        ]

    def can_judge(self, report: Measurement) -> bool:
        """Skip embeddings that shrink to a point. They can gain rank, which is no recovery."""
        return has_measurable_rank(report) and not is_mostly_mean(report)


@dataclass(frozen=True, kw_only=True)
class Misalignment(TableRule):
    """Views that the run had aligned are nearly as far apart as unrelated samples.

    Attributes:
        ceiling: A distance between views above this share of that between samples makes a check
            bad.
        rise: The distance must also be this many times its reference.
        patience: The bad checks in a row that make an alert critical.
        warmup: The fewest checks in the warm-up of a run from scratch.
    """

    name: ClassVar[str] = "misalignment"
    title: ClassVar[str] = "Misalignment"
    metrics: ClassVar[tuple[str, ...]] = ("alignment",)
    judges_pairs: ClassVar[bool] = True

    ceiling: float = VIEWS_APART
    rise: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "ceiling", 0)
        require_number(self, "rise", 1)

    def rows(self, run: RunState) -> list[TableRow | None]:
        return [line.view_distance_rise(run, bad=self.ceiling, times=self.rise)]

    def can_judge(self, report: Measurement) -> bool:
        return is_paired(report)
