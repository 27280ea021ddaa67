"""Take embeddings from a validation loop's own forward passes, at no extra cost."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from uniformity_monitor._base.errors import SetupError, without_frames
from uniformity_monitor._capture import loaders
from uniformity_monitor._capture.batch import Batch, is_empty
from uniformity_monitor._capture.embedder import Embedded, Embedder
from uniformity_monitor._capture.inputs import input_hashes
from uniformity_monitor._capture.isolation import without_autograd
from uniformity_monitor._capture.layers import Layer
from uniformity_monitor._capture.outputs import RowCountError
from uniformity_monitor._capture.passes import Captured, nothing_yet, run_pass
from uniformity_monitor._capture.randomness import preserved_rng
from uniformity_monitor._capture.sources import LoaderSource
from uniformity_monitor._capture.step.likeness import distance


class Listener:
    """Keeps the chosen samples of a loop over `source`, or runs the layers if the loop does not.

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
        self.listens = listens
        self.unreachable = unreachable
        """Why the monitor cannot run the layers itself, and so depends on listening."""
        self.layers = layers
        self.agrees: dict[str, bool | None] = {}
        """For each layer, whether the loop's rows were those of its own route, if it has one."""
        self._embedder = embedder
        self._source = source
        self._peers = peers = embedder.runtime.peers
        total = loaders.samples_run(source.loader, n_batches, peers.shards)
        positions = loaders.scattered(source.budget if total is None else total, source.budget)
        mine = [position for position in positions if position % peers.shards == peers.shard]
        split = source.splits_itself or loaders.has_distributed_sampler(source.loader)
        self._chosen = [position // peers.shards for position in mine] if split else mine
        self._ever_heard = False
        self._heard: Captured | None = None
        """Set while a loop runs that has given no reason to stop listening."""
        self._outcome: Captured | Exception | None = None
        self._seen = self._rows = 0
        self._batch = Batch([])
        self._taps = ExitStack()
        self._calls: dict[str, list[Any]] | None = None

    def start(self) -> None:
        self._embedder.refresh()
        self._heard, self._outcome, self._seen = self._nothing_yet(), None, 0
        self._source.skipped = 0

    def before_batch(self, raw: Any) -> None:
        self._rows = 0
        if not self.listens or self._heard is None or is_empty(raw):
            self._source.skipped += is_empty(raw)
            return
        try:
            with preserved_rng(self._embedder.runtime.device):
                batch = self._source.reader(raw)
            # The user's step may write to the batch, which the first is still needed for.
            self._batch = batch if self.agrees else batch.map(Tensor.clone)
            self._rows = batch.rows
            if not self._seen or self._wanted():
                taps = self._embedder.listening(self.layers)
                self._calls = self._taps.enter_context(taps)
        except Exception as error:
            self._heard, self._outcome = None, without_frames(error)

    def after_batch(self) -> None:
        if self._heard is None:
            return
        try:
            if self.listens and self._keep_rows(self._heard):
                self._ever_heard = self._ever_heard or self._rows > 0
                self._seen += self._rows
            else:
                self._heard, self._outcome = None, self._without_listening()
        except Exception as error:
            self._heard, self._outcome = None, without_frames(error)

    def was_heard(self) -> bool:
        """Whether the loop has run the layers on any rank."""
        return any(self._peers.everyone(lambda: self._ever_heard))

    def result(self) -> Captured:
        outcome = (self._heard or self._nothing_yet()) if self._outcome is None else self._outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget(self) -> None:
        self._taps.close()
        self._heard = self._outcome = None
        self._batch = Batch([])

    def _nothing_yet(self) -> Captured:
        return nothing_yet((layer.name for layer in self.layers), self._embedder)

    def _without_listening(self) -> Captured | Exception:
        if self.unreachable:
            return self.unreachable
        self.listens, self.agrees = False, {}
        if self._seen and self._peers.size > 1:
            return RuntimeError("The layers ran on some batches but not on others.")
        # Now and not at the loop's end, where averaged weights may have been swapped out.
        together = self._source.on_every_rank
        return run_pass(self._embedder, self._source, together=together)

    def _keep_rows(self, heard: Captured) -> bool:
        """False if a layer did not give one row for each sample."""
        self._taps.close()
        calls, self._calls = self._calls, None
        if calls is None:
            return True
        # A second call may be another view, and the order of calls does not tell which.
        can_run = len(self._embedder.reached) == len(self.layers)
        repeated = can_run and max(map(len, calls.values())) > 1
        if repeated or not all(calls.values()):
            return False
        with without_autograd():
            try:
                embeddings = self._embeddings(calls, self._wanted())
            except (RowCountError, SetupError):
                if self._rows > 1:
                    return False
                self._source.skipped += 1
                return True
            wanted, device = self._wanted(), self._embedder.runtime.device
            known = (
                self._batch.labels_of(wanted),
                input_hashes(self._batch.views[0], device)[wanted],
            )
            for name, rows in embeddings.items():
                heard[name].add(rows, *(known if len(rows) == len(wanted) else ()))
            if not self.agrees:
                self._compare(self._embeddings(calls, slice(None)))
        return True

    def _embeddings(self, calls: dict[str, list[Any]], keep: Any) -> Embedded:
        return {
            layer.name: self._embedder.rows(
                layer, calls[layer.name][0], self._batch.views[0], keep
            )[0]
            for layer in self.layers
        }

    def _compare(self, heard: Embedded) -> None:
        self.agrees = dict.fromkeys(heard)
        if heard.keys() != self._embedder.reached.keys() or not self._source.on_every_rank:
            return
        with self._embedder.isolated():
            # Twice, since a model that is random in eval mode cannot agree with itself either.
            first, again = (
                self._embedder.embed(Batch([self._batch.views[0]], number=n))[0] for n in (0, 1)
            )
        self.agrees = {
            name: distance(rows, first[name]) <= max(1, 2 * distance(again[name], first[name]))
            for name, rows in heard.items()
        }

    def _wanted(self) -> list[int]:
        start, stop = (bisect_left(self._chosen, self._seen + n) for n in (0, self._rows))
        return [position - self._seen for position in self._chosen[start:stop]]
