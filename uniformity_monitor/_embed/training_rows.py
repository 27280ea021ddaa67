"""The latest rows that training itself gave the layers which the monitor cannot run as it does."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._embed.intake import Captured, nothing_yet
from uniformity_monitor._embed.outputs import to_rows
from uniformity_monitor._embed.overhearer import Overhearer
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._locate.reaching import plainly
from uniformity_monitor._locate.step_routes import Located

_FEWEST_ROWS = 64
"""A check that has fewer new rows makes them up to this with some of the last check's."""


class TrainingRows:
    """They stay on their device. A fault waits for the check."""

    def __init__(self, embedder: Embedder, budget: int) -> None:
        self._embedder, peers = embedder, embedder.runtime.peers
        self._fewest, self._budget = max(peers.share(_FEWEST_ROWS), 1), peers.share(budget)
        self._kept: dict[str, deque[Tensor]] = defaultdict(deque)
        self._new_rows: dict[str, int] = defaultdict(int)
        self._trains: dict[str, bool] = {}
        self._overhearer = Overhearer(self._keep, self._is_training)

    def listen(self, located: Sequence[Located], calls: float) -> None:
        self._trains = {each.layer.name: each.trains for each in located}
        layers = [plainly(each.layer) for each in located if each.can_be_tapped]
        self._overhearer.listen(self._embedder.modules, layers, calls)

    def pause(self) -> None:
        self._overhearer.pause()

    def take(self, names: Sequence[str]) -> Captured:
        """What training gave since the last check, which may be nothing."""
        new_rows, self._new_rows = self._new_rows, defaultdict(int)
        self._overhearer.raise_any_fault()
        captured = nothing_yet(names, self._embedder)
        for name in (name for name in names if new_rows[name]):
            count = min(max(new_rows[name], self._fewest), self._budget)
            rows = torch.cat(list(self._kept[name]))[-count:]
            self._kept[name] = deque([rows[-self._fewest :].clone()])
            captured[name].add(rows)
        return captured

    def _is_training(self, layer: Layer, module: nn.Module) -> bool:
        return torch.is_grad_enabled() if self._trains[layer.name] else module.training

    def _keep(self, layer: Layer, output: Any, masked: Any) -> None:
        rows = to_rows(output, layer, self._embedder.pools[layer.name], masked)[0]
        kept = self._kept[layer.name]
        kept.append(rows[: self._budget].clone())
        self._new_rows[layer.name] += len(kept[-1])
        while len(kept) > 1 and sum(map(len, kept)) - len(kept[0]) >= self._budget:
            kept.popleft()
