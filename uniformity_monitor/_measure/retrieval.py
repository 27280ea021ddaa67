"""Retrieval as a user would score it: each document once, and hard negatives among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._measure.similarity import COSINE, Similarity, as_rows, score_strips
from uniformity_monitor.functional import _neighbours
from uniformity_monitor.functional._screening import TIE
from uniformity_monitor.functional._stack import Stack


@dataclass(frozen=True)
class Search:
    """Batches of queries, and row for row their documents."""

    queries: Sequence[Tensor]
    documents: Sequence[Tensor]
    inputs: Tensor | None = None
    """A column for the queries, the documents and each set of rivals, equal where their inputs
    are. 0 is unknown."""
    rivals: Sequence[Sequence[Tensor]] = ()
    """Further documents for each query, which do not belong to it."""

    @staticmethod
    def of(columns: Sequence[Sequence[Tensor]]) -> Search:
        """From `Statistics.pairs`."""
        queries, documents, *rest = columns
        return Search(queries, documents, torch.cat(list(rest[0])) if rest else None, rest[1:])

    def backwards(self) -> Search:
        inputs = None if self.inputs is None else self.inputs[:, :2].flip(1)
        return Search(self.documents, self.queries, inputs)


def retrieval(search: Search, similarity: Similarity) -> Tensor:
    """A column for each query: its reciprocal rank, whether it counts, and its rank's by chance."""
    first, second = stack_of(search.queries), stack_of(search.documents)
    if similarity == COSINE and not search.rivals and _are_all_different(search.inputs):
        found, paired = _neighbours.reciprocal_ranks(first, second)
        return torch.stack([found, paired.double(), paired * _by_chance(paired.sum().clamp_min(1))])
    candidates = [*search.documents, *(batch for rivals in search.rivals for batch in rivals)]
    paired, size = first.usable & second.usable, len(first)
    usable = stack_of(candidates).usable & paired.repeat(1 + len(search.rivals))
    inputs = (
        paired.new_zeros(size, 2, dtype=torch.int64) if search.inputs is None else search.inputs
    )
    query_of = _first_equal(inputs[:, 0], paired)
    document_of = _first_equal(inputs[:, 1:].T.flatten(), usable)
    places = torch.arange(len(usable), device=usable.device)
    counted = usable & (document_of == places)

    parts = []
    strips = score_strips(search.queries, candidates, similarity)
    for own, scores in _neighbours.placed(strips, places):
        # A document that is paired with an equal query is a right answer too, and so no rival.
        asked = (query_of.take(own) == query_of).float()
        answers = asked.new_zeros(scores.shape)
        answers.scatter_add_(1, document_of[:size].expand_as(asked), asked)
        rivals = counted & (answers == 0)
        ranks = 1 + (rivals & (scores >= scores.gather(1, own) - TIE)).sum(1)
        parts.append(torch.stack([1 / ranks.double(), _by_chance(1 + rivals.sum(1))]))
    found, by_chance = torch.cat(parts, 1) * paired
    return torch.stack([found, paired.double(), by_chance])


def stack_of(batches: Sequence[Tensor]) -> Stack:
    return Stack.of(*map(as_rows, batches))


def _by_chance(candidates: Tensor) -> Tensor:
    """The mean of 1/rank over so many places."""
    return (torch.digamma(candidates.double() + 1) + np.euler_gamma) / candidates


def _are_all_different(inputs: Tensor | None) -> bool:
    """As far as is known without waiting for an accelerator."""
    if inputs is None or not devices.is_host(inputs.device):
        return inputs is None
    ordered = inputs.sort(0).values
    return not bool(((ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)).any())


def _first_equal(inputs: Tensor, usable: Tensor) -> Tensor:
    """For each row, the place of the first usable one with the same input, or its own."""
    known = inputs * usable
    ordered, order = known.sort(stable=True)
    first = order.take(torch.searchsorted(ordered, known.contiguous()))
    return torch.where(known != 0, first, torch.arange(len(known), device=known.device))
