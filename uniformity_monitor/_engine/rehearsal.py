"""Try everything on one batch, so that a mistake in the set-up shows before training."""

import torch

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.batch import Batch
from uniformity_monitor._capture.embedder import Embedder
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._measure.on_request import requested_metric
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._measure.table import METRICS
from uniformity_monitor.rules import Threshold

_GIVE_VIEWS = "needs two views of each sample. Set views= or augment=."


def rehearse(embedder: Embedder, batch: Batch, settings: Settings) -> str:
    """Find the routes, check the settings against what they give, and say what was chosen."""
    with embedder.isolated():
        found = embedder.plan(batch)
        _, pair = embedder.embed(batch)
    for width, _ in found.values():
        _require_extras(settings, width, paired=bool(pair))
    _require_thresholds(settings, paired=bool(pair))
    layers = "; ".join(f"{name} is {how}" for name, (_, how) in found.items())
    if settings.augment is not None:
        return f"{layers}; 1 view, and 2 augmented copies for alignment"
    return f"{layers}; " + ("2 views" if pair else "1 view, so no alignment")


def _require_extras(settings: Settings, width: int, *, paired: bool) -> None:
    for name in settings.extra_metrics:
        if METRICS[name].needs == "two views" and not paired:
            raise SetupError(f"{name} {_GIVE_VIEWS}")
        statistics = Statistics()
        statistics.add(torch.eye(min(width, 128) + 1, width) + 0.5)
        try:
            requested_metric(name, statistics)
        except ValueError as error:
            raise SetupError(f"Remove {name} from extra_metrics=: {error}") from error


def _require_thresholds(settings: Settings, *, paired: bool) -> None:
    measured = [
        name
        for name, info in METRICS.items()
        if (paired or info.needs != "two views")
        and (name in settings.extra_metrics or not info.on_request)
    ]
    for rule in settings.rules:
        if not isinstance(rule, Threshold) or rule.metric in measured:
            continue
        remedy = f"Choose from: {', '.join(measured)}."
        if info := METRICS.get(rule.metric):
            remedy = "Add it to extra_metrics=." if info.on_request else f"It {_GIVE_VIEWS}"
        raise SetupError(f"Threshold's metric {rule.metric!r} is not measured. {remedy}")
