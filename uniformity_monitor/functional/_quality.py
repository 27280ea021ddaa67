"""Retrieval and kNN accuracy, and simple measures such as the mean cosine and the mean norm."""

from typing import Any

import torch
from torch import Tensor

from uniformity_monitor.functional import _neighbours, _repeats
from uniformity_monitor.functional._labels import as_labels
from uniformity_monitor.functional._rows import as_result, prepare, require_matrix, require_views
from uniformity_monitor.functional._stack import Stack


def view_retrieval(z: Tensor, z2: Tensor) -> Tensor:
    """The mean of 1/rank of each sample's second view among all second views, by cosine.

    Ties count against the model. A ranking, so its gradient is zero.

    >>> view_retrieval(torch.eye(3), torch.eye(3)).item()
    1.0
    """
    require_views(z, z2)
    first, second = Stack.of(z), Stack.of(z2)
    total, count = map(torch.sum, _neighbours.reciprocal_ranks(first, second))
    finite = first.finite & second.finite
    return as_result(as_result(total / count.clamp_min(1), z, finite), z2, finite)


def knn_accuracy(z: Tensor, labels: Any) -> Tensor:
    """The leave-one-out accuracy of a vote among the 5 nearest rows by cosine.

    A tie, in distance or in the vote, counts against the model. Its gradient is zero.

    >>> knn_accuracy(torch.eye(2).repeat(4, 1), ["cat", "dog"] * 4).item()
    1.0
    """
    rows = Stack.of(require_matrix(z))
    right, count, *_ = _neighbours.knn_votes(
        rows, as_labels(labels, len(z)).to(rows.lengths.device)
    ).counts
    return as_result(right / count.clamp_min(1), z, rows.finite)


def mean_cosine(z: Tensor) -> Tensor:
    """The mean over i≠j of uᵢ·uⱼ."""
    rows = prepare(require_matrix(z), normalize=True)
    mean_square = (rows.values.sum(0) / rows.count).square().sum()
    value = (rows.count * mean_square - 1) / (rows.count - 1).clamp_min(1)
    return as_result(torch.where(rows.count > 1, value, 1.0), z, rows.finite)


def mean_norm(z: Tensor) -> Tensor:
    """The mean length of the rows that are not zero."""
    rows = prepare(require_matrix(z), normalize=True)
    return as_result(rows.norms.sum() / rows.count, z, rows.finite)


def distinct_rows(z: Tensor) -> Tensor:
    """How many different rows there are, apart from zero. Rows that differ by rounding are one."""
    return _of_repeats(z, 0)


def row_perplexity(z: Tensor) -> Tensor:
    """exp H of the different rows' shares: how many codes a quantiser really uses.

    >>> round(row_perplexity(torch.eye(4).repeat(3, 1)).item(), 4)
    4.0
    """
    return _of_repeats(z, 1)


def modality_gap(z: Tensor, z2: Tensor) -> Tensor:
    """‖μ − μ′‖ between the unit rows of two towers (Liang et al., 2022)."""
    require_views(z, z2)
    first, second = prepare(z, normalize=True), prepare(z2, normalize=True)
    gap = first.values.sum(0) / first.count - second.values.sum(0) / second.count
    finite = first.finite & second.finite
    return as_result(as_result(torch.linalg.vector_norm(gap), z, finite), z2, finite)


def _of_repeats(z: Tensor, index: int) -> Tensor:
    counts = _repeats.repeats(_repeats.row_hashes(require_matrix(z)))
    return as_result(counts.select(0, index), z, Stack.of(z).finite)
