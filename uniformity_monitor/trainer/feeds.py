"""The three sources of a check under Lightning: held-out, validation and training batches."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from uniformity_monitor.capture.collect import Captured, nothing_yet
from uniformity_monitor.capture.isolation import preserved_rng
from uniformity_monitor.capture.listener import Listener, is_compiled
from uniformity_monitor.capture.sources import RecentBatches
from uniformity_monitor.capture.views import count_rows
from uniformity_monitor.errors import SetupError
from uniformity_monitor.probe import Probe


class Feed:
    """Hears of the Trainer's batches, and gives this rank's embeddings when a check is due.

    Building one tries the model on a batch. The other hooks never raise: a fault is kept for
    `capture`, where all ranks learn of it together.
    """

    description: str
    suffix = ""
    unreachable: SetupError | None = None
    """Why the monitor cannot run the layers itself, and so depends on listening."""

    def require_heard(self) -> None: ...

    def evaluation_start(self) -> None: ...

    def evaluation_batch_start(self, batch: Any) -> None: ...

    def evaluation_batch_end(self) -> None: ...

    def forget(self) -> None:
        """Drop what was gathered for a check that will not be made."""

    def has_batches(self) -> bool:
        return True

    def capture(self) -> dict[str, Captured]:
        raise NotImplementedError


class HeldOutFeed(Feed):
    """The monitor's own pass over a loader."""

    def __init__(self, probe: Probe, batches: Any, what: str) -> None:
        self._probe = probe
        self._source, views = probe.open(batches, what)
        self.description = f"{probe.plan(views)}; {self._source} of {what.rstrip('=')}"
        self._early: dict[str, Captured] | Exception | None = None

    def evaluation_start(self) -> None:
        """Run before validation, where another callback may swap in averaged weights."""
        try:
            self._early = self._probe.run(self._source)
        except Exception as error:
            self._early = error

    def forget(self) -> None:
        self._early = None

    def capture(self) -> dict[str, Captured]:
        early, self._early = self._early, None
        if isinstance(early, Exception):
            raise early
        return early or self._probe.run(self._source)


class EvaluationFeed(Feed):
    """Listens to the validation or test loop, and runs the layers itself if that loop does not."""

    def __init__(self, probe: Probe, loader: Any, n_batches: float, what: str) -> None:
        self._probe = probe
        self.loader = loader
        self._source, views = probe.open(loader, what)
        self._total = _samples_run(loader, n_batches, probe.runtime.peers.size)
        self._is_split = self._source.splits_itself or _has_distributed_sampler(loader)
        self._listener: Listener | None = None
        self._outcome: dict[str, Captured] | Exception | None = None
        self._rows_heard = False
        self._batches = 0
        try:
            chosen = probe.plan(views)
        except SetupError as error:
            self.unreachable = error
            chosen = "; ".join(f"{layer.name} is {layer}" for layer in probe.embedder.layers)
            chosen += "; 1 view, so no alignment"
        settings = probe.settings
        one_view = not any(probe.runtime.peers.everyone(lambda: len(views or ()) > 1))
        plain = one_view and not (settings.forward or settings.augment)
        self._listens = plain and not is_compiled(probe.model)
        if self.unreachable and not self._listens:
            raise self.unreachable
        self.description = f"{chosen}; up to {settings.max_samples} samples of {what}"
        if self._listens:
            self.description += ", taken from its own step instead if that runs the layers"

    def require_heard(self) -> None:
        if self.unreachable and not any(self._probe.runtime.peers.everyone(self._has_heard)):
            raise self.unreachable

    def evaluation_start(self) -> None:
        probe = self._probe
        probe.embedder.refresh()
        self._outcome = None
        self._batches = 0
        self._listener = Listener(
            probe.embedder,
            probe.runtime.peers,
            total=self._total,
            budget=probe.settings.max_samples,
            split=self._is_split,
        )

    def evaluation_batch_start(self, batch: Any) -> None:
        if self._listens and self._listener and self._outcome is None:
            try:
                with preserved_rng(self._probe.runtime.device):
                    self._listener.before_batch(count_rows(self._probe.split(batch)[0]))
            except Exception as error:
                self._outcome = error

    def evaluation_batch_end(self) -> None:
        if self._listener is None or self._outcome is not None:
            return
        try:
            # A second call may be another view, and the order of calls does not tell which.
            once = self.unreachable is None
            if self._listens and self._listener.after_batch(exactly_once=once):
                self._rows_heard = True
            elif self.unreachable:
                self._outcome = self.unreachable
            elif self._batches and self._probe.runtime.peers.size > 1:
                self._listens = False
                self._outcome = RuntimeError("The layers ran on some batches but not on others.")
            else:
                # Here and not at the end, where averaged weights may have been swapped out.
                self._listens = False
                self._outcome = self._probe.run(self._source, together=self._source.on_every_rank)
        except Exception as error:
            self._outcome = error
        self._batches += 1

    def forget(self) -> None:
        if self._listener:
            self._listener.detach()
        self._outcome = self._listener = None

    def capture(self) -> dict[str, Captured]:
        outcome, listener = self._outcome, self._listener
        self.forget()
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is None and listener is not None:
            return listener.captured
        return outcome or nothing_yet(self._probe.embedder, self._probe.runtime.peers)

    def _has_heard(self) -> bool:
        return self._rows_heard


