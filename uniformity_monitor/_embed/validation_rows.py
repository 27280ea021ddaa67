"""A check's rows from a validation loop that runs over the monitor's own loader."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from uniformity_monitor._core.errors import SetupError, without_frames
from uniformity_monitor._data import loaders
from uniformity_monitor._data.batch import Batch, is_empty
from uniformity_monitor._data.sources import LoaderSource
from uniformity_monitor._embed.embedder import Embedded, Embedder, Unpooled
from uniformity_monitor._embed.intake import Captured, Intake, Outputs
from uniformity_monitor._embed.outputs import RowCountError
from uniformity_monitor._embed.overhearer import Overhearer
from uniformity_monitor._embed.passes import run_pass
from uniformity_monitor._isolation.isolated import without_autograd
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._locate.likeness import are_close


class ValidationRows:
    """Overhears the chosen samples, or runs the layers itself if the loop does not.

    A sample's position is counted over all ranks. The distributed sampler's padding lies past
    the end of the data, and so is never chosen. A fault is kept for `result`, where all ranks
    learn of it together.
    """

    def __init__(
        self,
        embedder: Embedder,
        layers: Sequence[Layer],
        source: LoaderSource,
        n_batches: float,
        *,
        listens: bool,
        unreachable: SetupError | None,
    ) -> None:
        """`unreachable` is why the monitor cannot run the layers, and so depends on the loop."""
        self.listens = listens
        self.has_heard = False
        self.agrees: dict[str, bool | None] = {}
        """For each layer, whether the loop's rows were those of its own route, if it has one."""
        self._embedder, self._layers, self._source = embedder, layers, source
        self._unreachable = unreachable
        self._earlier = {
            f"the tokens of {each.name}": each.pooled_from for each in layers if each.pooled_from
        }
        """Where the model pools tokens into a layer, by names of their own."""
        self._chosen = _chosen_positions(source, n_batches, embedder)
        self._overhearer = Overhearer(self._hear)
        self._gathered: Intake | None = None
        """Set while a loop runs that has given no reason to stop listening."""
        self._outcome: Captured | Exception | None = None
        self._seen = 0
        self._batch: Batch | None = None
        self._wanted_rows: Embedded = {}
        self._all_rows: Embedded = {}
        self._unpooled: dict[str, Unpooled] = {}

    def start(self) -> None:
        self._embedder.refresh()
        self._gathered, self._outcome, self._seen = self._nothing_yet(), None, 0
        self._source.skipped = 0

    def before_batch(self, raw: Any) -> None:
        self._batch, self._wanted_rows, self._all_rows, self._unpooled = None, {}, {}, {}
        self._source.skipped += is_empty(raw)
        if not self.listens or self._gathered is None or is_empty(raw):
            return
        try:
            with preserved_rng(self._embedder.runtime.device):
                batch = self._source.reader(raw)
            self._batch = batch
            if self._is_heard(batch):
                # The user's step may write to it.
                self._batch = replace(batch.map(Tensor.clone), keep=self._wanted(batch))
                earlier = [replace(each, name=name) for name, each in self._earlier.items()]
                self._overhearer.listen(self._embedder.modules, [*self._layers, *earlier], calls=1)
        except Exception as error:
            self._gathered, self._outcome = None, without_frames(error)

    def after_batch(self) -> None:
        self._overhearer.pause()
        if self._gathered is None:
            return
        try:
            if not (self.listens and self._take_in(self._gathered)):
                self._gathered, self._outcome = None, self._without_listening()
        except Exception as error:
            self._gathered, self._outcome = None, without_frames(error)

    def result(self) -> Captured:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self._outcome is not None:
            return self._outcome
        with without_autograd():
            return (self._gathered or self._nothing_yet()).result()

    def forget(self) -> None:
        self._overhearer.pause()
        self._gathered = self._outcome = self._batch = None
        self._wanted_rows, self._all_rows, self._unpooled = {}, {}, {}

    def _nothing_yet(self) -> Intake:
        return Intake(self._embedder, (layer.name for layer in self._layers))

    def _is_heard(self, batch: Batch) -> bool:
        """The first always is, to learn whether the loop runs the layers at all."""
        return not self._seen or bool(self._wanted(batch))

    def _wanted(self, batch: Batch) -> list[int]:
        start, stop = (bisect_left(self._chosen, self._seen + n) for n in (0, batch.rows))
        return [position - self._seen for position in self._chosen[start:stop]]

    def _hear(self, layer: Layer, output: Any, _: Any) -> None:
        assert self._batch is not None
        view, rows = self._batch.views[0], self._embedder.rows
        giver = self._earlier.get(layer.name, layer)
        some = self._embedder.unpooled(giver, output, view, self._batch.keep)
        self._unpooled[layer.name] = [(name, tokens.clone()) for name, tokens in some]
        if giver is not layer:
            return
        self._wanted_rows[layer.name] = rows(layer, output, view, self._batch.keep)[0].clone()
        if not self.agrees:
            self._all_rows[layer.name] = rows(layer, output, view, slice(None))[0].clone()

    def _take_in(self, gathered: Intake) -> bool:
        """False if a layer did not give one row for each sample."""
        batch = self._batch
        if batch is None:
            return True
        if self._is_heard(batch):
            try:
                self._overhearer.raise_any_fault()
            except (RowCountError, SetupError):
                self._source.skipped += batch.rows == 1
                self._seen += batch.rows == 1
                return batch.rows == 1
            if not self._ran_each_layer_once():
                return False
            self._add(gathered, batch)
        self.has_heard = True
        self._seen += batch.rows
        return True

    def _ran_each_layer_once(self) -> bool:
        calls = [self._overhearer.calls[layer.name] for layer in self._layers]
        # A second call may be another view, and the order of calls does not tell which.
        can_run_them = len(self._embedder.reached) == len(self._layers)
        return min(calls) > 0 and not (can_run_them and max(calls) > 1)

    def _add(self, gathered: Intake, batch: Batch) -> None:
        with without_autograd():
            unpooled = [each for own in self._unpooled.values() for each in own]
            gathered.add(batch, Outputs(self._wanted_rows), unpooled)
        if not self.agrees:
            self.agrees = self._agreement(batch)

    def _agreement(self, batch: Batch) -> dict[str, bool | None]:
        heard = self._all_rows
        if heard.keys() != self._embedder.reached.keys() or not self._source.on_every_rank:
            return dict.fromkeys(heard)
        with self._embedder.isolated():
            first, again = (
                self._embedder.embed(Batch(batch.views[:1], number=n))[0] for n in (0, 1)
            )
        # A model that is random in eval mode cannot agree with itself either.
        return {
            name: are_close(rows, first[name]) or not are_close(again[name], first[name])
            for name, rows in heard.items()
        }

    def _without_listening(self) -> Captured | Exception:
        if self._unreachable:
            return self._unreachable
        self.listens, self.agrees = False, {}
        if self._seen and self._embedder.runtime.peers.size > 1:
            return RuntimeError("The layers ran on some batches but not on others.")
        # Now and not at the loop's end, where averaged weights may have been swapped out.
        return run_pass(self._embedder, self._source, together=self._source.on_every_rank)


def _chosen_positions(source: LoaderSource, n_batches: float, embedder: Embedder) -> list[int]:
    """Among the samples that this rank's loop runs."""
    peers = embedder.runtime.peers
    total = loaders.samples_run(source.loader, n_batches, peers.shards)
    positions = loaders.scattered(source.budget if total is None else total, source.budget)
    mine = [position for position in positions if position % peers.shards == peers.shard]
    is_split = source.splits_itself or loaders.has_distributed_sampler(source.loader)
    return [position // peers.shards for position in mine] if is_split else mine
