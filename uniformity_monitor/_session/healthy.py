"""When the healthy checkpoint is saved, and which file it may replace."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import fsspec

from uniformity_monitor._core.console import Faults, say
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._session import checkpoint_files as files
from uniformity_monitor._session.kept import Kept, written_by
from uniformity_monitor._session.record import Record
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_near_the_best, with_its_qualities

Moment = tuple[int | None, int | None]

_SAVING = "Saving the healthy checkpoint"


class Store(Protocol):
    """A framework's format and place for a checkpoint."""

    @property
    def default_path(self) -> str:
        """The path that a run takes if it is free. Call on every rank."""

    @property
    def optimisers(self) -> Sequence[Any]: ...

    def write(self, draft: str) -> str | None:
        """Write a whole checkpoint to `draft`, or raise. Call on every rank.

        A store that keeps checkpoints where no file shows returns the name that it has used.
        """

    def move_to_new_name(self, draft: str, default: str) -> str: ...

    @staticmethod
    def read_states(path: str) -> Sequence[Mapping[str, Any]]: ...


class HealthyCheckpoint:
    """Every rank makes the same calls, and rank 0 alone moves files."""

    def __init__(
        self, store: Store, record: Record, peers: Peers, faults: Faults, *, saves: bool
    ) -> None:
        """One that never `saves` can still find the checkpoint of the run that it resumes."""
        self.saves = saves
        self._store, self._record, self._peers, self._faults = store, record, peers, faults
        self._token = secrets.token_hex(8)
        self._due: Moment | None = None
        self._reports: Mapping[str, Report] = {}

    @property
    def is_due(self) -> bool:
        return self._due is not None

    def find(self, resumed_from: str | None = None) -> None:
        """Look for the checkpoint that a loaded record speaks of.

        It is looked for in the store's folder, and beside the checkpoint that the user resumes.
        """
        record = self._record
        if record.healthy_checkpoint is None:
            return
        token = record.healthy_checkpoint[2]

        def search(default: str) -> Kept | None:
            if record.kept and record.kept.is_intact():
                return record.kept
            folders = [os.path.dirname(path) for path in (default, resumed_from) if path]
            name, baseline = os.path.basename(default), record.state()["baseline"]
            places = [os.path.join(folder, name) for folder in dict.fromkeys(folders)]
            paths = [path for place in places for path in files.existing_versions(place)]
            found = (written_by(token, path, self._store.read_states, baseline) for path in paths)
            return next(filter(None, found), None)

        with self._faults.contained("Finding the healthy checkpoint"):
            default = self._default_path()
            record.kept = self._peers.from_rank_zero(lambda: search(default))

    def note(self, when: Moment | None, reports: Mapping[str, Report] | None = None) -> None:
        """The epoch and step of weights that are healthy, or None after a check that was not.

        They are passed over if their `reports` are clearly below those of weights that were kept.
        """
        self._reports, best = reports or {}, self._record.best_kept
        is_near = all(is_near_the_best(r, best.get(key, {})) for key, r in self._reports.items())
        self._due = when if self.saves and is_near else None

    def save(self, step: int | None) -> None:
        """If the weights are still those that were noted."""
        due, self._due, record = self._due, None, self._record
        if due is None or due[1] != step:
            return
        earlier, best = record.healthy_checkpoint, record.best_kept
        with self._faults.contained(_SAVING):
            self._token = self._peers.from_rank_zero(lambda: self._token)
            # First, since the checkpoint holds the record.
            record.healthy_checkpoint = *due, self._token
            own = {k: with_its_qualities(best.get(k, {}), r) for k, r in self._reports.items()}
            record.best_kept = best | own
            try:
                record.kept = self._write(due)
            except Exception:
                record.healthy_checkpoint, record.best_kept = earlier, best
                raise

    def withdraw_the_first(self) -> None:
        """The first weights are saved before they can be measured, and may turn out to be bad."""
        record = self._record
        if record.kept and record.kept.step == 0:
            kept, record.kept, record.healthy_checkpoint = record.kept, None, None
            self.discard(kept)

    def discard(self, kept: Kept) -> None:
        """Remove a checkpoint, but only one that this start has written."""
        with self._faults.contained(_SAVING):
            if self._peers.rank == 0 and kept.token == self._token and kept.is_intact():
                files.remove(kept.path)

    def write_stop_reason(self, stop_reason: str) -> None:
        """The checkpoint is older than the stop, so a resumed run learns of the stop from here."""
        kept = self._record.kept
        with self._faults.contained(_SAVING):
            if self._peers.rank == 0 and kept and kept.is_intact():
                with fsspec.open(_note_beside(kept.path), "wb") as file:
                    file.write(stop_reason.encode())

    def read_stop_reason(self) -> str | None:
        if kept := self._record.kept:
            with suppress(OSError), fsspec.open(_note_beside(kept.path), "rb") as file:
                return str(file.read().decode())
        return None

    def _default_path(self) -> str:
        path = self._store.default_path
        return path if "://" in path else os.path.abspath(os.path.expanduser(path))

    def _write(self, due: Moment) -> Kept:
        default = self._default_path()
        draft = files.beside(default, f".{self._token}.partial")
        try:
            with _kept_fresh(self._store.optimisers):
                if name := self._store.write(draft):
                    return Kept(name, *due, self._token, None, self._store.read_states)
            return self._peers.from_rank_zero(lambda: self._put_in_place(draft, default, due))
        finally:
            if self._peers.rank == 0:
                files.remove(draft)

    def _put_in_place(self, draft: str, default: str, due: Moment) -> Kept:
        kept = self._record.kept
        if kept and files.is_version_of(default, kept.path) and kept.is_intact():
            files.replace(draft, path := kept.path)
        elif (path := self._store.move_to_new_name(draft, default)) != default:
            say(f"This run's healthy checkpoint is {path}.")
        with suppress(OSError):
            files.remove(_note_beside(path))
        return Kept(path, *due, self._token, files.stamp_of(path), self._store.read_states)


def _note_beside(path: str) -> str:
    return files.beside(path, ".stopped")


@contextmanager
def _kept_fresh(optimisers: Sequence[Any]) -> Iterator[None]:
    """To save a sharded optimiser that has no state yet, torch has it take an empty step."""
    fresh = [each for each in optimisers if getattr(each, "state", None) == {}]
    try:
        yield
    finally:
        for optimiser in fresh:
            optimiser.state.clear()
