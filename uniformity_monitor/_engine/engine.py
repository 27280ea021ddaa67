"""The Engine, which every front end drives. It knows no framework, and calls none back."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from uniformity_monitor._base.console import Faults, say
from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture.batch import Batch
from uniformity_monitor._capture.embedder import Embedder
from uniformity_monitor._capture.isolation import preserved_rng
from uniformity_monitor._capture.layers import resolve_layers
from uniformity_monitor._capture.listener import Listener
from uniformity_monitor._capture.passes import Captured, run_pass
from uniformity_monitor._capture.runtime import Runtime
from uniformity_monitor._capture.sources import LoaderSource, Source
from uniformity_monitor._engine import judging
from uniformity_monitor._engine.record import Record
from uniformity_monitor._engine.rehearsal import rehearse
from uniformity_monitor._engine.reports import agreed_reports
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._sinks.base import Embeddings, Update
from uniformity_monitor._sinks.publisher import Publisher
from uniformity_monitor._sinks.registry import Sinks
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules import TooFewSamples
from uniformity_monitor.rules._episodes import open_alerts


class Engine:
    """Checks one model through one fit or evaluation.

    Every rank makes the same calls in the same order and keeps the same record. Rank 0 writes.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        runtime: Runtime,
        sinks: Sinks,
        record: Record,
        suffix: str = "",
    ) -> None:
        """`suffix` is added to the layers' names, where another monitor has taken them."""
        self.settings, self.runtime, self.record = settings, runtime, record
        self.faults = Faults(strict=settings.strict)
        self.source: Source | None = None
        self.listener: Listener | None = None
        """Set if the source is a loader that the user's own loop runs too."""
        self.keys = {name: name for name in settings.layers}
        """The name that each layer is logged under."""
        layers = resolve_layers(model, settings.layers)
        self._embedder = Embedder(
            model, layers, settings.pool, settings.forward, settings.augment, runtime
        )
        self._suffix = suffix
        self._writes = runtime.peers.rank == 0
        self._publisher = Publisher(sinks if self._writes else Sinks(), self.faults)
        self._announced = ""
        self._captured: Captured | Exception | None = None
        self._log_step: int | None = None
        self._embeddings: Embeddings = {}
        self._causes: list[Alert] | None = None

    def loader_source(self, loader: Any, name: str) -> LoaderSource:
        settings = self.settings
        return LoaderSource(loader, name, settings.max_samples, settings.to_batch, self.runtime)

    def use(self, source: Source) -> None:
        """Measure these batches from now on. A mistake in the set-up raises here."""
        self._adopt(source, None, f"{self.try_out(source)}; {source}")

    def use_shared(self, source: LoaderSource, n_batches: float) -> None:
        """As `use`, for a loader of which the user's own loop runs `n_batches`."""
        settings, batch = self.settings, self._first_batch(source)
        one_view = not any(self.runtime.peers.everyone(lambda: len(batch.views) > 1))
        # A tap would make a compiled model recompile.
        plain = not (settings.forward or settings.augment or self._embedder.is_compiled())
        listens, unreachable = one_view and plain, None
        try:
            chosen = self._rehearse(batch)
        except SetupError as error:
            if not listens:
                raise
            unreachable = error
            chosen = "; ".join(f"{layer.name} is {layer}" for layer in self._embedder.layers)
            chosen += "; 1 view, so no alignment"
        listener = Listener(
            self._embedder,
            source,
            n_batches,
            listens=listens,
            keep_pairs=settings.keeps_pairs,
            unreachable=unreachable,
        )
        how = ", taken from its own step instead if that runs the layers" if listens else ""
        samples = f"up to {source.budget} samples of {source.name}{how}"
        self._adopt(source, listener, f"{chosen}; {samples}")

    def try_out(self, source: Source) -> str:
        """Run the model on the first batch, and return in words what was chosen."""
        return self._rehearse(self._first_batch(source))

    def capture(self) -> None:
        """Take the next check's embeddings now. A fault waits for that check."""
        try:
            if self.listener:
                self._captured = self.listener.result()
            elif self.source:
                keep_pairs = self.settings.keeps_pairs
                self._captured = run_pass(self._embedder, self.source, keep_pairs=keep_pairs)
        except Exception as error:
            self._captured = error

    def forget(self) -> None:
        """Drop what was gathered for a check."""
        self._captured = None
        if self.listener:
            self.listener.forget()

    def check(
        self, epoch: int | None, step: int | None, log_step: int, *, restart: bool = False
    ) -> dict[str, Report]:
        """Capture, measure, judge and publish. Returns the reports, or nothing after a fault.

        With `restart`, a check that succeeds sets an earlier stop aside.
        """
        with self.faults.contained("A check"):
            reports = self._measure(epoch, step)
            if restart:
                self.record.restart()
            alerts = self._judge(reports)
            self._publish(log_step, reports=reports, new_alerts=alerts)
            self._tell(alerts)
            return reports
        return {}

    def stop_if_collapsed(self, log_step: int) -> bool:
        """Whether the run should stop now. If so, the reason is recorded and published."""
        may_stop = [self.keys[name] for name in self.settings.stop_on_collapse]
        critical = [a for a in self._open() if a.severity == "critical" and a.layer in may_stop]
        if self.record.stop_reason or self.record.reprieved or not critical:
            return False
        if self._causes is None:
            rules = self.settings.rules
            self._causes = self.runtime.peers.from_rank_zero(
                lambda: judging.still_critical(self.record, critical, rules, self.faults)
            )
        if self._causes:
            reason = self.record.stop_reason = self.record.explain_stop(self._causes)
            self.say(reason)
            last = log_step if self._log_step is None else self._log_step
            self._publish(last, stop_reason=reason)
        return bool(self._causes)

    def scalars(self) -> dict[str, float]:
        """The latest check by logged key. Dashboards mangle what is not finite, so it stays out."""
        collapsed = {alert.layer for alert in self._open() if alert.severity == "critical"}
        return {
            f"{layer}/{name}": value
            for layer in self.keys.values()
            for report in self.record.history.get(layer, [])[-1:]
            for name, value in {**report.metrics, "collapsed": float(layer in collapsed)}.items()
            if math.isfinite(value)
        }

    def is_healthy(self) -> bool:
        return all(alert.rule == TooFewSamples().name for alert in self._open())

    def say(self, message: str) -> None:
        if self._writes:
            say(message)

    def close(self) -> None:
        self.forget()
        if self._log_step is not None:
            self._publish(self._log_step, last=True, embeddings=self._embeddings)
            self._embeddings = {}
        self._publisher.close()

    def _first_batch(self, source: Source) -> Batch:
        with self._embedder.isolated():
            own = source.first()
        peers = self.runtime.peers
        if all(peers.everyone(lambda: own is not None)) and own:
            return own
        # A rank without data rehearses on another rank's batch.
        lent = peers.combined(
            lambda: [own.on_host()] if own else [], lambda firsts: next(filter(None, firsts))[0]
        )
        return own or lent.to(self.runtime.device)

    def _rehearse(self, batch: Batch) -> str:
        peers = self.runtime.peers
        return peers.everyone(lambda: rehearse(self._embedder, batch, self.settings))[0]

    def _adopt(self, source: Source, listener: Listener | None, description: str) -> None:
        self.source, self.listener = source, listener
        self.keys = {name: name + self._suffix + source.suffix for name in self.keys}
        if description != self._announced:
            self._announced = description
            self.say(f"{description}.")

    def _measure(self, epoch: int | None, step: int | None) -> dict[str, Report]:
        if self._captured is None:
            self.capture()
        captured = self._captured or {}
        self.forget()
        reports, rows = agreed_reports(captured, self.settings, self.runtime, self.faults)
        self._embeddings = {self.keys[name]: z for name, z in rows.items()}
        return {self.keys[name]: replace(r, epoch=epoch, step=step) for name, r in reports.items()}

    def _judge(self, reports: dict[str, Report]) -> list[Alert]:
        if self._log_step is None:
            self._publisher.begin_with(self.record.history, self.record.alerts)
        for layer, report in reports.items():
            self.record.add(layer, report)
        # Rank 0 alone judges, so that a rule with a fault cannot split the ranks.
        alerts = self.runtime.peers.from_rank_zero(
            lambda: judging.new_alerts(self.record, reports, self.settings.rules, self.faults)
        )
        self.record.alerts += alerts
        self.record.reprieved, self._causes = False, None
        return alerts

    def _publish(self, log_step: int, *, last: bool = False, **news: Any) -> None:
        checked = "reports" in news
        update = Update(
            step=log_step,
            layers=list(self.keys.values()),
            alerts=self._alerts(),
            stopped=self.record.stop_reason is not None,
            scalars=self.scalars() if checked else {},
            settings=self.settings.as_json() if checked and self._log_step is None else None,
            **news,
        )
        self._log_step = log_step
        with self.faults.contained("Publishing"), preserved_rng(self.runtime.device):
            self._publisher.publish(update, self.record.history, last=last)

    def _tell(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            self.say(str(alert))
            if self._writes and self.settings.on_alert:
                with self.faults.contained("on_alert"), preserved_rng(self.runtime.device):
                    self.settings.on_alert(alert)

    def _open(self) -> list[Alert]:
        return open_alerts(self._alerts())

    def _alerts(self) -> list[Alert]:
        """The alerts, less those of layers and rules that a resumed run no longer has."""
        layers, rules = self.keys.values(), {rule.name for rule in self.settings.rules}
        return [a for a in self.record.alerts if a.layer in layers and a.rule in rules]
