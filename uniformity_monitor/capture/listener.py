"""Take embeddings from a validation loop's own forward passes, at no extra cost."""

from __future__ import annotations

from bisect import bisect_left
from contextlib import ExitStack
from typing import Any

from torch import nn

from uniformity_monitor.capture.collect import nothing_yet
from uniformity_monitor.capture.embedder import Embedder
from uniformity_monitor.capture.isolation import without_autograd
from uniformity_monitor.capture.loaders import scattered
from uniformity_monitor.peers import Peers


def is_compiled(model: nn.Module) -> bool:
    """A tap would make a compiled model recompile, so such a model is not listened to."""
    return any(
        hasattr(module, "_orig_mod")
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


class Listener:
    """Keeps the chosen samples of one validation run, each on one rank.

    A sample's position is counted over all ranks. The distributed sampler's padding lies past
    the end of the data, and so is never chosen.
    """

    def __init__(
        self, embedder: Embedder, peers: Peers, *, total: int | None, budget: int, split: bool
    ) -> None:
        """`total` is the number of samples, if known. If `split`, ranks get different ones."""
        self.captured = nothing_yet(embedder, peers)
        self._embedder = embedder
        positions = scattered(budget if total is None else total, budget)
        mine = [position for position in positions if position % peers.size == peers.rank]
        self._chosen = [position // peers.size for position in mine] if split else mine
        self._seen = 0
        self._rows = 0
        self._taps = ExitStack()
        self._calls: dict[str, list[Any]] | None = None

    def before_batch(self, rows: int) -> None:
        self._rows = rows
        if not self._seen or self._wanted():
            self._calls = self._taps.enter_context(self._embedder.listening(self._embedder.layers))

    def after_batch(self, *, exactly_once: bool) -> bool:
        """Keep the batch's embeddings. False if a layer did not give one row for each sample."""
        self.detach()
        calls, self._calls = self._calls, None
        wanted = self._wanted()
        self._seen += self._rows
        if calls is None:
            return True
        if not all(calls.values()) or (exactly_once and max(map(len, calls.values())) > 1):
            return False
        with without_autograd():
            embeddings = {
                layer.name: self._embedder.rows(layer, calls[layer.name][0])[0]
                for layer in self._embedder.layers
            }
            if any(len(rows) != self._rows for rows in embeddings.values()):
                return False
            for name, rows in embeddings.items():
                self.captured[name].statistics.add(rows[wanted])
        return True

    def detach(self) -> None:
        self._taps.close()

    def _wanted(self) -> list[int]:
        start, stop = (bisect_left(self._chosen, self._seen + n) for n in (0, self._rows))
        return [position - self._seen for position in self._chosen[start:stop]]