class TrainingFeed(Feed):
    """The last training batches before a check, run again in eval mode."""

    suffix = "_train"

    def __init__(self, probe: Probe, batch: Any) -> None:
        self._probe = probe
        self._recent = RecentBatches(probe.settings.max_samples, probe.runtime)
        self._fault: Exception | None = None
        views: list[list[Any]] = []
        with preserved_rng(probe.runtime.device):
            probe.runtime.peers.everyone(lambda: views.append(probe.split(batch)))
        self._batch_size = max(count_rows(views[0][0]), 1)
        self.description = (
            f"{probe.plan(views[0])}; up to {probe.settings.max_samples} samples of the last "
            "training batches, logged under _train keys. Set held_out= for held-out values"
        )

    def training_batch(self, batch: Any, batches_to_check: float) -> None:
        # One more than the budget needs, since the last batch may be short.
        if batches_to_check > math.ceil(self._recent.budget / self._batch_size):
            return
        try:
            with preserved_rng(self._probe.runtime.device):
                self._recent.remember(self._probe.split(batch))
        except Exception as error:
            self._fault = error

    def has_batches(self) -> bool:
        return any(self._probe.runtime.peers.everyone(lambda: bool(self._recent.samples)))

    def capture(self) -> dict[str, Captured]:
        recent, fault = self._recent, self._fault
        self._recent = RecentBatches(self._probe.settings.max_samples, self._probe.runtime)
        self._fault = None
        # Under FSDP every rank must run the pass, also one that has a fault to report.
        captured = self._probe.run(recent)
        if fault:
            raise fault
        return captured


def _has_distributed_sampler(loader: Any) -> bool:
    owners = loader, getattr(loader, "batch_sampler", None)
    return any(isinstance(getattr(o, "sampler", None), DistributedSampler) for o in owners)


def _samples_run(loader: Any, n_batches: float, ranks: int) -> int | None:
    """How many distinct samples the loop will run over all ranks, if that is known."""
    if (
        not isinstance(loader, DataLoader)
        or isinstance(loader.dataset, IterableDataset)
        or not (loader.batch_size and isinstance(loader.sampler, Sized))
    ):
        return None
    if isinstance(loader.sampler, DistributedSampler):
        return int(min(len(loader.sampler.dataset), n_batches * loader.batch_size * ranks))  # type: ignore[arg-type]
    return int(min(len(loader.sampler), n_batches * loader.batch_size))
