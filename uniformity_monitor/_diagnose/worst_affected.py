"""Find the samples, classes and groups that were affected worst."""

from collections.abc import Mapping
from statistics import median
from typing import TypeVar

import numpy as np
from torch import Tensor

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._diagnose.matrices import (
    Matrix,
    distances,
    nearer_than_partner,
    on_host,
    thin_columns,
)
from uniformity_monitor._embed.accumulator import Outputs
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor._record.start import SampleScores
from uniformity_monitor.rules._thresholds import QUALITY_LOST, ROUNDING_SPREAD

_WIDTH, _MOST_SAMPLES, _NEIGHBOUR = 512, 4096, 5
_NAMED_SAMPLES, _NAMED_PARTS = 20, 3
_NON_FINITE = -1000

_Name = TypeVar("_Name", int, str)


class PerSampleScores:
    """Observes a pass over a set, and keeps each layer's embeddings with their sample indices."""

    def __init__(self) -> None:
        self._places: dict[str, list[int]] = {}
        self._views: dict[str, list[list[Tensor]]] = {}

    def __call__(self, batch: Batch, outputs: Outputs) -> None:
        places = np.array(batch.places, int)[batch.keep].tolist() if batch.places else []
        for name, rows in outputs.first.items():
            known = self._places.setdefault(name, [])
            if places and len(rows) == len(places) and len(known) < _MOST_SAMPLES:
                known += places
                views = [each for each in (outputs.first, *outputs.pair) if name in each]
                kept = [thin_columns(as_rows(each[name]), _WIDTH).contiguous() for each in views]
                self._views.setdefault(name, []).append(kept)

    def on_host(self, name: str) -> tuple[list[int], list[Matrix]]:
        """Return this rank's sample indices, and the layer's embeddings of each view."""
        views = zip(*self._views.get(name, []), strict=False)
        return self._places.get(name, []), list(map(on_host, views))


def score_samples(by_rank: list[tuple[list[int], list[Matrix]]]) -> SampleScores:
    """Return how distinct each sample is from the others, given each rank's `on_host`."""
    by_rank = [each for each in by_rank if each[0]]
    # A pass that ran out of memory has started again, so an index may be repeated.
    places, rows = np.unique([p for own, _ in by_rank for p in own], return_index=True)
    if len(places) <= _NEIGHBOUR:
        return {}
    places, rows = places[:_MOST_SAMPLES], rows[:_MOST_SAMPLES]
    first, *pair = (np.concatenate(v)[rows] for v in zip(*(v for _, v in by_rank), strict=False))
    neighbour_distance = np.partition(distances(first, first), _NEIGHBOUR)[:, _NEIGHBOUR]
    scores = np.log(neighbour_distance.clip(ROUNDING_SPREAD))
    if pair:
        scores -= np.log1p(nearer_than_partner(*pair))
    tenths = np.where(np.isfinite(first).all(1), np.round(10 * scores), _NON_FINITE)
    return dict(zip(places.tolist(), tenths.astype(int).tolist(), strict=True))


def worst_samples(now: SampleScores, baseline: SampleScores) -> tuple[int, ...]:
    """Return the samples whose score fell the most, or is the lowest if there is no baseline."""
    change = {place: value - baseline.get(place, 0) for place, value in now.items()}
    return tuple(sorted(change, key=change.__getitem__)[:_NAMED_SAMPLES])


def worst_classes(now: Measurement, baseline: Measurement | None) -> tuple[int, ...]:
    def recalls(report: Measurement | None) -> dict[int, float]:
        return {each.label: each.value for each in report.classes} if report else {}

    return _worst_affected(recalls(now), recalls(baseline))


def worst_groups(now: Measurement, baseline: Measurement | None) -> tuple[str, ...]:
    def by(measure: str, report: Measurement | None) -> dict[str, float]:
        values = {each.name: getattr(each, measure) for each in report.groups} if report else {}
        return {name: value for name, value in values.items() if value is not None}

    found = (_worst_affected(by(m, now), by(m, baseline)) for m in ("spread", "quality", "rank"))
    return next(filter(None, found), ())


def _worst_affected(now: Mapping[_Name, float], before: Mapping[_Name, float]) -> tuple[_Name, ...]:
    """Return the names that kept a clearly smaller share of their value than the median did."""
    kept = {name: value / before[name] for name, value in now.items() if before.get(name)}
    threshold = min(median(kept.values()), 1) * (1 - 2 * QUALITY_LOST) if kept else 0
    worst = sorted(kept, key=kept.__getitem__)[:_NAMED_PARTS]
    return tuple(name for name in worst if kept[name] < threshold)
