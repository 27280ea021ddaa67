"""The report's metrics as a torchmetrics Metric."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from uniformity_monitor._base.peers import Peers
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor.functional._labels import as_labels
from uniformity_monitor.functional._rows import require_matrix, require_views


class RepresentationMetric(Metric):
    """Every default metric over all the batches since `reset`, in bounded memory.

    `compute` merges the ranks, and returns a dict of 0-d tensors. Calling the metric on a batch
    only updates it, since one batch's spectrum says little and costs as much as the whole.

    >>> metric = RepresentationMetric()
    >>> for rows in torch.eye(4).split(2):
    ...     metric.update(rows)
    >>> round(metric.compute()["effective_rank"].item(), 4)
    4.0
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, *, sync_on_compute: bool = True) -> None:
        # The statistics merge exactly, which no reduction of torchmetrics' own states can do.
        super().__init__(sync_on_compute=False)
        self._merges_ranks = sync_on_compute
        self._statistics: Statistics | None = None

    def update(self, z: Tensor, z2: Tensor | None = None, *, labels: Any = None) -> None:
        """Add a batch of embeddings, with a second view of it and its labels if there are any."""
        require_matrix(z, min_rows=0)
        if z2 is not None:
            require_views(z, z2, min_rows=0)
        if self._statistics is None:
            self._statistics = Statistics(Peers.of_this_process().rank)
        z = z.detach().clone()
        self._statistics.add(z, None if labels is None else as_labels(labels, len(z)).clone())
        if z2 is not None:
            self._statistics.add_pairs(z, z2.detach().clone())

    def forward(self, *args: Any, **kwargs: Any) -> None:
        self.update(*args, **kwargs)

    def compute(self) -> dict[str, Tensor]:
        peers = Peers.of_this_process() if self._merges_ranks else Peers()
        mine = self._statistics or Statistics()

        def combine(parts: list[Statistics]) -> dict[str, float]:
            return dict(summarise(Statistics.merged(parts, self.device)).metrics)

        exchanged = self.device if peers.size == 1 else torch.device("cpu")
        metrics = peers.combined(lambda: mine.to(exchanged), combine)
        return {name: torch.tensor(value, device=self.device) for name, value in metrics.items()}

    def reset(self) -> None:
        super().reset()
        self._statistics = None
