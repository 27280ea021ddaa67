"""The report's metrics as a torchmetrics Metric."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from uniformity_monitor._core.devices import HOST
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._measure.stored import from_state, state_of
from uniformity_monitor.functional._labels import as_labels
from uniformity_monitor.functional._rows import require_matrix, require_views

_STATE = "statistics"


class RepresentationMetric(Metric):
    """Every default metric over all the batches since `reset`, in bounded memory.

    `compute` merges the ranks, and returns a dict of 0-d tensors. Calling the metric also returns
    the batch's own values, which cost a report each time, so prefer `update`.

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
        self._is_persistent = False

    def update(self, z: Tensor, z2: Tensor | None = None, *, labels: Any = None) -> None:
        """Add a batch of embeddings, with a second view of it and its labels if there are any."""
        _add(self._own(), z, z2, labels=labels)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Add a batch, and return the metrics of that batch alone."""
        self.update(*args, **kwargs)
        batch = _add(Statistics(), *args, **kwargs)
        return self._as_tensors(summarise(batch).metrics if batch.seen else {})

    def compute(self) -> dict[str, Tensor]:
        peers = Peers.of_this_process(self.device) if self._merges_ranks else Peers()
        mine = self._statistics or Statistics()

        def combine(parts: list[Statistics]) -> dict[str, float]:
            return dict(summarise(Statistics.merged(parts, self.device)).metrics)

        exchanged = self.device if peers.size == 1 else HOST
        return self._as_tensors(peers.combined(lambda: mine.to(exchanged), combine))

    def reset(self) -> None:
        super().reset()
        self._statistics = None

    def merge_state(self, incoming_state: Mapping[str, Any] | Metric) -> None:
        """Add the rows of another RepresentationMetric, or of its `metric_state`."""
        state: Any = (
            incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        )
        if not isinstance(state, Mapping) or _STATE not in state:
            raise ValueError(
                "merge_state takes a RepresentationMetric or its metric_state, "
                f"got {type(incoming_state).__name__}."
            )
        incoming = from_state(state[_STATE])
        self._statistics = self._own().to(self.device)
        self._statistics.merge(incoming.to(self.device))
        self._update_count, self._computed = self._update_count + bool(incoming.seen), None

    @property
    def metric_state(self) -> dict[str, Any]:
        return {_STATE: state_of(self._statistics or Statistics())}

    def persistent(self, mode: bool = False) -> None:
        self._is_persistent = mode

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._is_persistent:
            destination[prefix + _STATE] = self.metric_state[_STATE]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        if prefix + _STATE in state_dict:
            self.reset()
            self.merge_state({_STATE: state_dict.pop(prefix + _STATE)})
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _own(self) -> Statistics:
        self._statistics = self._statistics or Statistics(Peers.of_this_process().rank)
        return self._statistics

    def _as_tensors(self, metrics: Mapping[str, float]) -> dict[str, Tensor]:
        # A half-precision default type would round the values.
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return {k: torch.tensor(v, dtype=dtype, device=self.device) for k, v in metrics.items()}


def _add(
    statistics: Statistics, z: Tensor, z2: Tensor | None = None, *, labels: Any = None
) -> Statistics:
    require_matrix(z, min_rows=0)
    if z2 is not None:
        require_views(z, z2, min_rows=0)
    z = z.detach().clone()
    statistics.add(z, None if labels is None else as_labels(labels, len(z)).clone())
    if z2 is not None:
        statistics.add_pairs(z, z2.detach().clone())
    return statistics
