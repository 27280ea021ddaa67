"""The monitor's own pass: a source in, each layer's statistics out."""

from contextlib import ExitStack, closing

from torch import Tensor
from tqdm import tqdm

from uniformity_monitor._capture.embedder import Embedder
from uniformity_monitor._capture.isolation import running_statistics
from uniformity_monitor._capture.lockstep import in_lockstep
from uniformity_monitor._capture.sources import Source
from uniformity_monitor._measure.statistics import Statistics

Captured = dict[str, Statistics]
"""Each layer's rows on one rank."""

_BAR_AFTER_SECONDS = 2.0


def nothing_yet(embedder: Embedder) -> Captured:
    rank = embedder.runtime.peers.rank
    return {layer.name: Statistics(rank) for layer in embedder.layers}


def run_pass(
    embedder: Embedder, source: Source, *, keep_pairs: bool = False, together: bool = True
) -> Captured:
    """This rank's share of a pass over `source`. Unless `together`, others need not join."""
    runtime, captured = embedder.runtime, nothing_yet(embedder)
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
            first, pair = embedder.embed(batch)
            for name, layer in captured.items():
                rows = first[name][batch.keep]
                layer.add(rows)
                if pair:
                    a, b = (view[name][batch.keep] for view in pair)
                    layer.add_pairs(a, b, keep=keep_pairs)
            bar.update(len(rows))
    return captured


def _running_statistics_of_rank_zero(embedder: Embedder) -> list[Tensor]:
    """Each rank has BatchNorm statistics of its own, and rank 0's are the model's."""
    return embedder.runtime.peers.from_rank_zero(
        lambda: [tensor.cpu() for tensor in running_statistics(embedder.model)]
    )
