"""From a model and a source of inputs to each layer's Report, the same on every rank."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from uniformity_monitor import extras
from uniformity_monitor.analysis import analyze, summarise
from uniformity_monitor.capture.collect import Captured, collect, embed_views
from uniformity_monitor.capture.embedder import Embedder
from uniformity_monitor.capture.isolation import isolated, running_statistics, without_autograd
from uniformity_monitor.capture.layers import resolve_layers
from uniformity_monitor.capture.lockstep import in_lockstep
from uniformity_monitor.capture.runtime import Runtime
from uniformity_monitor.capture.sources import Inputs, LoaderSource, Source
from uniformity_monitor.capture.views import map_tensors, split_views
from uniformity_monitor.console import Faults
from uniformity_monitor.errors import SetupError
from uniformity_monitor.report import Report
from uniformity_monitor.rules import Threshold
from uniformity_monitor.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Capture = Callable[[], dict[str, Captured]]

_CPU = torch.device("cpu")
_PROJECTOR_ROWS = 2048


@dataclass(frozen=True)
class Measurement:
    reports: dict[str, Report]
    embeddings: dict[str, NDArray[np.float32]]
    """Rows for TensorBoard's embedding projector, if it was asked for."""


class Probe:
    """Every rank must make the same calls on its Probe, in the same order."""

    def __init__(
        self, model: nn.Module, settings: Settings, runtime: Runtime, faults: Faults
    ) -> None:
        self.model = model
        self.settings = settings
        self.runtime = runtime
        layers = resolve_layers(model, settings.layers)
        self.embedder = Embedder(
            model, layers, settings.pool.__getitem__, settings.forward, runtime
        )
        self._faults = faults
        self._spare: list[Any] = []

    def split(self, batch: Any) -> list[Any]:
        return split_views(batch, self.settings.views)

    def open(self, batches: Any, what: str) -> tuple[LoaderSource, list[Any] | None]:
        """A source over `batches`, and the views of its first batch unless this rank has none."""
        source = LoaderSource(batches, self.settings.max_samples, self.split, self.runtime)
        with self._isolated():
            return source, source.first_views(what)

    def plan(self, views: list[Any] | None) -> str:
        """Try everything on one batch, so that a mistake shows now. Returns what was chosen."""
        peers, device = self.runtime.peers, self.runtime.device
        if any(peers.everyone(lambda: views is None)):
            views = self._borrowed(views)
        assert views is not None
        if peers.size > 1:
            self._spare = map_tensors(lambda t: t.to(_CPU, copy=True), views)
        augment = self.settings.augment

        def rehearse() -> str:
            with self._isolated():
                self.embedder.refresh()
                found = self.embedder.plan(views[0])
                _, pair = embed_views(self.embedder, Inputs(0, views, slice(0)), augment, device)
            for width, _ in found.values():
                self._require_extras(width, paired=bool(pair))
            self._require_thresholds(paired=bool(pair))
            layers = "; ".join(f"{name} is {how}" for name, (_, how) in found.items())
            if augment is not None:
                return f"{layers}; 1 view, and 2 augmented copies for alignment"
            return f"{layers}; " + ("2 views" if pair else "1 view, so no alignment")

        return peers.everyone(rehearse)[0]

    def run(self, source: Source, *, together: bool = True) -> dict[str, Captured]:
        """This rank's share of a pass over `source`. Unless `together`, others need not join."""
        peers = self.runtime.peers
        together = together and peers.size > 1
        statistics = self._running_statistics_of_rank_zero() if together else []
        with ExitStack() as stack:
            batches = source.inputs()
            if together:
                spare = self._on_device(self._spare)
                batches = stack.enter_context(in_lockstep(batches, spare, peers))
            stack.enter_context(self._isolated())
            self.embedder.refresh()
            for own, shared in zip(running_statistics(self.model), statistics, strict=False):
                own.data.copy_(shared)
            return collect(
                self.embedder,
                batches,
                self.runtime,
                augment=self.settings.augment,
                keep_pairs=extras.OF_VIEWS in self.settings.extra_metrics,
                expected=source.samples,
            )

    def measure(self, capture: Capture, epoch: int | None, step: int | None) -> Measurement:
        """Merge what `capture` gives on each rank, and report on it."""
        peers = self.runtime.peers

        def portable() -> dict[str, Captured]:
            captured = capture()
            return captured if peers.size == 1 else {n: c.to(_CPU) for n, c in captured.items()}

        def combine(parts: list[dict[str, Captured]]) -> Measurement:
            measurement = Measurement({}, {})
            for name in parts[0]:
                merged, *others = (part[name].to(self.runtime.device) for part in parts)
                for other in others:
                    merged.merge(other)
                measurement.reports[name] = self._report(merged, epoch, step)
                if self.settings.embedding_projector:
                    rows = merged.statistics.sample()[:_PROJECTOR_ROWS]
                    measurement.embeddings[name] = rows.float().cpu().numpy()
            return measurement

        with without_autograd():
            return peers.combined(portable, combine)

    def _report(self, captured: Captured, epoch: int | None, step: int | None) -> Report:
        report = summarise(captured.statistics, epoch, step)
        metrics = dict(report.metrics)
        pairs = torch.cat(captured.pairs, dim=1) if captured.pairs else None
        for name in self.settings.extra_metrics:
            with self._faults.contained(f"Computing {name}"):
                value = extras.extra_metric(name, captured.statistics.sample(), pairs)
                metrics |= {} if value is None else {name: value}
        return replace(report, metrics=metrics)

    def _require_extras(self, width: int, *, paired: bool) -> None:
        for name in self.settings.extra_metrics:
            if name == extras.OF_VIEWS and not paired:
                raise SetupError(f"{name} needs two views of each sample. Set views= or augment=.")
            try:
                extras.extra_metric(name, torch.eye(min(width, 128) + 1, width) + 0.5, None)
            except ValueError as error:
                raise SetupError(f"Remove {name} from extra_metrics=: {error}") from error

    def _require_thresholds(self, *, paired: bool) -> None:
        thresholds = [rule for rule in self.settings.rules if isinstance(rule, Threshold)]
        if not thresholds:
            return
        z = torch.eye(2, device=_CPU)
        known = [*analyze(z, z if paired else None).metrics, "uniformity_stderr"]
        for rule in thresholds:
            if rule.metric in known or rule.metric in self.settings.extra_metrics:
                continue
            remedy = f"Choose from: {', '.join(known)}."
            if rule.metric == "alignment":
                remedy = "It needs two views of each sample. Set views= or augment=."
            elif rule.metric in extras.NAMES:
                remedy = "Add it to extra_metrics=."
            raise SetupError(f"Threshold's metric {rule.metric!r} is not measured. {remedy}")

    def _running_statistics_of_rank_zero(self) -> list[Tensor]:
        """Each rank has BatchNorm statistics of its own, and rank 0's are the model's."""
        return self.runtime.peers.from_rank_zero(
            lambda: [tensor.cpu() for tensor in running_statistics(self.model)]
        )

    def _borrowed(self, views: list[Any] | None) -> list[Any]:
        """A rank without data plans on another rank's batch."""
        offered: list[Any] = self.runtime.peers.combined(
            lambda: map_tensors(lambda t: t.to(_CPU), views),
            lambda parts: next(part for part in parts if part),
        )
        return views or self._on_device(offered)

    def _on_device(self, views: list[Any]) -> list[Any]:
        return list(map_tensors(lambda t: t.to(self.runtime.device), views))

    def _isolated(self) -> AbstractContextManager[None]:
        sharded = self.runtime.sharded_root is not None
        return isolated(self.model, self.runtime.device, sharded=sharded)
