"""Convert Statistics to and from tensors and primitives, which `weights_only` can load."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from uniformity_monitor._core.versions import require_version
from uniformity_monitor._measure.samples import KeyedRows, Reservoir
from uniformity_monitor._measure.statistics import Moments, RowCounts, RowStore, Statistics, Summary

FORMAT_VERSION = 1


def state_of(statistics: Statistics) -> dict[str, Any]:
    """Return the state that RepresentationMetric fills, in the layout of FORMAT_VERSION."""
    folded = statistics.rows.folded
    return {
        "format_version": FORMAT_VERSION,
        "seen": statistics.seen,
        "dim": statistics.dim,
        "alignment": statistics.alignment,
        "hashes": list(statistics.hashes),
        "pairs": _of_matched(statistics.pairs),
        "labelled": _of_matched(statistics.labelled),
        "waiting": list(map(_of_sample, statistics.rows.waiting)),
        "folded": _of_summary(folded) if folded else None,
    }


def from_state(state: Mapping[str, Any]) -> Statistics:
    """Return Statistics with the stored state, to be merged into others."""
    require_version(state, FORMAT_VERSION, "metric state")
    waiting = [_sample(*each) for each in state["waiting"]]
    folded = _summary(*state["folded"]) if state["folded"] else None
    return Statistics(
        seen=state["seen"],
        dim=state["dim"],
        alignment=state["alignment"],
        hashes=list(state["hashes"]),
        pairs=_matched(*state["pairs"]),
        labelled=_matched(*state["labelled"]),
        rows=RowStore(waiting, sum(len(batch.keys) for batch in waiting), folded),
    )


def _of_summary(summary: Summary) -> list[Any]:
    return [dict(vars(summary.tally)), dict(vars(summary.moments)), _of_sample(summary.sample)]


def _summary(tally: dict[str, Any], moments: dict[str, Any], sample: list[Any]) -> Summary:
    return Summary(RowCounts(**tally), Moments(**moments), _sample(*sample))


def _of_sample(sample: KeyedRows) -> list[torch.Tensor]:
    return [sample.rows, torch.from_numpy(sample.keys.view(np.int64).copy())]


def _sample(rows: torch.Tensor, keys: torch.Tensor) -> KeyedRows:
    return KeyedRows(rows, keys.cpu().numpy().view(np.uint64))


def _of_matched(matched: Reservoir) -> list[Any]:
    return [[[*_of_sample(sample), *others] for sample, others in matched.parts], matched.seen]


def _matched(parts: list[list[torch.Tensor]], seen: int) -> Reservoir:
    return Reservoir(tuple((_sample(*part[:2]), tuple(part[2:])) for part in parts), seen)
