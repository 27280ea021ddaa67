"""The monitor's own pass: inputs in, each layer's statistics out."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from uniformity_monitor.capture.embedder import Embedder
from uniformity_monitor.capture.isolation import seed
from uniformity_monitor.capture.runtime import Runtime
from uniformity_monitor.capture.sources import Inputs
from uniformity_monitor.capture.views import map_tensors
from uniformity_monitor.peers import Peers
from uniformity_monitor.statistics import Statistics

_MODEL_SEED = 0x0DE1_0000
_BAR_AFTER_SECONDS = 2.0


@dataclass
class Captured:
    """One layer's embeddings, from one rank or from all."""

    statistics: Statistics
    pairs: list[Tensor] = field(default_factory=list)
    """Batches of both views, each 2×N×d, if a metric needs more than their distances."""

    def to(self, device: torch.device) -> Captured:
        return Captured(self.statistics.to(device), [pair.to(device) for pair in self.pairs])

    def merge(self, other: Captured) -> None:
        self.statistics.merge(other.statistics)
        self.pairs += other.pairs


def nothing_yet(embedder: Embedder, peers: Peers) -> dict[str, Captured]:
    return {layer.name: Captured(Statistics(peers.rank)) for layer in embedder.layers}


def embed_views(
    embedder: Embedder, inputs: Inputs, augment: Callable[[Any], Any] | None, device: torch.device
) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
    """The first view's embeddings, and those of a pair of views if there is one."""
    seed(_MODEL_SEED + inputs.number, device)
    clean, *others = inputs.views
    if augment is None:
        first = embedder(clean)
        return first, [first, embedder(others[0])] if others else []
    copies = [augment(map_tensors(Tensor.clone, clean)) for _ in range(2)]
    return embedder(clean), [embedder(copy) for copy in copies]


def collect(
    embedder: Embedder,
    batches: Generator[Inputs, None, None],
    runtime: Runtime,
    *,
    augment: Callable[[Any], Any] | None,
    keep_pairs: bool,
    expected: int | None,
) -> dict[str, Captured]:
    """Run this rank's batches. Call it inside `isolated`."""
    captured = nothing_yet(embedder, runtime.peers)
    bar = tqdm(
        desc="Measuring embeddings",
        total=expected,
        unit=" samples",
        delay=_BAR_AFTER_SECONDS,
        leave=False,
        disable=not runtime.progress_bar,
    )
    with closing(batches), bar:
        for inputs in batches:
            first, pair = embed_views(embedder, inputs, augment, runtime.device)
            for name, layer in captured.items():
                rows = first[name][inputs.keep]
                layer.statistics.add(rows)
                if pair:
                    a, b = (view[name][inputs.keep] for view in pair)
                    layer.statistics.add_pairs(a, b)
                    layer.pairs += [torch.stack([a, b])] if keep_pairs else []
            bar.update(len(rows))
    return captured
