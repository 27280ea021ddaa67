"""Which layers are measured, on which batches and by which route."""

import math
from contextlib import suppress
from typing import Any, NoReturn

from torch import nn

from uniformity_monitor._base.console import say
from uniformity_monitor._base.errors import SetupError, UnsettledError
from uniformity_monitor._capture.data.batch import Batch
from uniformity_monitor._capture.containers import is_graph
from uniformity_monitor._capture.run.embedder import Embedded, Embedder
from uniformity_monitor._capture.locate.layers import Layer
from uniformity_monitor._capture.data.layout import Place
from uniformity_monitor._capture.listener import Listener
from uniformity_monitor._capture.run.passes import Captured, run_pass
from uniformity_monitor._capture.runtime import Runtime
from uniformity_monitor._capture.data.sources import LoaderSource, Source
from uniformity_monitor._capture.step.likeness import distance
from uniformity_monitor._capture.data.views import are_equal
from uniformity_monitor._engine import rehearsal, remedies
from uniformity_monitor._engine.first_step import FirstStep
from uniformity_monitor._engine.proof import Proof
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._engine.verification import Verdict

_SAMPLE_ROWS = 16
_FORWARDS_IN_A_STEP = 3
"""A backward pass costs about two."""


class Watch:
    """Names propose a layer and a route, and the first training step decides.

    Every rank makes the same calls in the same order.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        runtime: Runtime,
        known: dict[str, Verdict] | None = None,
    ) -> None:
        """`known` is what an earlier fit showed. Without it, a training step is still to come."""
        self.settings, self.runtime = settings, runtime
        augment = settings.augment if callable(settings.augment) else None
        self.embedder = Embedder(
            model, settings.pool, settings.forward, augment, runtime, settings.pair
        )
        self.proof = Proof(self.embedder, settings, known or {})
        self.source: Source | None = None
        self.listener: Listener | None = None
        """Set if the source is a loader that the user's own loop runs too."""
        self.awaits_a_step = known is None and runtime.observable
        self.unreached: SetupError | None = None
        """Why a layer has no route. Before the step it is raised, unless the step shows one."""
        self.rerouted = False
        """Whether the step has changed what is measured."""
        self.batches_per_check = math.inf
        """How many batches a rank trains on between checks, where the front end knows."""
        self._trained_rows = 0
        self._step: FirstStep | None = None
        self._tried: Source | None = None
        self._sample: Batch | None = None
        self._shared_batches: float | None = None
        self._views = self._announced = ""
        self._trains_on_twins = False

    @property
    def passes(self) -> int:
        """How often a check runs the model on each sample."""
        views = len(self._sample.views) if self._sample else 1
        if callable(self.settings.augment) or self.embedder.second_view == "dropout":
            return 3
        rivals = len(self._sample.rivals) if self._sample else 0
        return views + rivals if self.embedder.second_view == "given" else 1

    def loader_source(self, loader: Any, name: str) -> LoaderSource:
        settings = self.settings
        return LoaderSource(loader, name, settings.max_samples, settings.reader(), self.runtime)

    def use_held_out(self, training_batch: Any = None) -> None:
        loader = rehearsal.held_out_loader(self.embedder, self.settings, training_batch)
        self.use(self.loader_source(loader, "held_out="))

    def use(self, source: Source, shared_batches: float | None = None) -> None:
        """Measure these batches from now on. A mistake in the set-up raises here.

        `shared_batches` is how many of a loader's batches the user's own loop runs, if it does.
        """
        self._shared_batches = shared_batches
        self.try_out(source)
        self.source = source
        self._listen()
        if not self.awaits_a_step:
            self.announce()

    def try_out(self, source: Source) -> None:
        """Run the model on the first batch."""
        self._tried = source
        try:
            batch = rehearsal.first_batch(source, self.embedder)
        except SetupError as error:
            self._raise_with_remedies(error)
        self._sample = batch.take(slice(_SAMPLE_ROWS)).on_host()
        self._rehearse(batch)
        deferred = self.awaits_a_step and isinstance(self.unreached, UnsettledError)
        if self.unreached and not (deferred or self._may_listen() or self.proof.covers_the_rest()):
            self._raise_with_remedies(self.unreached)

    def require_routes(self) -> None:
        """Raise unless every layer is reached, or has been heard in the user's own loop."""
        heard = self.listener is not None and self.listener.was_heard()
        if self.unreached and not heard and not self.proof.covers_the_rest():
            self._raise_with_remedies(self.unreached)

    def begin_step(self, raw: Any = None) -> None:
        """Observe the step that takes the batch `raw`, or without it the next backward pass."""
        if not self.awaits_a_step or self._step:
            return
        if self.unreached and rehearsal.can_reach(self.embedder, self.settings, raw):
            # The route takes training's batch, so the fault lies with the held-out one.
            self.require_routes()
        graphs = self._sample is not None and is_graph(self._sample.views[0])
        self._step = FirstStep(self.embedder, self.settings, raw, graphs=graphs)

    def require_layers(self) -> None:
        """Before the step changes a weight, raise if it has not run what names could not find."""
        if self._step and self.unreached:
            try:
                found = self._step.find_layers(self._step.observer.stop(), self._layers())
            except SetupError as error:
                self.unreached, found = error, {}
            if found.keys() != self.settings.layers.keys():
                self.require_routes()

    def end_step(self) -> None:
        """Remove the taps, and settle the routes if they saw a backward pass."""
        step, self._step = self._step, None
        if step is None:
            return
        step.observer.stop()
        seen = all(self.runtime.peers.everyone(lambda: step.observer.reached_backward))
        if not seen or self._sample is None:
            return
        self.awaits_a_step = False
        sample = self._sample.to(self.runtime.device)
        before, second_view = self._rows_of(sample), self.embedder.second_view
        lesson = step.conclude(self._layers(), sample.views[0])
        self.proof.verdicts, self._trains_on_twins = lesson.verdicts, lesson.twice
        self._trained_rows = lesson.rows
        self._rehearse(self._with_layout(lesson.layout) if lesson.layout else sample)
        self._listen()
        after = {} if lesson.layout else self._rows_of(sample)
        same = after.keys() == before.keys() and all(
            distance(after[n], before[n]) <= 1 for n in after
        )
        same = same and second_view == self.embedder.second_view
        self.rerouted = not all(self.runtime.peers.everyone(lambda: same))

    def announce(self) -> None:
        """Say what is measured, if that has changed."""
        if self.source is None or (self.unreached and self.awaits_a_step):
            return
        layers, samples = self._layers(), str(self.source)
        if self.listener and isinstance(self.source, LoaderSource):
            how = ", taken from its own step instead if that runs the layers"
            samples = f"up to {self.source.budget} samples of {self.source.name}"
            samples += how * self.listener.listens
        parts = [self.proof.describe(layer) for layer in layers.values()]
        line = "; ".join([*parts, self._views, samples, *self._expected_share()]) + "."
        if line != self._announced and self.runtime.peers.rank == 0:
            say(line)
        self._announced = line

    def capture(self) -> Captured:
        """Each reachable layer's rows on this rank."""
        if self.listener:
            return self.listener.result()
        if self.unreached and not self.proof.covers_the_rest():
            raise self.unreached
        if self.source is None:
            return {}
        return run_pass(self.embedder, self.source)

    def release(self) -> None:
        """Take every tap off the model."""
        step, self._step = self._step, None
        if step:
            step.observer.stop()
        self.proof.pause()

    def _expected_share(self) -> list[str]:
        trained = self._trained_rows * self.batches_per_check
        samples = self.source and (self.source.samples or self.settings.max_samples)
        if not (samples and 0 < trained < math.inf) or (self.listener and self.listener.listens):
            return []
        share = 100 * samples * self.passes / (_FORWARDS_IN_A_STEP * trained)
        return [f"its forward passes add about {float(f'{share:.2g}'):g}% to training"]

    def _choices(self) -> dict[str, list[Layer]]:
        known = {name: verdict.layer for name, verdict in self.proof.verdicts.items()}
        return rehearsal.choices(self.settings, self.embedder.modules, known)

    def _layers(self) -> dict[str, Layer]:
        """Those that are reached, and the likeliest for the other names."""
        layers: dict[str, Layer] = {}
        with suppress(SetupError):
            layers = {name: choices[0] for name, choices in self._choices().items()}
        return layers | {name: each.layer for name, each in self.embedder.reached.items()}

    def _rehearse(self, batch: Batch) -> None:
        embedder, peers = self.embedder, self.runtime.peers

        def has_twins() -> bool:
            return are_equal(*batch.views) if len(batch.views) > 1 else self._trains_on_twins

        twins = all(peers.everyone(has_twins))

        def attempt() -> SetupError | None:
            with embedder.isolated():
                error = rehearsal.plan(embedder, self._choices, batch)
                self._views = rehearsal.rehearse(embedder, batch, self.settings, twins=twins)
                self.proof.compare(batch.views[0])
            return error

        self.unreached = rehearsal.agreed_error(embedder, peers.each(attempt))
        self.proof.agree()

    def _rows_of(self, sample: Batch) -> Embedded:
        with self.embedder.isolated():
            return self.embedder.embed(Batch(sample.views[:1]))[0]

    def _may_listen(self) -> bool:
        settings, sample = self.settings, self._sample
        if self._shared_batches is None or sample is None or not self._layers():
            return False
        one_view = not any(self.runtime.peers.everyone(lambda: len(sample.views) > 1))
        # A tap would make a compiled model recompile.
        own_pass = settings.forward or settings.augment or settings.pair
        by_dropout = self.embedder.second_view == "dropout"
        return one_view and not (own_pass or by_dropout or self.embedder.is_compiled())

    def _listen(self) -> None:
        self.listener = None
        if self._shared_batches is not None and isinstance(self.source, LoaderSource):
            self.listener = Listener(
                self.embedder,
                list(self._layers().values()),
                self.source,
                self._shared_batches,
                listens=self._may_listen(),
                unreachable=None if self.proof.covers_the_rest() else self.unreached,
            )

    def _with_layout(self, layout: list[Place]) -> Batch:
        """The first batch, read as training's was if it has that part too."""
        assert self._tried is not None
        reader, before = self._tried.reader, self._tried.reader.layout
        reader.layout = layout
        with suppress(SetupError):
            batch = rehearsal.first_batch(self._tried, self.embedder)
            self._sample = batch.take(slice(_SAMPLE_ROWS)).on_host()
            if self.runtime.peers.rank == 0:
                say(f"Training gives the layer {layout[0]}, so that is the view.")
            return batch
        reader.layout = before
        return rehearsal.first_batch(self._tried, self.embedder)

    def _raise_with_remedies(self, error: SetupError) -> NoReturn:
        self.release()
        advice = remedies.for_error(error, self.embedder, self.settings, self._tried, self._sample)
        raise SetupError(f"{error}{advice}") from error.__cause__
