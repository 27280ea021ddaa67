"""The held-out sets after the first. They take its routes, and may differ in views and labels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from uniformity_monitor._core.console import say
from uniformity_monitor._core.errors import SetupError, is_out_of_memory, without_frames
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.layout import Place
from uniformity_monitor._data.sources import LoaderSource
from uniformity_monitor._data.views import are_equal
from uniformity_monitor._embed.embedder import Embedder, SecondView
from uniformity_monitor._embed.intake import Captured
from uniformity_monitor._embed.memory import within_memory
from uniformity_monitor._embed.passes import Hear, Running, run_pass
from uniformity_monitor._session import rehearsal, routing
from uniformity_monitor._session.held_out import Sets
from uniformity_monitor._session.settings import Settings


@dataclass(frozen=True)
class FurtherSet:
    """One that the routes have been tried on."""

    source: LoaderSource
    second_view: SecondView
    spare: Batch
    contents: str
    """In words, its views, labels and groups."""

    def __str__(self) -> str:
        return f"{self.source} ({self.contents})"

    def capture(
        self, embedder: Embedder, statistics: Running | None, hear: Hear | None
    ) -> Captured:
        """A collective."""
        with self.taken_up(embedder):
            return run_pass(embedder, self.source, statistics=statistics, hear=hear)

    @contextmanager
    def taken_up(self, embedder: Embedder) -> Iterator[None]:
        with _as_it_was_afterwards(embedder):
            embedder.second_view, embedder.spare = self.second_view, self.spare
            self.source.most_rows = embedder.most_rows
            yield


class FurtherSets:
    """Every rank makes the same calls in the same order."""

    def __init__(self, sets: Sets | None = None, *, strict: bool = False) -> None:
        self.first_name = sets.first_name if sets else ""
        self.lost: dict[str, Exception] = {}
        """Why the latest capture lacks some."""
        self._sets, self._is_strict = sets, strict
        self._sources = dict(sets.further) if sets else {}
        self.tried: dict[str, FurtherSet] = {}

    def names(self) -> list[str]:
        return list(self._sources)

    def in_words(self) -> list[str]:
        return [f"also {each}" for each in self.tried.values()]

    def samples(self) -> int:
        """About how many this rank runs."""
        return sum(source.samples or source.budget for source in self._sources.values())

    def rehearse(self, layout: list[Place] | None, embedder: Embedder, settings: Settings) -> None:
        """A collective: try the routes that the first set has found."""
        self.tried = {}
        if not (self._sets and self._sources and embedder.reached):
            return
        for name, source in list(self._sources.items()):
            try:
                self.tried[name] = _tried(source, layout, embedder, settings)
            except SetupError as error:
                if self._sets.are_required or name in settings.stop_on_collapse:
                    raise
                self._sources.pop(name).close()
                if embedder.runtime.peers.rank == 0:
                    say(f"{error} It is left out.")
        readers = [source.reader for source in (self._sets.first, *self._sources.values())]
        if settings.groups and not any(reader.groups for reader in readers):
            raise SetupError(
                f"groups= finds no groups in any set: {settings.groups!r:.100}. Give the name of a "
                "column, or a function from a batch to each sample's group."
            )

    def capture(
        self,
        embedder: Embedder,
        statistics: Running | None = None,
        hear: Mapping[str, Hear] | None = None,
    ) -> dict[str, Captured]:
        """A collective. A fault costs only its own set, unless the monitor is `strict`."""
        captured, self.lost = {}, {}
        for name, each in self.tried.items():
            try:
                captured[name] = each.capture(embedder, statistics, (hear or {}).get(name))
            except Exception as error:
                if self._is_strict:
                    raise
                self.lost[name] = without_frames(error)
        return captured

    def close(self) -> None:
        for source in self._sources.values():
            source.close()


def _tried(
    source: LoaderSource, layout: list[Place] | None, embedder: Embedder, settings: Settings
) -> FurtherSet:
    """A collective. `layout` is where training's batches hold their views."""

    def attempt() -> FurtherSet:
        batch, peers = routing.first_batch_like(layout, source, embedder), embedder.runtime.peers
        twins = peers.all_of(len(batch.views) > 1 and are_equal(*batch.views))

        def run() -> str:
            with embedder.isolated():
                pair = rehearsal.choose_views(embedder, batch, settings, twins=twins)[1]
            return rehearsal.in_words(embedder, batch, settings, has_a_pair=bool(pair))

        contents = peers.each(run)
        spare = batch.on_host() if peers.size > 1 else Batch([])
        return FurtherSet(source, embedder.second_view, spare, contents)

    source.most_rows = embedder.most_rows
    try:
        with _as_it_was_afterwards(embedder):
            return within_memory(attempt, embedder, source)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(
            f"{source.name} cannot be measured as the first set is. Give its samples the same "
            f"form. {type(error).__name__}: {error}"
        ) from error


@contextmanager
def _as_it_was_afterwards(embedder: Embedder) -> Iterator[None]:
    before = embedder.second_view, embedder.spare
    try:
        yield
    finally:
        embedder.second_view, embedder.spare = before
