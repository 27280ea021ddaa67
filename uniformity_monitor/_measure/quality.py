"""A report's retrieval, kNN accuracy and repeat counts, and what chance would score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._core.metric_table import (
    BALANCED,
    BALANCED_ROWS,
    CLASSES,
    EXACT_ROWS,
    PAIRS,
)
from uniformity_monitor._measure.similarity import (
    COSINE,
    Similarity,
    as_rows,
    for_rows,
    score_strips,
)
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional import _neighbours, _repeats
from uniformity_monitor.functional._neighbours import TIE
from uniformity_monitor.functional._stack import Stack


def measure_quality(
    statistics: Statistics, similarity: Similarity, *, knn: bool
) -> dict[str, Tensor]:
    """Compute quality on the device. `knn` is false if uniformity's pass finds the neighbours."""
    values = {"repeats": _repeats.repeats(torch.cat(statistics.hashes))}
    if statistics.input_hashes:
        inputs = torch.cat(statistics.input_hashes)
        values["inputs"] = torch.cat([_repeats.repeats(inputs), inputs.count_nonzero()[None]])
    if statistics.alignment is not None:
        values["alignment"] = statistics.alignment
    if statistics.pairs.seen > 1:
        search = Search.of(statistics.pairs.batches(statistics.capacity))
        values["retrieval"] = retrieval(search, similarity)
    if knn and statistics.labelled.seen > 1:
        rows, labels = statistics.labelled.batches(statistics.capacity)
        values["knn"], values["right"] = _votes(rows, torch.cat(labels), for_rows(similarity))
    return values


def _votes(rows: list[Tensor], labels: Tensor, similarity: Similarity) -> _neighbours.Votes:
    stack = Stack.of(*rows)
    if similarity == COSINE:
        return _neighbours.knn_votes(stack, labels)
    return _neighbours.votes_in(score_strips(rows, rows, similarity), stack.usable, labels)


def quality_metrics(
    host: Mapping[str, Tensor], count: int, mean_square: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the quality metrics of `count` usable rows, and their reference values."""
    metrics, chance = {}, {"mean_cosine": 0.0}
    retrieved = host["retrieval"].sum(1).tolist() if "retrieval" in host else (0, 0, 0)
    total, pairs, by_chance = retrieved
    if pairs > 1:
        metrics["view_retrieval"] = total / pairs
        chance["view_retrieval"] = by_chance / pairs
        chance |= {PAIRS: pairs} if pairs < min(count, EXACT_ROWS) else {}
    votes = host["knn"].tolist() if "knn" in host else [0] * 7
    right, rows, largest, classes, recalls, rarity, in_the_sample = votes
    chance |= {CLASSES: in_the_sample} if in_the_sample else {}
    if classes > 1:
        metrics["knn_accuracy"], chance["knn_accuracy"] = right / rows, largest / rows
        metrics[BALANCED], chance[BALANCED] = recalls / classes, 1 / classes
        chance[BALANCED_ROWS] = classes**2 / rarity
    metrics["mean_cosine"] = (count * mean_square - 1) / (count - 1) if count > 1 else 1.0
    metrics["mean_norm"] = float(host["norms"]) / max(count, 1)
    metrics["distinct_rows"], metrics["row_perplexity"] = host["repeats"].tolist()
    different, evenly, known = host["inputs"].tolist() if "inputs" in host else (0, 0, 0)
    if different < known == count:
        chance["distinct_rows"], chance["row_perplexity"] = different, evenly
    return metrics, chance


@dataclass(frozen=True)
class Search:
    """A retrieval task: batches of queries, and their documents in the same order."""

    queries: Sequence[Tensor]
    documents: Sequence[Tensor]
    inputs: Tensor | None = None
    """Hashes of the inputs, with a column for the queries, the documents and each set of hard
    negatives. 0 means unknown."""
    hard_negatives: Sequence[Sequence[Tensor]] = ()
    """Further documents for each query, which are wrong answers to it."""

    @staticmethod
    def of(columns: Sequence[Sequence[Tensor]]) -> Search:
        """Return the search that `Statistics.pairs` holds."""
        queries, documents, *rest = columns
        return Search(queries, documents, torch.cat(list(rest[0])) if rest else None, rest[1:])

    def backwards(self) -> Search:
        inputs = None if self.inputs is None else self.inputs[:, :2].flip(1)
        return Search(self.documents, self.queries, inputs)


def retrieval(search: Search, similarity: Similarity) -> Tensor:
    """Return three rows: each query's reciprocal rank, whether it counts, and chance's score.

    Equal documents count once, and the hard negatives are among the candidates.
    """
    first, second = stack_of(search.queries), stack_of(search.documents)
    if similarity == COSINE and not search.hard_negatives and _are_all_different(search.inputs):
        found, paired = _neighbours.reciprocal_ranks(first, second)
        return torch.stack([found, paired.double(), paired * _by_chance(paired.sum().clamp_min(1))])
    candidates = [*search.documents, *(batch for each in search.hard_negatives for batch in each)]
    paired, size = first.usable & second.usable, len(first)
    usable = stack_of(candidates).usable & paired.repeat(1 + len(search.hard_negatives))
    inputs = (
        paired.new_zeros(size, 2, dtype=torch.int64) if search.inputs is None else search.inputs
    )
    query_of = _first_equal(inputs[:, 0], paired)
    document_of = _first_equal(inputs[:, 1:].T.flatten(), usable)
    places = torch.arange(len(usable), device=usable.device)
    counted = usable & (document_of == places)

    parts = []
    strips = score_strips(search.queries, candidates, similarity)
    for own, scores in _neighbours.with_positions(strips, places):
        # A document that is paired with an equal query is a right answer too.
        asked = (query_of.take(own) == query_of).float()
        answers = asked.new_zeros(scores.shape)
        answers.scatter_add_(1, document_of[:size].expand_as(asked), asked)
        wrong = counted & (answers == 0)
        ranks = 1 + (wrong & (scores >= scores.gather(1, own) - TIE)).sum(1)
        parts.append(torch.stack([1 / ranks.double(), _by_chance(1 + wrong.sum(1))]))
    found, by_chance = torch.cat(parts, 1) * paired
    return torch.stack([found, paired.double(), by_chance])


def stack_of(batches: Sequence[Tensor]) -> Stack:
    return Stack.of(*map(as_rows, batches))


def _by_chance(candidates: Tensor) -> Tensor:
    """Return the mean of 1/rank over this many candidates."""
    return (torch.digamma(candidates.double() + 1) + np.euler_gamma) / candidates


def _are_all_different(inputs: Tensor | None) -> bool:
    """Return whether no input repeats. On an accelerator, return False rather than sync."""
    if inputs is None or not devices.is_host(inputs.device):
        return inputs is None
    ordered = inputs.sort(0).values
    return not bool(((ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)).any())


def _first_equal(inputs: Tensor, usable: Tensor) -> Tensor:
    """Return for each row the index of the first usable row with the same input, or its own."""
    known = inputs * usable
    ordered, order = known.sort(stable=True)
    first = order.take(torch.searchsorted(ordered, known.contiguous()))
    return torch.where(known != 0, first, torch.arange(len(known), device=known.device))
