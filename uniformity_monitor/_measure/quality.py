"""A report's measures of quality and of repeats, and what chance would score."""

from collections.abc import Mapping

import torch
from torch import Tensor

from uniformity_monitor._core.metric_table import BALANCED, BALANCED_ROWS, EXACT_ROWS, PAIRS
from uniformity_monitor._measure.retrieval import Search, retrieval
from uniformity_monitor._measure.similarity import COSINE, Similarity, for_rows, score_strips
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional import _neighbours, _repeats
from uniformity_monitor.functional._stack import Stack


def measure_quality(
    statistics: Statistics, similarity: Similarity, *, knn: bool
) -> dict[str, Tensor]:
    """The work on the device. `knn` is false where the pass for uniformity sees to that."""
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
    """The metrics of `count` usable rows, and their references."""
    metrics, chance = {}, {"mean_cosine": 0.0}
    retrieved = host["retrieval"].sum(1).tolist() if "retrieval" in host else (0, 0, 0)
    total, pairs, by_chance = retrieved
    if pairs > 1:
        metrics["view_retrieval"] = total / pairs
        chance["view_retrieval"] = by_chance / pairs
        chance |= {PAIRS: pairs} if pairs < min(count, EXACT_ROWS) else {}
    votes = host["knn"].tolist() if "knn" in host else [0] * 6
    right, rows, largest, classes, recalls, rarity = votes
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
