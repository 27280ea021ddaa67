"""Take embeddings from a validation loop's own forward passes, at no extra cost."""

from bisect import bisect_left
from contextlib import ExitStack
from typing import Any

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture import loaders
from uniformity_monitor._capture.embedder import Embedder
from uniformity_monitor._capture.isolation import preserved_rng, without_autograd
from uniformity_monitor._capture.passes import Captured, nothing_yet, run_pass
from uniformity_monitor._capture.sources import LoaderSource


class Listener:
    """Keeps the chosen samples of a loop over `source`, or runs the layers if the loop does not.

    A sample's position is counted over all ranks. The distributed sampler's padding lies past
    the end of the data, and so is never chosen. A fault is kept for `result`, where all ranks
    learn of it together.
    """

    def __init__(
        self,
        embedder: Embedder,
        source: LoaderSource,
        n_batches: float,
        *,
        listens: bool,
        keep_pairs: bool,
        unreachable: SetupError | None,
    ) -> None:
        self.listens = listens
        self.unreachable = unreachable
        """Why the monitor cannot run the layers itself, and so depends on listening."""
        self._embedder = embedder
        self._source = source
        self._keep_pairs = keep_pairs
        self._peers = peers = embedder.runtime.peers
        total = loaders.samples_run(source.loader, n_batches, peers.size)
        positions = loaders.scattered(source.budget if total is None else total, source.budget)
        mine = [position for position in positions if position % peers.size == peers.rank]
        split = source.splits_itself or loaders.has_distributed_sampler(source.loader)
        self._chosen = [position // peers.size for position in mine] if split else mine
        self._ever_heard = False
        self._heard: Captured | None = None
        """Set while a loop runs that has given no reason to stop listening."""
        self._outcome: Captured | Exception | None = None
        self._seen = self._rows = 0
        self._taps = ExitStack()
        self._calls: dict[str, list[Any]] | None = None

    def start(self) -> None:
        self._embedder.refresh()
        self._heard, self._outcome, self._seen = nothing_yet(self._embedder), None, 0

    def before_batch(self, raw: Any) -> None:
        if not self.listens or self._heard is None:
            return
        try:
            with preserved_rng(self._embedder.runtime.device):
                self._rows = self._source.to_batch(raw).rows
            if not self._seen or self._wanted():
                taps = self._embedder.listening(self._embedder.layers)
                self._calls = self._taps.enter_context(taps)
        except Exception as error:
            self._heard, self._outcome = None, error

    def after_batch(self) -> None:
        if self._heard is None:
            return
        try:
            if self.listens and self._keep_rows(self._heard):
                self._ever_heard = True
                self._seen += self._rows
            else:
                self._heard, self._outcome = None, self._without_listening()
        except Exception as error:
            self._heard, self._outcome = None, error

    def require_heard(self) -> None:
        if self.unreachable and not any(self._peers.everyone(lambda: self._ever_heard)):
            raise self.unreachable

    def result(self) -> Captured:
        outcome = self._outcome or self._heard or nothing_yet(self._embedder)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget(self) -> None:
        self._taps.close()
        self._heard = self._outcome = None

    def _without_listening(self) -> Captured | Exception:
        if self.unreachable:
            return self.unreachable
        self.listens = False
        if self._seen and self._peers.size > 1:
            return RuntimeError("The layers ran on some batches but not on others.")
        # Now and not at the loop's end, where averaged weights may have been swapped out.
        together = self._source.on_every_rank
        return run_pass(
            self._embedder, self._source, keep_pairs=self._keep_pairs, together=together
        )

    def _keep_rows(self, heard: Captured) -> bool:
        """False if a layer did not give one row for each sample."""
        self._taps.close()
        calls, self._calls = self._calls, None
        if calls is None:
            return True
        # A second call may be another view, and the order of calls does not tell which.
        repeated = self.unreachable is None and max(map(len, calls.values())) > 1
        if repeated or not all(calls.values()):
            return False
        with without_autograd():
            embeddings = {
                layer.name: self._embedder.rows(layer, calls[layer.name][0])[0]
                for layer in self._embedder.layers
            }
            if any(len(rows) != self._rows for rows in embeddings.values()):
                return False
            for name, rows in embeddings.items():
                heard[name].add(rows[self._wanted()])
        return True

    def _wanted(self) -> list[int]:
        start, stop = (bisect_left(self._chosen, self._seen + n) for n in (0, self._rows))
        return [position - self._seen for position in self._chosen[start:stop]]
