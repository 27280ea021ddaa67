"""What a baseline says about the weights that a run starts from."""

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import WEIGHT_SPIKE
from uniformity_monitor.rules._readings import QUALITIES, RANK, beats_chance, is_measurable
from uniformity_monitor.rules._shapes import looks_collapsed
from uniformity_monitor.rules._thresholds import HIGH_RANK, TRAINED_WEIGHTS, WIDE_SPREAD


def is_pretrained(baseline: Measurement) -> bool:
    """Return whether the weights have been trained and give useful embeddings.

    If the weights were not measured, spread or rank must be too high for an untrained network.
    """
    if not is_measurable(baseline) or looks_collapsed(baseline):
        return False
    scores = [(m, baseline.metrics[m]) for m in QUALITIES if m in baseline.metrics]
    if scores and not any(beats_chance(baseline, *score) for score in scores):
        return False
    if WEIGHT_SPIKE in baseline.reference:
        return baseline.reference[WEIGHT_SPIKE] >= TRAINED_WEIGHTS
    return is_wide(baseline) or baseline.metrics[RANK] >= HIGH_RANK


def is_wide(report: Measurement) -> bool:
    """Return whether the spread is so high that the embeddings share almost no mean."""
    return is_measurable(report) and report.metrics["spread"] >= WIDE_SPREAD
