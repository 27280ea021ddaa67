"""From what each rank captured to each layer's Report, the same on every rank."""

from dataclasses import replace

import torch

from uniformity_monitor._base.console import Faults
from uniformity_monitor._capture.isolation import without_autograd
from uniformity_monitor._capture.passes import Captured
from uniformity_monitor._capture.runtime import Runtime
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.on_request import requested_metric
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._sinks.base import Embeddings
from uniformity_monitor.report import Report

_PROJECTOR_ROWS = 2048


def agreed_reports(
    captured: Captured | Exception, settings: Settings, runtime: Runtime, faults: Faults
) -> tuple[dict[str, Report], Embeddings]:
    """The reports, and rows for the embedding projector. One rank's fault is raised on all."""
    exchanged = runtime.device if runtime.peers.size == 1 else torch.device("cpu")

    def own() -> Captured:
        if isinstance(captured, Exception):
            raise captured
        return {name: rows.to(exchanged) for name, rows in captured.items()}

    def combine(parts: list[Captured]) -> tuple[dict[str, Report], Embeddings]:
        reports, embeddings = {}, {}
        for name in parts[0]:
            merged = Statistics.merged((part[name] for part in parts), runtime.device)
            report = summarise(merged)
            metrics = dict(report.metrics)
            for extra in settings.extra_metrics:
                with faults.contained(f"Computing {extra}"):
                    metrics |= requested_metric(extra, merged)
            reports[name] = replace(report, metrics=metrics)
            if settings.embedding_projector:
                embeddings[name] = merged.sample()[:_PROJECTOR_ROWS].float().cpu().numpy()
        return reports, embeddings

    with without_autograd():
        return runtime.peers.combined(own, combine)
