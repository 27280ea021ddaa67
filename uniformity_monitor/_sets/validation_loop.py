"""Collect the layers' outputs from one run of the user's validation loop."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.batch import Batch, Reader, is_empty
from uniformity_monitor._embed.accumulator import Accumulator, Outputs
from uniformity_monitor._embed.embedder import Embedded, Embedder, Unpooled, tokens_of
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.listener import LayerListener
from uniformity_monitor._embed.outputs import RowCountError, to_rows
from uniformity_monitor._isolation.isolated import without_autograd
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._sets.eval_set import SetResult
from uniformity_monitor._torch.comparison import are_close


class ValidationLoop:
    def __init__(
        self,
        embedder: Embedder,
        layers: Sequence[Layer],
        reader: Reader,
        positions: Sequence[int],
        compares: bool,
    ) -> None:
        """`positions` are the samples to keep. Set `compares` if `agreement` will be called."""
        self.seen = 0
        """The number of samples that the loop has run."""
        self._embedder, self._runner, self._layers = embedder, embedder.runner, layers
        self._reader, self._positions, self._compares = reader, positions, compares
        self._token_layers = {
            f"the tokens of {each.name}": each.pooled_from for each in layers if each.pooled_from
        }
        """The modules whose tokens the model pools into a layer, under names of their own."""
        self._listener = LayerListener(self._on_output)
        self._accumulator = Accumulator(embedder, (layer.name for layer in layers))
        self._skipped = 0
        self._batch: Batch | None = None
        self._kept_rows: Embedded = {}
        self._all_rows: Embedded = {}
        self._unpooled: dict[str, Unpooled] = {}

    def before_batch(self, raw: Any) -> None:
        self._batch, self._kept_rows, self._all_rows, self._unpooled = None, {}, {}, {}
        if is_empty(raw):
            self._skipped += 1
            return
        with preserved_rng(self._runner.device):
            self._batch = batch = self._reader(raw)
        if self._is_wanted(batch):
            # The user's step may write to its batch.
            self._batch = replace(batch.map(Tensor.clone), keep=self._rows_to_keep(batch))
            tokens = [replace(each, name=name) for name, each in self._token_layers.items()]
            self._listener.listen(self._runner.modules, [*self._layers, *tokens], calls=1)

    def after_batch(self) -> bool:
        """Add the batch, and return whether every layer gave one row for each sample."""
        self.remove_hooks()
        if (batch := self._batch) is None:
            return True
        if self._is_wanted(batch):
            try:
                self._listener.raise_any_error()
            except (RowCountError, SetupError):
                # Many models drop the batch axis of a single row.
                self._skipped += batch.rows == 1
                self.seen += batch.rows == 1
                self._all_rows = {}
                return batch.rows == 1
            if not self._ran_each_layer_once():
                return False
            unpooled = [each for own in self._unpooled.values() for each in own]
            with without_autograd():
                self._accumulator.add(batch, Outputs(self._kept_rows), unpooled)
        self.seen += batch.rows
        return True

    def agreement(self, *, can_run: bool) -> dict[str, bool | None]:
        """Return whether each layer's route gives what the loop gave for the latest batch."""
        captured, embedder = self._all_rows, self._embedder
        self._compares &= not captured
        if not (captured and can_run and self._batch) or captured.keys() != embedder.routed.keys():
            return dict.fromkeys(captured)
        views = self._batch.views[:1]
        with self._runner.isolated():
            first, again = (embedder.embed(Batch(views, number=n))[0] for n in (0, 1))
        # A model that is random in eval mode cannot agree with itself either.
        return {
            name: are_close(rows, first[name]) or not are_close(again[name], first[name])
            for name, rows in captured.items()
        }

    def result(self) -> SetResult:
        with without_autograd():
            return SetResult(self._accumulator.result(), self._skipped)

    def remove_hooks(self) -> None:
        self._listener.pause()

    def _is_wanted(self, batch: Batch) -> bool:
        """Return whether to capture the batch. The first shows whether the layers run at all."""
        return not self.seen or bool(self._rows_to_keep(batch))

    def _rows_to_keep(self, batch: Batch) -> list[int]:
        start, stop = (bisect_left(self._positions, self.seen + n) for n in (0, batch.rows))
        return [position - self.seen for position in self._positions[start:stop]]

    def _on_output(self, layer: Layer, output: Any, _: Any) -> None:
        assert self._batch is not None
        view, keep, settings = self._batch.views[0], self._batch.keep, self._runner.settings
        token_layer = self._token_layers.get(layer.name, layer)
        some = tokens_of(token_layer, output, settings, view, keep)
        self._unpooled[layer.name] = [(name, tokens.clone()) for name, tokens in some]
        if token_layer is not layer:
            return
        pool = settings.pool.get(layer.name)
        self._kept_rows[layer.name] = to_rows(output, layer, pool, view, keep).tensor.clone()
        if self._compares:
            self._all_rows[layer.name] = to_rows(output, layer, pool, view).tensor.clone()

    def _ran_each_layer_once(self) -> bool:
        calls = [self._listener.calls[layer.name] for layer in self._layers]
        # A second call may be another view, and the order of the calls does not tell which.
        can_run_them = len(self._embedder.routed) == len(self._layers)
        return min(calls) > 0 and not (can_run_them and max(calls) > 1)
