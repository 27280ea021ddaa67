"""The joint report of two towers, which says whether their embeddings retrieve each other."""

from dataclasses import replace

import torch

from uniformity_monitor._measure.quality import Search, retrieval, stack_of
from uniformity_monitor._measure.similarity import Similarity, flipped
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.report import Report

_SHARED = ("spread", "centred_effective_rank")
"""The joint report holds the towers' mean of these, as the scale for judging alignment."""


def with_joint(
    first: Report, second: Report, matched: Statistics, similarity: Similarity
) -> list[Report]:
    """Return the two towers' reports with their retrieval added, and then the joint report."""
    values = [0.0] * 9
    if matched.pairs.seen and matched.alignment is not None:
        search = Search.of(matched.pairs.batches(matched.capacity))
        means = stack_of(search.queries).mean(), stack_of(search.documents).mean()
        both_ways = (
            retrieval(search, similarity).sum(1),
            retrieval(search.backwards(), flipped(similarity)).sum(1),
        )
        apart = torch.linalg.vector_norm(torch.sub(*means), keepdim=True)
        values = torch.cat([apart, matched.alignment, *both_ways]).tolist()
    gap, distances, aligned, forth, pairs, forth_by_chance, back, _, back_by_chance = values
    metrics = {name: (first.metrics[name] + second.metrics[name]) / 2 for name in _SHARED}
    metrics["modality_gap"] = gap
    reference = {name: first.reference[name] for name in _SHARED}
    towers = [first, second]
    if pairs > 1:
        metrics |= {"alignment": distances / aligned, "view_retrieval": forth / pairs}
        reference["view_retrieval"] = forth_by_chance / pairs
        towers = [
            _with_retrieval(first, forth / pairs, forth_by_chance / pairs),
            _with_retrieval(second, back / pairs, back_by_chance / pairs),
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


def _with_retrieval(tower: Report, value: float, chance: float) -> Report:
    return replace(
        tower,
        metrics={**tower.metrics, "pair_retrieval": value},
        reference={**tower.reference, "pair_retrieval": chance},
    )
