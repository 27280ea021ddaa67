"""What a run has made of its layers: their quality against the start, and the directions in use."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import BACKBONE, METRICS, directions_used, is_joint
from uniformity_monitor.rules._history import History
from uniformity_monitor.rules._readings import (
    BY_LABELS,
    label_metric,
    qualities_at_chance,
    sampling_noise,
)
from uniformity_monitor.rules._thresholds import PATIENCE

SHOWN_QUALITIES = ("knn_accuracy", "view_retrieval", "pair_retrieval")
"""The quality metrics that summarise a layer, and that logs of every release hold."""

Trend = Literal["better", "worse", "within_noise"]

_TRENDS: Mapping[Trend, str] = {
    "better": "better than at the start",
    "worse": "worse than at the start",
    "within_noise": "within noise of its start",
}
_TRAINING = "_train"
_TOWERS = 2


@dataclass(frozen=True)
class Quality:
    """A layer's main quality metric, now and before training."""

    metric: str
    now: float
    start: float | None = None
    noise: float = 0.0
    """The largest difference between the two that sampling could explain."""
    is_at_chance: bool = False
    was_always_lower: bool = False
    """Whether each of at least three checks was below the start, which noise would not explain."""

    @staticmethod
    def of(
        report: Measurement, baseline: Measurement | None, metrics: Sequence[str] = SHOWN_QUALITIES
    ) -> "Quality | None":
        metric = next((name for name in metrics if name in report.metrics), None)
        if metric is None:
            return None
        now = report.metrics[metric]
        judged = label_metric(report) if metric in BY_LABELS else metric
        is_at_chance = judged in qualities_at_chance(report)
        if baseline is None or metric not in baseline.metrics:
            return Quality(metric, now, is_at_chance=is_at_chance)
        start = baseline.metrics[metric]
        # Both values are estimates, so their variances add.
        noises = (sampling_noise(each, metric, (now + start) / 2) for each in (report, baseline))
        return Quality(metric, now, start, math.hypot(*noises), is_at_chance)

    @property
    def label(self) -> str:
        return METRICS[self.metric].label

    @property
    def trend(self) -> Trend | None:
        if self.start is None:
            return None
        if abs(self.now - self.start) <= self.noise:
            return "within_noise"
        return "better" if self.now > self.start else "worse"

    def __str__(self) -> str:
        """Return the words that follow a layer's name."""
        if self.trend is None:
            return f"has {self.label} {self.now:.3f}" + " (chance)" * self.is_at_chance
        words = _TRENDS[self.trend]
        if self.is_at_chance and self.trend != "worse":
            words = "at chance"
        elif self.was_always_lower and self.trend == "within_noise":
            words = "slightly worse than at the start, at every check"
        return f"scores {words} ({self.label} {self.start:.3f} to {self.now:.3f})"


@dataclass(frozen=True)
class Outcome:
    """A key's latest report, and its baseline if the two can be compared."""

    key: str
    report: Measurement
    baseline: Measurement | None
    was_always_lower: bool = False

    @staticmethod
    def of(key: str, history: History) -> "Outcome":
        is_lower = len(history) >= PATIENCE and history.folded(None, _is_still_lower)
        return Outcome(key, history[-1], history.baseline, is_lower)

    @property
    def quality(self) -> Quality | None:
        quality = Quality.of(self.report, self.baseline)
        return quality and replace(quality, was_always_lower=self.was_always_lower)

    @property
    def directions(self) -> str:
        return directions_used(self.report)


def _is_still_lower(
    key: None, was_lower: bool | None, report: Measurement, baseline: Measurement | None
) -> bool:
    quality = Quality.of(report, baseline)
    return was_lower is not False and quality is not None and quality.now < (quality.start or 0)


Layer = Sequence[Outcome]
"""The outcomes of one layer's sets, widths and monitors, with that of its first set in front."""


def is_key_of(key: str, layer: str) -> bool:
    """Return whether `key` is the layer's own, or adds a set, a width or a monitor to it."""
    return key == layer or key.startswith(f"{layer}_")


def backbone_key(keys: Iterable[str]) -> str | None:
    """Return the key of the backbone's first set. A tower such as `backbone_text` is not one."""
    found = [key for key in keys if re.fullmatch(rf"{BACKBONE}(_\d+)?({_TRAINING})?", key)]
    return min(found, key=lambda key: (key.endswith(_TRAINING), len(key)), default=None)


def trusted(outcomes: Sequence[Outcome], unverified: Sequence[str]) -> list[Outcome]:
    """Leave out the monitor's own pass of each unverified layer. Training's outputs replace it."""
    layers = by_layer(outcomes) if unverified else ()
    doubted = [layer for layer in layers if any(each.key in unverified for each in layer)]
    left_out = {each.key for layer in doubted for each in layer if not each.key.endswith(_TRAINING)}
    return [each for each in outcomes if each.key not in left_out]


def by_layer(outcomes: Sequence[Outcome]) -> list[Layer]:
    """Group the outcomes by their keys' names, since a log says no more of where they come from."""

    def name_of(own: Outcome) -> str:
        # A pair of towers is named after both, and is a layer of its own.
        alike = (each for each in outcomes if is_joint(each.report) == is_joint(own.report))
        names = (each.key.removesuffix(_TRAINING) for each in alike)
        return min((name for name in names if is_key_of(own.key, name)), key=len, default=own.key)

    layers: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        layers.setdefault(name_of(outcome), []).append(outcome)
    return [
        sorted(layer, key=lambda each: (each.key != name, each.key != name + _TRAINING))
        for name, layer in layers.items()
    ]


def leading_layers(outcomes: Sequence[Outcome], alerted: str | None) -> list[Layer]:
    """Return the layers that a verdict describes, which between them give quality and directions.

    The backbone leads, since it is what people keep. Then come the layer at fault, a pair of
    towers, the projector, and the layer that the user named last.
    """
    layers, backbone = by_layer(outcomes), backbone_key(each.key for each in outcomes)

    def precedence(layer: Layer) -> tuple[bool, ...]:
        keys, first = [each.key for each in layer], layer[0]
        is_projector = is_key_of(first.key, "projector")
        return backbone in keys, alerted in keys, is_joint(first.report), is_projector

    ordered = sorted(layers, key=precedence)[::-1]
    scored = [layer for layer in ordered if any(each.quality for each in layer)]
    wanted = [layer for layer in ordered if any(each.key in (backbone, alerted) for each in layer)]
    shown = (wanted or scored or ordered)[:1]
    shown += [layer for layer in scored[:1] if layer is not shown[0]]
    if not any(layer[0].directions for layer in shown):
        shown += [layer for layer in layers if layer[0].directions][:_TOWERS]
    return shown


def describe(layers: Sequence[Layer], *, counts_directions: bool) -> str:
    """Return a sentence on the layers, or "" if there is nothing to say.

    It has the quality of every set, since one may improve while another gets worse.
    """
    clauses, is_scored = [], False
    for layer in layers:
        for outcome in layer:
            quality = "" if is_scored else str(outcome.quality or "")
            directions = outcome.directions if counts_directions and outcome is layer[0] else ""
            if facts := " and ".join(filter(None, [quality, directions])):
                clauses.append(f"{outcome.key} {facts}")
        is_scored = is_scored or any(each.quality for each in layer)
    return f"{'; '.join(clauses)}." if clauses else ""
