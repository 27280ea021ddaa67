"""A set whose embeddings are read from the user's own validation loop, at no extra cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from uniformity_monitor._core.errors import without_frames
from uniformity_monitor._data import loaders
from uniformity_monitor._data.batch import Reader
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._embed.listener import LayerListener
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._sets.eval_set import SetResult
from uniformity_monitor._sets.loader_set import LoaderSet
from uniformity_monitor._sets.validation_loop import ValidationLoop
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch.runtime import Runtime


class ValidationSet(LoaderSet):
    """Captures outputs in a loop over the same loader, or makes its own pass if it has to.

    The adapter calls `on_batch_start` and `on_batch_end` around each batch of that loop.
    """

    follows_evaluation = True

    def __init__(
        self, loader: Any, label: str, n_batches: float, settings: Settings, runtime: Runtime
    ) -> None:
        """The user's loop runs `n_batches` of the loader's batches."""
        super().__init__(loader, label, settings.max_samples, Reader.of(settings), runtime)
        self._n_batches = n_batches
        self._plan: Plan | None = None
        self._embedder: Embedder | None = None
        self._positions: list[int] = []
        self._listens = self._is_running = self._has_captured = False
        self._loop: ValidationLoop | None = None
        self._agreement: dict[str, bool | None] = {}
        self._sanity_check = LayerListener(lambda *_: None)

    def __str__(self) -> str:
        if not self._has_a_sample:
            return super().__str__()
        passive = ", taken from its own step instead if that runs the layers" * self._listens
        return f"up to {self.budget} samples of {self.label}{passive}"

    @property
    def is_passive(self) -> bool:
        return self._listens

    def has_seen_every_layer(self) -> bool:
        has_run = (
            self._plan and self._sanity_check.calls.keys() >= self._plan.settings.layers.keys()
        )
        has_seen = self._peers.any_of(self._has_captured or bool(has_run))
        return has_seen and self._listens

    def on_new_plan(self, plan: Plan, embedder: Embedder) -> None:
        self._plan, self._embedder = plan, embedder
        self._has_captured, self._agreement = False, {}
        self._listens = False
        if self._has_a_sample and plan.sample:
            has_pairs = self._peers.any_of(len(plan.sample.views) > 1)
            self._listens = not has_pairs and _loop_can_supply(plan, embedder)
            self._positions = self._chosen_positions()

    def on_sanity_check_start(self) -> None:
        """Record which layers the loop runs, since those layers need no route."""
        if self._plan and self._embedder and not (runner := self._embedder.runner).is_compiled:
            runner.refresh_modules()
            self._sanity_check.listen(runner.modules, list(self._plan.layers.values()), calls=0)

    def on_evaluation_start(self, embedder: Embedder) -> None:
        if not (self._plan and self._has_a_sample):
            super().on_evaluation_start(embedder)
            return
        embedder.runner.refresh_modules()
        layers = list(self._plan.layers.values())
        compares = not self._agreement
        self._loop = ValidationLoop(embedder, layers, self.reader, self._positions, compares)
        self._is_running, self._early_result = True, None

    def on_batch_start(self, raw: Any) -> None:
        if self._loop and self._is_running and self._listens:
            with self._keeping_errors():
                self._loop.before_batch(raw)

    def on_batch_end(self) -> None:
        plan, embedder = self._plan, self._embedder
        if not (plan and embedder and self._loop and self._is_running):
            return
        with self._keeping_errors():
            if self._listens and self._loop.after_batch():
                self._has_captured |= self._loop.seen > 0
                if not self._agreement:
                    self._agreement = self._loop.agreement(can_run=self._is_on_every_rank)
                return
            self._is_running = False
            if plan.missing_route:
                raise plan.missing_route
            was_listening, self._listens, self._agreement = self._listens, False, {}
            # The other ranks may still be listening, and would not join a pass.
            if was_listening and self._has_captured and self._peers.size > 1:
                raise RuntimeError("The layers ran on some batches but not on others.")
            # Embed now, since averaged weights may be swapped out by the end of the loop.
            self._early_result = self.embed(embedder, alone=not self._is_on_every_rank)

    def take_early_result(self) -> SetResult | None:
        if self._loop is None:
            return super().take_early_result()
        if self._is_running:
            with self._keeping_errors():
                self._early_result = self._loop.result()
        result = self._early_result or SetResult()
        self.on_evaluation_end()
        by_rank = self._peers.all_gather(lambda: (self._listens, self._agreement))
        # If one rank cannot go on listening, all must make their own pass at the next check.
        self._listens = all(listens for listens, _ in by_rank)
        self._agreement = by_rank[0][1] if self._listens else {}
        return replace(result, agreement=self._agreement)

    def on_evaluation_end(self) -> None:
        super().on_evaluation_end()
        self._sanity_check.pause()
        if self._loop:
            self._loop.remove_hooks()
        self._loop, self._is_running = None, False

    @property
    def _has_a_sample(self) -> bool:
        """Whether the plan has been able to read a batch of this set."""
        return self._plan is not None and self._plan.sample is not None and not self._plan.error

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Keep an error for the check, where all ranks learn of it together."""
        try:
            yield
        except Exception as error:
            self._is_running, self._early_result = False, SetResult(error=without_frames(error))
            if self._loop:
                self._loop.remove_hooks()

    def _chosen_positions(self) -> list[int]:
        """Return the positions to measure, among the samples that this rank's loop runs.

        They are chosen over all ranks. A distributed sampler's padding lies past the end of the
        data, and so is never chosen.
        """
        peers = self._peers
        total = loaders.count_samples(self.loader, self._n_batches, peers.shards)
        positions = loaders.sample_positions(self.budget if total is None else total, self.budget)
        mine = [position for position in positions if position % peers.shards == peers.shard]
        is_split = self._splits_itself or loaders.has_distributed_sampler(self.loader)
        return [position // peers.shards for position in mine] if is_split else mine


def _loop_can_supply(plan: Plan, embedder: Embedder) -> bool:
    """Return whether a loop over the same batches could give all that a check needs."""
    settings, layers = plan.settings, plan.layers.values()
    makes_copies = embedder.second_view in ("dropout", "augmented")
    needs_own_pass = settings.forward or settings.augment or settings.pair or makes_copies
    has_all = plan.layers.keys() >= settings.layers.keys()
    are_outputs = has_all and not any(layer.is_derived for layer in layers)
    # A hook would make a compiled model compile again.
    return are_outputs and not (needs_own_pass or embedder.runner.is_compiled)
