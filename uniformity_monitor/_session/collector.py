"""Gives each check its rows: which layers, on which batches, and by which routes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from uniformity_monitor._core.console import say
from uniformity_monitor._core.errors import (
    SetupError,
    UnclearViewsError,
    UnsettledError,
    is_out_of_memory,
    without_frames,
)
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.sources import LoaderSource, Source, TrainingSource
from uniformity_monitor._data.views import are_equal, count_rows
from uniformity_monitor._embed.embedder import Embedded, Embedder
from uniformity_monitor._embed.intake import Captured
from uniformity_monitor._embed.memory import limit_rows, within_memory
from uniformity_monitor._embed.overhearer import Overhearer
from uniformity_monitor._embed.passes import run_pass
from uniformity_monitor._embed.training_rows import TrainingRows
from uniformity_monitor._embed.validation_rows import ValidationRows
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._locate.other_passes import rows_at_once
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._session import rehearsal, remedies, routing
from uniformity_monitor._session.further_sets import FurtherSets
from uniformity_monitor._session.held_out import FIRST, Sets, loader_source
from uniformity_monitor._session.settings import Settings
from uniformity_monitor._session.trust import Trust
from uniformity_monitor._torch.runtime import Runtime

_SAMPLE_ROWS = 16
_FEWEST_AT_ONCE = 2
_FORWARDS_IN_A_STEP = 3
"""A backward pass costs about two."""


@dataclass(frozen=True)
class Outlook:
    """How far off the next check is, as a step begins."""

    batches: float
    may_come_early: bool
    calls: float
    """The passes that training makes until the step ends."""


class Collector:
    """Every rank makes the same calls in the same order. The Lifecycle says when."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        runtime: Runtime,
        step_routes: StepRoutes | None = None,
    ) -> None:
        """`step_routes` is what an earlier fit showed."""
        self.settings, self.runtime = settings, runtime
        augment = settings.augment if callable(settings.augment) else None
        self.embedder = Embedder(
            model, settings.pool, settings.forward, augment, runtime, settings.pair
        )
        self.trust = Trust(self.embedder, settings, step_routes or StepRoutes())
        self.source: Source | None = None
        self.further = FurtherSets()
        self.shared_batches: float | None = None
        """How many of the source's batches the user's own loop runs too, if it does."""
        self.validation: ValidationRows | None = None
        self.training = TrainingRows(self.embedder, settings.max_samples)
        self.unreached: SetupError | None = None
        """Why a layer has no route."""
        self.failure: Exception | None = None
        """Why nothing can be measured, if setting up has failed in another way."""
        self.samples_in_a_batch = 0
        """Of training's, if one has been seen."""
        self._rows_in_a_batch = 0
        self._trained_rows = 0
        """The most that training has run at once, if a step has been seen."""
        self._no_memory: Exception | None = None
        """Why there are no routes, if not even the smallest batch could be tried."""
        self.sample: Batch | None = None
        """A few rows of the first batch, on the host."""
        self._rehearsal_loop = Overhearer(lambda *_: None)
        self._views = self._announced = ""

    @property
    def passes(self) -> int:
        """How often a check runs the model on each sample."""
        if callable(self.settings.augment) or self.embedder.second_view == "dropout":
            return 3
        if self.sample is None or self.embedder.second_view != "given":
            return 1
        return len(self.sample.views) + len(self.sample.rivals)

    @property
    def listens(self) -> bool:
        """Whether a check's rows are taken from the user's validation loop."""
        return self.validation is not None and self.validation.listens

    def loader_source(self, loader: Any, name: str) -> LoaderSource:
        return loader_source(loader, name, self.embedder, self.settings)

    def use(self, sets: Sets, shared_batches: float | None) -> None:
        self.close()
        self.source, self.further = sets.first, FurtherSets(sets, strict=self.settings.strict)
        self.shared_batches = shared_batches
        self._limit_rows()

    def learn(self, tape: Tape) -> None:
        """A collective: study a training step."""
        embedder, source = self.embedder, self.source
        assert source is not None
        views = routing.step_views(tape, embedder, self.settings)
        self._trained_rows = max(self.runtime.peers.everyone(lambda: rows_at_once(tape, views)))
        self._limit_rows()

        def study() -> StepRoutes:
            batches = routing.batches_for(tape, source, embedder, self.settings)
            return routing.study(tape, batches, embedder, self.settings.layers)

        step_routes = self.trust.step_routes = within_memory(study, embedder, source)
        if views:
            self.samples_in_a_batch = count_rows(views[0])
            passes = len(step_routes.layout) if step_routes.layout else len(views)
            self._rows_in_a_batch = self.samples_in_a_batch * max(passes, 1 + step_routes.has_twins)

    def find_routes(self) -> None:
        """A collective: run the layers on the first batch. What a step could mend is not raised."""
        assert self.source is not None
        self.failure = None
        try:
            within_memory(self._find_routes, self.embedder, self.source)
            self.further.rehearse(self.trust.step_routes.layout, self.embedder, self.settings)
            self._no_memory = None
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.embedder.reached, self.unreached, self._no_memory = {}, None, error

    def _find_routes(self) -> None:
        self.embedder.reached, self.validation = {}, None
        try:
            batch = self._first_batch()
        except UnclearViewsError as error:
            self.unreached = error
            return
        self.sample = batch.take(slice(_SAMPLE_ROWS)).on_host()
        self._rehearse(batch)
        has_pairs = self.runtime.peers.any_of(len(batch.views) > 1)
        if self.shared_batches is not None and isinstance(self.source, LoaderSource):
            self.validation = ValidationRows(
                self.embedder,
                list(self._layers().values()),
                self.source,
                self.shared_batches,
                listens=not has_pairs and self._can_listen(),
                unreachable=None if self.trust.training_covers_the_rest() else self.unreached,
            )

    def require_routes(self) -> None:
        """A collective: raise unless each layer is reached, or can be heard in the user's loops."""
        own = len(self._rehearsal_loop.calls) == len(self.settings.layers)
        own = own or (self.validation is not None and self.validation.has_heard)
        was_heard = self.runtime.peers.any_of(own)
        is_heard = (was_heard and self.listens) or self.trust.training_covers_the_rest()
        if self.unreached and not is_heard:
            raise self.unreached

    @contextmanager
    def suggesting_remedies(self, tape: Tape | None) -> Iterator[None]:
        """Add to a mistake in the set-up the fixes that have been tried."""
        try:
            yield
        except SetupError as error:
            assert self.source is not None
            given = self.embedder, self.settings, self.source
            if tape:
                advice = remedies.after_a_step(error, tape, *given)
            else:
                advice = remedies.without_a_step(error, *given)
            raise error.reworded(f"{error}{advice}") from error.__cause__

    def give_up(self, error: Exception) -> None:
        """Lose each check to this error, until routes are found."""
        self.embedder.reached, self.validation = {}, None
        self.failure = without_frames(error)

    def sample_rows(self) -> Embedded:
        """What the routes give on a few samples, to tell whether they have changed."""
        rows: Embedded = {}
        with suppress(Exception), self.embedder.isolated():
            if self.sample is not None:
                rows = self.embedder.embed(Batch(self.sample.to(self.runtime.device).views[:1]))[0]
        return rows

    def note_layers_that_run(self) -> None:
        """Until `release`. A layer that only the validation loop can run is no mistake."""
        self.embedder.refresh()
        if not self.embedder.is_compiled():
            self._rehearsal_loop.listen(self.embedder.modules, list(self._layers().values()), 0)

    def keep_for_the_check(self, batch: Any, outlook: Outlook) -> None:
        """What the next check needs of this step: its batch, or its unverified layers' outputs."""
        left, early = outlook.batches, outlook.may_come_early
        if isinstance(self.source, TrainingSource) and batch is not None:
            self.source.offer(batch, left - 1, may_come_early=early)
        share = self.runtime.peers.share(self.settings.max_samples)
        # Two batches to spare, since the last may be short.
        is_near = early or (left - 2) * max(self.samples_in_a_batch, 1) <= share
        unverified = [self.trust.step_routes.located[name] for name in self.trust.unverified()]
        if unverified and (is_near or self.validation):
            self.training.listen(unverified, outlook.calls)

    def capture(self) -> dict[str, Captured]:
        """For each set, each reachable layer's rows on this rank."""
        if self.failure:
            raise self.failure
        if self._no_memory:
            self.find_routes()
            self.validation = None
        if self._no_memory:
            raise self._no_memory
        if self.validation:
            return {FIRST: self.validation.result()}
        if self.unreached and not self.trust.training_covers_the_rest():
            with self.suggesting_remedies(None):
                raise self.unreached
        first = run_pass(self.embedder, self.source) if self.source else {}
        return {FIRST: first, **self.further.capture(self.embedder)}

    def announce(self, batches_per_check: float) -> None:
        """Say what is measured, if that has changed."""
        if self.source is None:
            return
        samples = str(self.source)
        if self.validation and isinstance(self.source, LoaderSource):
            samples = f"up to {self.source.budget} samples of {self.source.name}"
        if self.listens:
            samples += ", taken from its own step instead if that runs the layers"
        if self._no_memory:
            samples += "; the model ran out of memory on them, so there is no baseline"
        parts = [*map(self.trust.describe, self._layers().values()), self._views, samples]
        parts += self.further.in_words()
        parts += [
            f"{name} is its first {self.embedder.narrowest} columns"
            for name in self.embedder.narrowed().values()
        ]
        line = "; ".join(filter(None, [*parts, self._expected_share(batches_per_check)])) + "."
        if line != self._announced and self.runtime.peers.rank == 0:
            say(line)
        self._announced = line

    def release(self) -> None:
        """Take the taps for overhearing off the model."""
        self.training.pause()
        self._rehearsal_loop.pause()

    def close(self) -> None:
        self.further.close()
        if self.source:
            self.source.close()

    def _limit_rows(self) -> None:
        """What fits in training or in the user's own evaluation fits in a check."""
        assert self.source is not None
        rows = max(self._trained_rows, self.source.evaluated_rows, _FEWEST_AT_ONCE)
        is_known = self._trained_rows and rows < math.inf
        limit_rows(self.embedder, self.source, int(rows) if is_known else None)

    def _first_batch(self) -> Batch:
        assert self.source is not None
        layout, before = self.trust.step_routes.layout, self.source.reader.layout
        batch = routing.first_batch_like(layout, self.source, self.embedder)
        if (
            layout
            and before != layout == self.source.reader.layout
            and self.runtime.peers.rank == 0
        ):
            say(f"Training gives the layer {layout[0]}, so that is the view.")
        return batch

    def _rehearse(self, batch: Batch) -> None:
        embedder, peers, step_routes = self.embedder, self.runtime.peers, self.trust.step_routes
        own = are_equal(*batch.views) if len(batch.views) > 1 else step_routes.has_twins
        has_twins = peers.all_of(own)
        if peers.size > 1:
            embedder.spare = batch.on_host()

        def attempt() -> SetupError | None:
            with embedder.isolated():
                view = batch.views[0]
                embedder.reached, error = routing.reach_all(
                    embedder, self.settings, step_routes, view
                )
                try:
                    self._views = rehearsal.rehearse(
                        embedder, batch, self.settings, twins=has_twins
                    )
                except UnsettledError as unsettled:
                    embedder.reached, error = {}, unsettled
            return error

        self.unreached = routing.agreed_error(embedder, peers.each(attempt))
        self.trust.hold_to(batch.views[0])

    def _layers(self) -> dict[str, Layer]:
        """Those that are reached, and the likeliest for the other names."""
        layers, modules = {}, self.embedder.modules
        for name, path in self.settings.layers.items():
            with suppress(SetupError):
                layers[name] = routing.candidates(name, path, modules, self.trust.step_routes)[0]
        return layers | {name: each.layer for name, each in self.embedder.reached.items()}

    def _can_listen(self) -> bool:
        """Whether a loop over the same batches could give all that a check needs."""
        settings, embedder, layers = self.settings, self.embedder, self._layers().values()
        by_dropout = embedder.second_view == "dropout"
        needs_own_pass = settings.forward or settings.augment or settings.pair or by_dropout
        are_outputs = len(layers) == len(settings.layers) and not any(e.is_derived for e in layers)
        # A tap would make a compiled model recompile.
        return are_outputs and not (needs_own_pass or embedder.is_compiled())

    def _expected_share(self, batches_per_check: float) -> str:
        trained = self._rows_in_a_batch * batches_per_check
        samples = self.source and (self.source.samples or self.settings.max_samples)
        if self.listens or not (samples and 0 < trained < math.inf):
            return ""
        share = (
            100 * (samples + self.further.samples()) * self.passes / (_FORWARDS_IN_A_STEP * trained)
        )
        return f"its forward passes add about {float(f'{share:.2g}'):g}% to training"
