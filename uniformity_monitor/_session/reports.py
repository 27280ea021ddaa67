"""From what each rank captured to each layer's Report, the same on every rank."""

from collections.abc import Callable, Container
from dataclasses import replace

import torch

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.devices import HOST, on_device
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.loaders import HELD_BYTES
from uniformity_monitor._data.sources import Source
from uniformity_monitor._embed.intake import Captured
from uniformity_monitor._isolation.isolated import without_autograd
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.on_request import requested_metric
from uniformity_monitor._measure.similarity import COSINE, Similarity
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._measure.towers import with_joint
from uniformity_monitor._session.keys import Keys
from uniformity_monitor._sinks.base import Embeddings, Projected
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor.functional._rows import pooled
from uniformity_monitor.report import Report

_PROJECTOR_ROWS = 2048


def agreed_reports(
    captured: Callable[[], Captured],
    optional: Container[str],
    keys: Keys,
    faults: Faults,
) -> tuple[dict[str, Report], Embeddings]:
    """The reports, and rows for the embedding projector. One rank's fault is raised on all.

    The `optional` layers get no report if they have no rows.
    """
    settings, runtime = keys.collector.settings, keys.collector.runtime
    pairs = {towers[2]: towers for towers in keys.towers()}
    exchanged = runtime.device if runtime.peers.size == 1 else HOST

    by_layer = keys.collector.embedder.similarities
    stated = {key: each for name, each in by_layer.items() for key in keys.of_layer(name)}

    def similarity(key: str) -> Similarity:
        return stated.get(key) or settings.similarity or COSINE

    def own() -> Captured:
        return {name: rows.to(exchanged) for name, rows in captured().items()}

    def combine(parts: list[Captured]) -> tuple[dict[str, Report], Embeddings]:
        reports: dict[str, Report] = {}
        embeddings = {}
        for name in parts[0]:
            merged = Statistics.merged(
                (part[name] for part in runtime.peers.one_for_each_shard(parts)), runtime.device
            )
            if name in optional and not merged.seen:
                continue
            if towers := pairs.get(name):
                if reports.keys() >= set(towers[:2]):
                    first, second = (reports[tower] for tower in towers[:2])
                    joined = with_joint(first, second, merged, similarity(towers[0]))
                    reports |= zip(towers, joined, strict=True)
                continue
            report = summarise(merged, similarity(name))
            metrics = dict(report.metrics)
            for extra in settings.extra_metrics:
                with faults.contained(f"Computing {extra}"):
                    metrics |= requested_metric(extra, merged)
            reports[name] = replace(report, metrics=metrics)
            if settings.embedding_projector:
                embeddings[name] = _projected(merged)
        return reports, embeddings

    with without_autograd(), on_device(runtime.device):
        if runtime.peers.size == 1:
            return combine([own()])
        mine = runtime.peers.each(own)
        _require_room(sum(rows.nbytes for rows in mine.values()), runtime)
        return runtime.peers.combined(lambda: mine, combine)


def _projected(merged: Statistics) -> Projected:
    """Labels and groups each keep their own rows, which are the same unless they are many."""
    known = {"label": merged.labelled, "group": merged.grouped}
    parts = {name: each.batches(merged.capacity) for name, each in known.items() if each.seen}
    if (
        len({each.seen for each in known.values() if each.seen}) > 1
        or merged.seen > merged.capacity
    ):
        parts = dict(list(parts.items())[:1])
    rows = pooled(next(iter(parts.values()))[0]) if parts else merged.sample()
    names = {"label": {}, "group": merged.group_names}
    columns = {
        name: [names[name].get(n, str(n)) for n in pooled(own[1])[:_PROJECTOR_ROWS].tolist()]
        for name, own in parts.items()
    }
    return Projected(rows[:_PROJECTOR_ROWS].float().cpu().numpy(), columns)


def _require_room(nbytes: int, runtime: Runtime) -> None:
    """NCCL stages a gather on rank 0's device. To run out inside it would strand the others."""
    needed = (runtime.peers.size + 1) * max(runtime.peers.everyone(lambda: nbytes))
    runtime.peers.from_rank_zero(
        lambda: len(torch.empty(needed, dtype=torch.uint8, device=runtime.device))
    )


def source_metrics(source: Source, peers: Peers, say: Callable[[str, str], None]) -> dict[str, int]:
    """What a report counts of its batches. `say` takes a topic and what the user should know."""
    skipped, varies = zip(
        *peers.one_for_each_shard(peers.everyone(lambda: (source.skipped, source.varies))),
        strict=True,
    )
    if any(varies):
        say(
            "varies",
            "The held-out samples vary between checks, and so will the curves. A stream is held "
            f"fixed up to {HELD_BYTES // 2**20} MiB, so lower max_samples=, or give a Dataset.",
        )
    if not any(skipped):
        return {}
    say("skipped", f"Batches that were empty, or one row that failed, are skipped: {sum(skipped)}.")
    return {"skipped_batches": sum(skipped)}
