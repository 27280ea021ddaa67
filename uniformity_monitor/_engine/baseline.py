"""Each layer's report from before the first optimiser step, on the route that training takes."""

from contextlib import ExitStack
from dataclasses import replace

from uniformity_monitor._base.console import Faults
from uniformity_monitor._capture.isolation.isolated import SavedWeights
from uniformity_monitor._capture.run.passes import Captured, run_pass
from uniformity_monitor._capture.data.sources import LoaderSource, Source
from uniformity_monitor._engine.keys import Keys
from uniformity_monitor._engine.reports import agreed_reports
from uniformity_monitor._measure.table import WEIGHT_SPIKE
from uniformity_monitor._measure.weights import weight_spike
from uniformity_monitor.report import Report


class Baseline:
    """The first step may show another route, and the batches may only come later.

    So the first weights are kept until both are known.
    """

    def __init__(self, keys: Keys, faults: Faults) -> None:
        self._keys, self._faults = keys, faults
        self._watch = watch = keys.watch
        self._weights: SavedWeights | None = None
        model, peers = watch.embedder.model, watch.runtime.peers
        sharded = watch.runtime.sharded_root is not None
        spike = peers.from_rank_zero(lambda: None if sharded else weight_spike(model))
        self._spike = {} if spike is None else {WEIGHT_SPIKE: spike}
        possible = not sharded and SavedWeights.can_hold(model)
        if (watch.awaits_a_step or not self.is_ready()) and all(peers.everyone(lambda: possible)):
            self._weights = peers.each(lambda: SavedWeights(model))

    def is_ready(self) -> bool:
        """Whether the batches of a check can be read now, and there is a route to try."""
        return isinstance(self._watch.source, LoaderSource) and bool(self._watch.embedder.reached)

    def first(self) -> dict[str, Report]:
        """On the route that names suggest. The weights must still be the first."""
        source = self._watch.source
        return self._measure(source, None) if source and self.is_ready() else {}

    def settled(self, earlier: dict[str, Report], source: Source | None) -> dict[str, Report]:
        """The earlier reports if they stand, and otherwise new ones of the first weights."""
        watch, reports = self._watch, earlier
        if not earlier and source and self._weights and SavedWeights.can_hold(watch.embedder.model):
            reports = self._measure(source, self._weights)
        # Rows that the monitor's route does not give cannot be set against ones that it does.
        heard = watch.listener.agrees if watch.listener else {}
        foreign = watch.runtime.peers.from_rank_zero(lambda: [n for n in heard if not heard[n]])
        foreign += watch.proof.unverified() if source and source.suffix else []
        return {key: r for key, r in reports.items() if key not in map(self._keys.own, foreign)}

    def _measure(self, source: Source, weights: SavedWeights | None) -> dict[str, Report]:
        watch = self._watch

        def capture() -> Captured:
            with ExitStack() as stack:
                if weights:
                    stack.enter_context(watch.embedder.isolated())
                    watch.runtime.peers.everyone(weights.load)
                captured = run_pass(watch.embedder, source)
            return {self._keys.own(name): rows for name, rows in captured.items()}

        reports, _ = agreed_reports(capture, (), self._keys, self._faults)
        return {
            key: replace(report, epoch=0, step=0, reference={**report.reference, **self._spike})
            for key, report in reports.items()
        }
