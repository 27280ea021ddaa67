"""The monitor's own pass: a source in, each layer's statistics out."""

from collections.abc import Iterable
from contextlib import ExitStack, closing

from torch import Tensor
from tqdm import tqdm

from uniformity_monitor._capture.embedder import Embedder
from uniformity_monitor._capture.isolation import running_statistics
from uniformity_monitor._capture.lockstep import in_lockstep
from uniformity_monitor._capture.sources import Source
from uniformity_monitor._capture.towers import joint_name
from uniformity_monitor._measure.statistics import Statistics

Captured = dict[str, Statistics]
"""Each layer's rows on one rank."""

_BAR_AFTER_SECONDS = 2.0


def nothing_yet(names: Iterable[str], embedder: Embedder) -> Captured:
    return {name: Statistics(embedder.runtime.peers.rank) for name in names}


def run_pass(embedder: Embedder, source: Source, *, together: bool = True) -> Captured:
    """This rank's share of a pass over `source`. Unless `together`, others need not join."""
    runtime, captured = embedder.runtime, nothing_yet(embedder.reached, embedder)
    if not captured:
        return captured
    layers, towers = dict(captured), embedder.pair
    joint = Statistics(runtime.peers.rank)
    if towers and set(towers) <= captured.keys():
        captured[str(joint_name(towers))] = joint
    together = together and runtime.peers.size > 1
    statistics = _running_statistics_of_rank_zero(embedder) if together else []
    bar = tqdm(
        desc="Measuring embeddings",
        total=source.samples,
        unit=" samples",
        delay=_BAR_AFTER_SECONDS,
        leave=False,
        disable=not runtime.progress_bar,
    )
    with bar, ExitStack() as stack:
        batches = source.batches()
        if together:
            spare = embedder.spare.to(runtime.device)
            batches = stack.enter_context(in_lockstep(batches, spare, runtime.peers))
        stack.enter_context(embedder.isolated())
        for own, shared in zip(running_statistics(embedder.model), statistics, strict=False):
            own.data.copy_(shared)
        for batch in stack.enter_context(closing(batches)):
            try:
                first, pair = embedder.embed(batch)
            except Exception:
                # Many models cannot take a single row, since `squeeze()` drops its batch axis.
                if batch.rows > 1:
                    raise
                source.skipped += 1
                continue
            for name, layer in layers.items():
                by_sample = embedder.has_a_row_a_sample(name)
                layer.add(first[name], batch.labels_of(batch.keep) if by_sample else None)
                if pair and by_sample:
                    layer.add_pairs(*(batch.matching(view[name]) for view in pair))
            if towers and len(captured) > len(layers):
                joint.add_pairs(*(batch.matching(first[name]) for name in towers))
            bar.update(len(range(batch.rows)[batch.keep]))
    return captured


def _running_statistics_of_rank_zero(embedder: Embedder) -> list[Tensor]:
    """Each rank has BatchNorm statistics of its own, and rank 0's are the model's."""
    return embedder.runtime.peers.from_rank_zero(
        lambda: [tensor.cpu() for tensor in running_statistics(embedder.model)]
    )
