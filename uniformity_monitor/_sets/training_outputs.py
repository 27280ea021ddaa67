"""Keep training's own outputs, which alerts use for a layer whose route is unverified."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uniformity_monitor._data.recent import RecentItems
from uniformity_monitor._embed.accumulator import LayerStatistics
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.listener import LayerListener
from uniformity_monitor._embed.outputs import to_rows
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._sets.eval_set import NextCheck

_MIN_ROWS = 64
"""A check with fewer new rows than this is topped up with rows from the previous check."""


class TrainingOutputs:
    """Keeps the latest outputs on their device. An error is raised at the next check."""

    def __init__(self, runner: Runner) -> None:
        self._runner, peers, budget = runner, runner.peers, runner.settings.max_samples
        self._min_rows, self._budget = max(peers.share(_MIN_ROWS), 1), peers.share(budget)
        self._kept: dict[str, RecentItems[Tensor]] = defaultdict(partial(RecentItems, self._budget))
        self._new_rows: dict[str, int] = defaultdict(int)
        self._trains: dict[str, bool] = {}
        self._listener = LayerListener(self._keep, self._is_training)

    def on_batch_start(self, plan: Plan, next_check: NextCheck | None) -> None:
        """Capture this batch if the next check is near, or every call if that is unknown."""
        located = [plan.traced.located[name] for name in plan.unverified]
        if not located:
            return
        if next_check and not next_check.may_come_early:
            # Start two batches early, since the last may be short.
            rows_until_check = (next_check.batches_left - 2) * max(plan.batch_size, 1)
            if rows_until_check > self._budget:
                return
        self._trains = {each.layer.name: each.trains for each in located}
        layers = [each.layer.untraced() for each in located if each.can_be_hooked]
        self._listener.listen(self._runner.modules, layers, 1 if next_check else math.inf)

    def remove_hooks(self) -> None:
        self._listener.pause()

    def take(self, names: Sequence[str]) -> LayerStatistics:
        """Return the Statistics of the outputs since the last check, which may be empty."""
        new_rows, self._new_rows = self._new_rows, defaultdict(int)
        self._listener.raise_any_error()
        captured = {name: Statistics(self._runner.peers.rank) for name in names}
        for name in (name for name in names if new_rows[name]):
            count = min(max(new_rows[name], self._min_rows), self._budget)
            rows = torch.cat(list(self._kept[name]))[-count:]
            last = rows[-self._min_rows :].clone()
            self._kept[name].clear()
            self._kept[name].add(last, len(last))
            captured[name].add(rows)
        return captured

    def _is_training(self, layer: Layer, module: nn.Module) -> bool:
        return torch.is_grad_enabled() if self._trains[layer.name] else module.training

    def _keep(self, layer: Layer, output: Any, masked: Any) -> None:
        rows = to_rows(output, layer, self._runner.settings.pool[layer.name], masked)[0]
        rows = rows[: self._budget].clone()
        self._kept[layer.name].add(rows, len(rows))
        self._new_rows[layer.name] += len(rows)
