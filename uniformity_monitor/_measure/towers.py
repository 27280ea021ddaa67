"""What two towers show together: whether their rows still find each other."""

from dataclasses import replace

import torch

from uniformity_monitor._measure.quality import chance_retrieval
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional import _neighbours
from uniformity_monitor.functional._stack import Stack
from uniformity_monitor.report import Report

_SHARED = ("spread", "centred_effective_rank")
"""The towers' mean of these is the scale against which their matching is judged."""


def with_joint(first: Report, second: Report, matched: Statistics) -> list[Report]:
    """The towers' reports with their retrieval of each other, and then the pair's own."""
    values, pairs = [0.0] * 5, 0
    if matched.pairs.seen and matched.alignment is not None:
        a, b = (Stack.of(*rows) for rows in matched.pairs.batches(matched.capacity))
        gap = torch.linalg.vector_norm(a.mean() - b.mean())
        forth, count = _neighbours.reciprocal_ranks(a, b)
        back, _ = _neighbours.reciprocal_ranks(b, a)
        *values, pairs = torch.stack([gap, forth, back, *matched.alignment, count]).tolist()
    metrics = {name: (first.metrics[name] + second.metrics[name]) / 2 for name in _SHARED}
    metrics["modality_gap"] = values[0]
    reference = {name: first.reference[name] for name in _SHARED}
    towers = [first, second]
    if pairs > 1:
        metrics |= {"alignment": values[3] / values[4], "view_retrieval": values[1] / pairs}
        chance = reference["view_retrieval"] = chance_retrieval(int(pairs))
        towers = [
            replace(
                tower,
                metrics={**tower.metrics, "pair_retrieval": total / pairs},
                reference={**tower.reference, "pair_retrieval": chance},
            )
            for tower, total in zip(towers, values[1:3], strict=True)
        ]
    joint = Report(
        metrics=metrics,
        spectrum=(),
        centred_spectrum=(),
        n_samples=int(pairs),
        dim=first.dim,
        reference=reference,
    )
    return [*towers, joint]
