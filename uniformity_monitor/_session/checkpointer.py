"""Decide when the healthy checkpoint is saved, and which file it may replace."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Protocol

import fsspec
from torch import nn

from uniformity_monitor._checkpoints import files
from uniformity_monitor._checkpoints.saved import SavedCheckpoint, written_by
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.position import Position
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import to_state
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_near_the_best, updated_best

SAVING = "Saving the healthy checkpoint"


class CheckpointStore(Protocol):
    """A framework's format and place for the healthy checkpoint."""

    @property
    def default_path(self) -> str:
        """The path that a run takes if it is free. Call on every rank."""

    @property
    def optimisers(self) -> Sequence[Any]: ...

    def write(self, draft: str, record: Record) -> str | None:
        """Write a whole checkpoint to the temporary path `draft`, or raise. Call on every rank.

        A store that keeps checkpoints outside any file system returns the name that it has used.
        """

    def move_to_new_name(self, draft: str, default: str) -> str:
        """Move the draft to `default`, or to a numbered version of it, and return that path."""

    @staticmethod
    def read_states(path: str) -> Sequence[Mapping[str, Any]]:
        """Return the state of each monitor in the checkpoint."""

    @property
    def load_weights(self) -> Callable[[nn.Module, str], None]:
        """The function that loads the weights that a checkpoint's check measured."""

    @staticmethod
    def resume_command(path: str | None, learning_rate: float | None) -> str:
        """Return the line that resumes from `path`, or that keeps a checkpoint if there is none."""


class Checkpointer:
    """Saves the healthy checkpoint. Only rank 0 moves files. Call each method on every rank."""

    def __init__(
        self, store: CheckpointStore, peers: Peers, console: Console, *, saves: bool
    ) -> None:
        """Even if `saves` is False, it can find the checkpoint of the run that is resumed."""
        self.saves = saves
        self._store, self._peers, self._console = store, peers, console
        self._token = secrets.token_hex(8)
        self._due: Position | None = None
        self._reports: Mapping[str, Report] = {}

    @property
    def is_due(self) -> bool:
        return self._due is not None

    def find(self, record: Record, resumed_from: str | None) -> SavedCheckpoint | None:
        """Return the checkpoint that a loaded record names, if it can be found.

        It is looked for in the store's folder, and beside the checkpoint that the user resumes.
        """
        if record.healthy_checkpoint is None:
            return record.saved
        token = record.healthy_checkpoint[2]

        def search(default: str) -> SavedCheckpoint | None:
            if record.saved and record.saved.is_intact():
                return record.saved
            folders = [os.path.dirname(path) for path in (default, resumed_from) if path]
            name, baseline = os.path.basename(default), to_state(record)["baseline"]
            places = [os.path.join(folder, name) for folder in dict.fromkeys(folders)]
            paths = [path for place in places for path in files.existing_versions(place)]
            found = (written_by(token, path, self._store.read_states, baseline) for path in paths)
            return next(filter(None, found), None)

        with self._console.contained("Finding the healthy checkpoint"):
            default = self._default_path()
            return self._peers.from_rank_zero(lambda: search(default))
        return record.saved

    def schedule(self, at: Position | None, reports: Mapping[str, Report], record: Record) -> None:
        """Make a save due for the weights `at` a healthy check, or cancel it with None.

        The weights are skipped if their reports are clearly worse than those of a saved checkpoint.
        """
        best = record.best_kept
        is_near = all(is_near_the_best(each, best.get(key, {})) for key, each in reports.items())
        self._due, self._reports = at if self.saves and is_near else None, reports

    def claim(self, record: Record, step: int | None) -> Record | None:
        """Return the record that the checkpoint is to hold, if one is due for this step."""
        due, self._due, best = self._due, None, record.best_kept
        if due is None or due.step != step:
            return None
        self._token = self._peers.from_rank_zero(lambda: self._token)
        own = {key: updated_best(best.get(key, {}), r) for key, r in self._reports.items()}
        checkpoint = due.epoch, due.step, self._token
        return replace(record, healthy_checkpoint=checkpoint, best_kept={**best, **own})

    def write(self, record: Record) -> SavedCheckpoint:
        """Write the checkpoint for a record that `claim` has returned."""
        assert record.healthy_checkpoint is not None
        default, stamped = self._default_path(), record.healthy_checkpoint
        draft = files.beside(default, f".{self._token}.partial")

        def put_in_place() -> SavedCheckpoint:
            saved = record.saved
            if saved and files.is_version_of(default, saved.path) and saved.is_intact():
                files.replace(draft, path := saved.path)
            elif (path := self._store.move_to_new_name(draft, default)) != default:
                self._console.say(f"This run saves its healthy checkpoint at {path}.")
            with suppress(OSError):
                files.remove(_reason_path(path))
            return SavedCheckpoint(path, *stamped, files.stamp_of(path), self._store.read_states)

        try:
            with _keeping_empty_states(self._store.optimisers):
                if name := self._store.write(draft, record):
                    return SavedCheckpoint(name, *stamped, None, self._store.read_states)
            return self._peers.from_rank_zero(put_in_place)
        finally:
            if self._peers.rank == 0:
                files.remove(draft)

    def discard(self, saved: SavedCheckpoint) -> None:
        """Remove a checkpoint, but only one that this fit has written."""
        with self._console.contained(SAVING):
            if self._peers.rank == 0 and saved.token == self._token and saved.is_intact():
                files.remove(saved.path)

    def write_stop_reason(self, saved: SavedCheckpoint | None, stop_reason: str) -> None:
        """Write the reason beside the checkpoint, which predates it, for a resumed run to read."""
        with self._console.contained(SAVING):
            if self._peers.rank == 0 and saved and saved.is_intact():
                with fsspec.open(_reason_path(saved.path), "wb") as file:
                    file.write(stop_reason.encode())

    def earlier_stop(self, record: Record, from_the_log: Callable[[], str | None]) -> str | None:
        """Return why the attempt that is being resumed was stopped, if it was."""

        def look() -> str | None:
            if record.saved:
                with suppress(OSError), fsspec.open(_reason_path(record.saved.path), "rb") as file:
                    return str(file.read().decode())
            return from_the_log()

        with self._console.contained("Reading the earlier attempt"):
            return record.earlier_stop or record.stop_reason or self._peers.from_rank_zero(look)
        return None

    def _default_path(self) -> str:
        path = self._store.default_path
        return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _reason_path(path: str) -> str:
    return files.beside(path, ".stopped")


@contextmanager
def _keeping_empty_states(optimisers: Sequence[Any]) -> Iterator[None]:
    """Keep empty optimiser states empty. To save a sharded one, torch runs a dummy step."""
    fresh = [each for each in optimisers if getattr(each, "state", None) == {}]
    try:
        yield
    finally:
        for optimiser in fresh:
            optimiser.state.clear()
