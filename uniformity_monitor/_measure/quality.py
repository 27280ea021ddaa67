"""A report's measures of quality and of repeats, and what chance would score."""

from collections.abc import Mapping

import torch
from torch import Tensor

from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._measure.table import BALANCED, BALANCED_ROWS, EXACT_ROWS, PAIRS
from uniformity_monitor.functional import _neighbours, _repeats
from uniformity_monitor.functional._stack import Stack


def measure_quality(statistics: Statistics, *, knn: bool) -> dict[str, Tensor]:
    """The work on the device. `knn` is false where the pass for uniformity sees to that."""
    values = {"repeats": _repeats.repeats(torch.cat(statistics.hashes))}
    if statistics.alignment is not None:
        values["alignment"] = statistics.alignment
    if statistics.pairs.seen > 1:
        views = (Stack.of(*view) for view in statistics.pairs.batches(statistics.capacity))
        values["retrieval"] = torch.stack(_neighbours.reciprocal_ranks(*views))
    if knn and statistics.labelled.seen > 1:
        rows, labels = statistics.labelled.batches(statistics.capacity)
        values["knn"] = _neighbours.knn_votes(Stack.of(*rows), torch.cat(labels))
    return values


def quality_metrics(
    host: Mapping[str, Tensor], count: int, mean_square: float
) -> tuple[dict[str, float], dict[str, float]]:
    """The metrics of `count` usable rows, and their references."""
    metrics, chance = {}, {"mean_cosine": 0.0}
    total, pairs = host["retrieval"].tolist() if "retrieval" in host else (0, 0)
    if pairs > 1:
        metrics["view_retrieval"] = total / pairs
        chance["view_retrieval"] = chance_retrieval(int(pairs))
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
    return metrics, chance


def chance_retrieval(pairs: int) -> float:
    return sum(1 / rank for rank in range(1, pairs + 1)) / pairs
