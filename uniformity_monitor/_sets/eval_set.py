"""The one interface to whatever samples a check measures."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from uniformity_monitor._core.errors import without_frames
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.batch import Batch, Reader
from uniformity_monitor._embed.accumulator import LayerStatistics
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._embed.passes import OnBatch, RunningStatistics, run_pass
from uniformity_monitor._embed.plan import FIRST, Plan, restricted_to
from uniformity_monitor._torch.runtime import Runtime


@dataclass(frozen=True)
class SetResult:
    """The result of embedding one set for a check, on this rank."""

    statistics: LayerStatistics = field(default_factory=dict)
    skipped: int = 0
    """The number of batches that could not be used."""
    varies: bool = False
    """Whether the samples differed from those of the last pass, though they should not."""
    agreement: Mapping[str, bool | None] | None = None
    """If the user's own loop gave the embeddings, whether each layer's route gives the same."""
    error: Exception | None = None


@dataclass(frozen=True)
class NextCheck:
    """How far away the next check is, as a training batch begins."""

    batches_left: float
    """The batches until the check, counting this one. Training's inputs are kept only near one."""
    may_come_early: bool = False
    """Whether it may come sooner, as in an epoch of unknown length."""


class EvalSet(ABC):
    """A set of samples that each check embeds. Its `str` tells the user which they are.

    A kind of set supplies batches, and overrides the `on_` methods that it needs.
    """

    is_training_data = False
    """Whether the samples are training data, in which case the keys end in `_train`."""
    is_required = True
    """Whether to raise if the set cannot be measured. Otherwise it is left out with a note."""
    follows_evaluation = False
    """Whether checks are made when the user's own evaluation runs."""
    evaluated_rows = 0.0
    """How many samples the user's own evaluation runs at once, which may be infinite."""

    def __init__(
        self, label: str, budget: int, reader: Reader, runtime: Runtime, name: str = ""
    ) -> None:
        """Messages call the set `label`. `name` is its key if the user gave a dict of sets.

        `budget` is the most samples in a check, over all ranks.
        """
        self.label, self.name, self.budget, self.reader = label, name, budget, reader
        self._runtime, self._peers = runtime, runtime.peers
        self._early_result: SetResult | None = None

    # Batches

    @property
    @abstractmethod
    def samples(self) -> int | None:
        """The approximate number of samples that this rank will give, if it is known."""

    @abstractmethod
    def first_raw_batch(self, most_rows: int | None) -> Any:
        """Return this rank's first batch as the loader gives it, or None if it has none."""

    @abstractmethod
    def first_batch(self, most_rows: int | None) -> Batch | None:
        """Return a batch to try the model on, or None on an empty rank. Call on every rank."""

    @abstractmethod
    def batches(self, most_rows: int | None) -> Generator[Batch, None, None]:
        """Yield this rank's share. A set that forms its own batches keeps them to `most_rows`."""

    def for_baseline(self, most_rows: int | None) -> "EvalSet | None":
        """Return a set like this one that can be read before training. Call on every rank."""
        return self

    def is_ready(self) -> bool:
        """Return whether there are samples to embed now. Call on every rank."""
        return True

    # Embeddings

    def embed(
        self,
        embedder: Embedder,
        *,
        statistics: RunningStatistics | None = None,
        on_batch: OnBatch | None = None,
        alone: bool = False,
    ) -> SetResult:
        """Run the model over the set, and return any error as part of the result.

        `run_pass` describes `statistics` and `on_batch`. Call on every rank, unless `alone` is set.
        """
        if not embedder.routed:
            return SetResult()
        limit, peers = embedder.runner.limit, Peers() if alone else self._peers
        try:
            for attempt in limit.attempts(peers):
                with attempt:
                    captured, skipped = run_pass(
                        embedder,
                        self.batches(limit.rows),
                        peers,
                        total=self.samples,
                        statistics=statistics,
                        on_batch=on_batch,
                    )
            return self._result_of_pass(captured, skipped)
        except Exception as error:
            failure = without_frames(error)
        requested = embedder.runner.settings.layers
        if embedder.routed.keys() <= requested.keys():
            return SetResult(error=failure)
        # A further layer may be the cause, and must not cost the others their check.
        fewer = replace(embedder, routed=restricted_to(embedder.routed, requested))
        return self.embed(fewer, statistics=statistics, on_batch=on_batch, alone=alone)

    def take_early_result(self) -> SetResult | None:
        """Return what was embedded during an evaluation, if anything. Call on every rank."""
        result, self._early_result = self._early_result, None
        return result

    @property
    def is_passive(self) -> bool:
        """Whether the user's own loop runs the model, so that a layer needs no route."""
        return False

    def has_seen_every_layer(self) -> bool:
        """Return whether the user's own loop has run every layer. Call on every rank."""
        return False

    def _result_of_pass(self, captured: LayerStatistics, skipped: int) -> SetResult:
        return SetResult(captured, skipped)

    # Events

    def on_new_plan(self, plan: Plan, embedder: Embedder) -> None:  # noqa: B027
        """Called on every rank when a plan takes effect."""

    def on_train_batch(self, raw: Any, next_check: NextCheck) -> None:  # noqa: B027
        """Called before each training batch, once the plan is settled."""

    def on_evaluation_start(self, embedder: Embedder) -> None:
        """Called on every rank before an evaluation that ends in a check."""
        # During the evaluation, another callback may swap in averaged weights.
        self._early_result = self.embed(embedder)

    def on_evaluation_end(self) -> None:
        """Called after each evaluation, whether or not it ended in a check."""
        self._early_result = None

    def on_check_end(self) -> None:  # noqa: B027
        """Called when a check has its embeddings, to drop what was kept for it."""

    def close(self) -> None:
        """Stop any workers, and remove any hooks."""
        self.on_evaluation_end()
        self.on_check_end()


Sets = Mapping[str, EvalSet]
"""A monitor's sets: the first under the key `FIRST`, and the others under their names."""


def as_sets(sets: Sequence[EvalSet]) -> Sets:
    """Return the sets by key. Any of several may lack groups, and all but the first, labels."""
    first, *further = sets
    if further:
        first.reader.allow_missing("groups")
    for each in further:
        each.reader.allow_missing("groups", "labels")
    return {FIRST: first, **{each.name: each for each in further}}
