"""Statistics as tensors and primitives, which a checkpoint with `weights_only` can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from uniformity_monitor._core.versions import require_version
from uniformity_monitor._measure.samples import Matched, Sample
from uniformity_monitor._measure.statistics import Moments, Statistics, Tally

FORMAT_VERSION = 1


def state_of(statistics: Statistics) -> dict[str, Any]:
    folded = None
    if statistics.folded:
        tally, moments, sample = statistics.folded
        folded = [dict(vars(tally)), dict(vars(moments)), _of_sample(sample)]
    return {
        "format_version": FORMAT_VERSION,
        "seen": statistics.seen,
        "dim": statistics.dim,
        "alignment": statistics.alignment,
        "hashes": list(statistics.hashes),
        "pairs": _of_matched(statistics.pairs),
        "labelled": _of_matched(statistics.labelled),
        "waiting": list(map(_of_sample, statistics.waiting)),
        "folded": folded,
    }


def from_state(state: Mapping[str, Any]) -> Statistics:
    """For merging into others."""
    require_version(state, FORMAT_VERSION, "metric state")
    statistics = Statistics()
    statistics.seen, statistics.dim = state["seen"], state["dim"]
    statistics.alignment, statistics.hashes = state["alignment"], list(state["hashes"])
    statistics.pairs, statistics.labelled = (_matched(*state[k]) for k in ("pairs", "labelled"))
    statistics.waiting = [_sample(*each) for each in state["waiting"]]
    if state["folded"]:
        tally, moments, sample = state["folded"]
        statistics.folded = Tally(**tally), Moments(**moments), _sample(*sample)
    return statistics


def _of_sample(sample: Sample) -> list[torch.Tensor]:
    return [sample.rows, torch.from_numpy(sample.keys.view(np.int64).copy())]


def _sample(rows: torch.Tensor, keys: torch.Tensor) -> Sample:
    return Sample(rows, keys.cpu().numpy().view(np.uint64))


def _of_matched(matched: Matched) -> list[Any]:
    return [[[*_of_sample(sample), *others] for sample, others in matched.parts], matched.seen]


def _matched(parts: list[list[torch.Tensor]], seen: int) -> Matched:
    return Matched(tuple((_sample(*part[:2]), tuple(part[2:])) for part in parts), seen)
