"""The checkpoint of the best weights that left no alert open, and the way back to it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import fsspec
import torch
from fsspec.core import url_to_fs
from torch import nn

from uniformity_monitor._base.console import Faults
from uniformity_monitor._base.peers import Peers
from uniformity_monitor._engine.record import Record
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_near_the_best, with_its_qualities

Moment = tuple[int | None, int | None]

_SAVING = "Saving the healthy checkpoint"


class Store(Protocol):
    """A framework's way to keep one checkpoint. All ranks call its methods together."""

    @property
    def path(self) -> str: ...

    @property
    def optimisers(self) -> Sequence[Any]: ...

    def save(self) -> None:
        """It replaces the one before only once it is whole."""

    def remove(self) -> None: ...


class HealthyCheckpoint:
    """Without a store, none is kept."""

    def __init__(self, store: Store | None, record: Record, peers: Peers, faults: Faults) -> None:
        self._store, self._record, self._faults = store, record, faults
        self._writes = peers.rank == 0
        self._due: Moment | None = None
        self._reports: Mapping[str, Report] = {}

    @property
    def is_kept(self) -> bool:
        return self._store is not None

    @property
    def is_due(self) -> bool:
        return self._due is not None

    def note(self, when: Moment | None, reports: Mapping[str, Report] | None = None) -> None:
        """The epoch and step of weights that are healthy, or None after a check that was not.

        They are passed over if their `reports` are clearly below those of weights that were kept.
        """
        self._reports, best = reports or {}, self._record.best_kept
        is_near = all(is_near_the_best(r, best.get(key, {})) for key, r in self._reports.items())
        self._due = when if self._store and is_near else None

    def save(self, step: int | None) -> None:
        """If the weights are still those that were noted."""
        due, self._due, record = self._due, None, self._record
        if self._store is None or due is None or due[1] != step:
            return
        earlier, best = record.healthy_checkpoint, record.best_kept
        with self._faults.contained(_SAVING):
            # First, since the checkpoint holds the record.
            record.healthy_checkpoint = *due, (path := self._store.path)
            own = {k: with_its_qualities(best.get(k, {}), r) for k, r in self._reports.items()}
            record.best_kept = best | own
            try:
                with _kept_fresh(self._store.optimisers):
                    self._store.save()
            except Exception:
                record.healthy_checkpoint, record.best_kept = earlier, best
                raise
            if self._writes:
                remove(_note_beside(path))

    def withdraw_the_first(self) -> None:
        """The first weights are saved before they can be measured, and may turn out to be bad."""
        saved = self._record.healthy_checkpoint
        if self._store and saved and saved[1] == 0:
            self._record.healthy_checkpoint = None
            with self._faults.contained(_SAVING):
                self._store.remove()

    def leave_word(self, stop_reason: str) -> None:
        """The checkpoint is older than the stop, so a resumed run learns of it here."""
        if self._writes and (saved := self._record.healthy_checkpoint):
            with self._faults.contained(_SAVING), fsspec.open(_note_beside(saved[2]), "wb") as file:
                file.write(stop_reason.encode())

    def word_left(self) -> str | None:
        saved = self._record.healthy_checkpoint
        if saved:
            with suppress(OSError), fsspec.open(_note_beside(saved[2]), "rb") as file:
                return str(file.read().decode())
        return None


def draft_of(path: str) -> str:
    return f"{path}.partial"


def put_in_place(draft: str, path: str) -> None:
    """A file is replaced at once. A folder cannot be, so the old one is removed last."""
    store, name = url_to_fs(path)
    old = f"{name}.old"
    if store.isdir(name):
        remove(f"{path}.old")
        store.mv(name, old, recursive=True)
    if "://" in path:
        store.mv(url_to_fs(draft)[1], name, recursive=True)
    else:
        os.replace(draft, path)
    remove(f"{path}.old")


def remove(path: str) -> None:
    store, name = url_to_fs(path)
    if store.exists(name):
        store.rm(name, recursive=True)


def load_state_dict_from(model: nn.Module, path: str) -> None:
    """From a file that holds them as `state_dict`. It is this run's own, so it is trusted."""
    store, name = url_to_fs(path)
    if store.isdir(name):
        raise ValueError(f"{path} is a sharded checkpoint. Give it to your Trainer as ckpt_path=.")
    with store.open(name, "rb") as file:
        model.load_state_dict(torch.load(file, "cpu", weights_only=False)["state_dict"])


def _note_beside(path: str) -> str:
    """A name that begins with an underscore is not pushed to the Hugging Face Hub."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f"_{name}.stopped")


@contextmanager
def _kept_fresh(optimisers: Sequence[Any]) -> Iterator[None]:
    """To save a sharded optimiser that has no state yet, torch has it take an empty step."""
    fresh = [each for each in optimisers if getattr(each, "state", None) == {}]
    try:
        yield
    finally:
        for optimiser in fresh:
            optimiser.state.clear()
