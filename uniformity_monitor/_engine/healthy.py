"""The checkpoint of the last check that left no alert open."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from uniformity_monitor._base.console import Faults
from uniformity_monitor._engine.record import Record

_SAVING = "Saving the healthy checkpoint"


class Store(Protocol):
    """A framework's way to keep one checkpoint. All ranks call its methods together."""

    @property
    def path(self) -> str: ...

    @property
    def optimisers(self) -> Sequence[Any]: ...

    def save(self) -> None: ...

    def remove(self) -> None: ...


class HealthyCheckpoint:
    """Without a store, none is kept."""

    def __init__(self, store: Store | None, record: Record, faults: Faults) -> None:
        self._store, self._record, self._faults = store, record, faults
        self._due: tuple[int, int] | None = None

    @property
    def is_kept(self) -> bool:
        return self._store is not None

    @property
    def is_due(self) -> bool:
        return self._due is not None

    def note(self, when: tuple[int, int] | None) -> None:
        """The epoch and step of weights that are healthy, or None after a check that was not."""
        self._due = when if self._store else None

    def save(self, step: int) -> None:
        """If the weights are still those that were noted."""
        due, self._due, record = self._due, None, self._record
        if self._store is None or due is None or due[1] != step:
            return
        earlier = record.healthy_checkpoint
        with self._faults.contained(_SAVING):
            # First, since the checkpoint holds the record.
            record.healthy_checkpoint = *due, self._store.path
            try:
                with _kept_fresh(self._store.optimisers):
                    self._store.save()
            except Exception:
                record.healthy_checkpoint = earlier
                raise

    def withdraw_the_first(self) -> None:
        """The first weights are saved before they can be measured, and may turn out to be bad."""
        saved = self._record.healthy_checkpoint
        if self._store and saved and saved[1] == 0:
            self._record.healthy_checkpoint = None
            with self._faults.contained(_SAVING):
                self._store.remove()


@contextmanager
def _kept_fresh(optimisers: Sequence[Any]) -> Iterator[None]:
    """To save a sharded optimiser that has no state yet, torch has it take an empty step."""
    fresh = [each for each in optimisers if getattr(each, "state", None) == {}]
    try:
        yield
    finally:
        for optimiser in fresh:
            optimiser.state.clear()
