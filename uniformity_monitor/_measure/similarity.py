"""The similarity that retrieval and kNN rank by: cosine, or that of the user's own search."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor.functional._neighbours import cosine_strips, strip_height
from uniformity_monitor.functional._rows import pooled
from uniformity_monitor.functional._stack import Stack

COSINE = "cosine"
NAMED = (COSINE, "dot", "euclidean")

Scorer = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class ByTokens:
    """A multi-vector model's score, of two lists that hold a matrix of tokens for each text."""

    score: Scorer


Similarity = str | Scorer | ByTokens


def why_unusable(similarity: object) -> str:
    if similarity is None or callable(similarity) or similarity in NAMED:
        return ""
    return (
        f"similarity= must be one of {NAMED}, or a function from N×d and M×d rows to their N×M "
        f"scores, got {similarity!r:.100}."
    )


def for_rows(similarity: Similarity) -> str | Scorer:
    """Return the similarity for pooled rows, which have no tokens to score."""
    return COSINE if isinstance(similarity, ByTokens) else similarity


def flipped(similarity: Similarity) -> Similarity:
    """Return the same similarity for a search from documents to queries."""
    if isinstance(similarity, str):
        return similarity
    score = similarity.score if isinstance(similarity, ByTokens) else similarity

    def transposed(documents: Any, queries: Any) -> Tensor:
        return torch.as_tensor(score(queries, documents)).T

    return ByTokens(transposed) if isinstance(similarity, ByTokens) else transposed


def as_rows(batch: Tensor) -> Tensor:
    """Return N×d rows as they are, or the means of N×T×d tokens whose padding is zero."""
    if batch.ndim == 2:
        return batch
    total = batch.sum(1, dtype=torch.promote_types(batch.dtype, torch.float32))
    return total / batch.any(2).sum(1, keepdim=True).clamp_min(1)


def score_strips(
    queries: Sequence[Tensor], others: Sequence[Tensor], similarity: Similarity
) -> Iterator[Tensor]:
    """Yield the float64 scores of some queries at a time against all others, scaled to about 1."""
    if isinstance(similarity, ByTokens) and queries[0].ndim == 3:
        return _by_function(_texts(queries), _texts(others), similarity.score)
    if callable(score := for_rows(similarity)):
        return _by_function(_finite(pooled(queries)), _finite(pooled(others)), score)
    return _by_name(Stack.of(*queries), Stack.of(*others), score)


def _by_name(queries: Stack, others: Stack, name: str) -> Iterator[Tensor]:
    longest = others.longest
    theirs, start = others.norms / longest, 0
    for strip in cosine_strips(queries, others):
        ours = queries.norms.narrow(0, start, len(strip)).unsqueeze(1) / longest
        start += len(strip)
        if name == "dot":
            strip.mul_(theirs)
        elif name == "euclidean":
            # Minus the squared distance, without the query's own length, which changes no order.
            strip.mul_(2 * ours).sub_(theirs).mul_(theirs).div_(1 + 2 * ours)
        yield strip


def _by_function(queries: Any, others: Any, score: Scorer) -> Iterator[Tensor]:
    device = others[0].device
    height = strip_height(others[0], len(others))
    for start in range(0, len(queries), height):
        some = queries[start : start + height]
        with torch.autocast(device.type, enabled=False):
            scores = torch.as_tensor(score(some, others))
        if scores.shape != (len(some), len(others)):
            raise ValueError(
                f"similarity= must score each of {len(some)} rows against each of {len(others)}, "
                f"but it gave shape {tuple(scores.shape)}."
            )
        scores = scores.to(device, torch.float64)
        scale = scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        yield (scores / torch.where(scale > 0, scale, 1.0)).nan_to_num(-torch.inf, 2, -torch.inf)


def _finite(values: Tensor) -> Tensor:
    """Return a finite copy for the user's function. Non-finite rows are left out afterwards."""
    return values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(0, 0, 0)


def _texts(batches: Sequence[Tensor]) -> list[Tensor]:
    return [_finite(text[text.any(1)]) for batch in batches for text in batch]
