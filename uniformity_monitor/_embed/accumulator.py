"""Buffer a pass's batches, and add them to each layer's Statistics in a few large pieces.

On a GPU every operation costs a kernel launch whatever its size, so buffering a batch runs none.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._core import devices
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.input_hashes import InputHashes
from uniformity_monitor._embed.embedder import Embedded, Embedder, Unpooled, truncated_names
from uniformity_monitor._measure.parts.tokens import PLACES, token_sums
from uniformity_monitor._measure.samples import padded
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._settings import joint_name
from uniformity_monitor.functional._stack import lines_in_a_block

LayerStatistics = dict[str, Statistics]
"""The Statistics of each layer on one rank, by the layer's name."""

_MAX_BUFFERED_BYTES = 2**24
_MAX_CONCAT_WIDTH = 2**14
"""Wider rows are not concatenated, since that copies them and their kernels are large already."""


@dataclass(frozen=True)
class Outputs:
    """The layers' embeddings of the samples that a batch keeps."""

    first: Embedded
    pair: Sequence[Embedded] = ()
    hard_negatives: Sequence[Embedded] = ()

    def all(self) -> list[Embedded]:
        """Return each view's embeddings once, although the first view is often in the pair."""
        return list(
            {id(each): each for each in (self.first, *self.pair, *self.hard_negatives)}.values()
        )


@dataclass(frozen=True)
class _Buffered:
    """A buffered batch, without its views, which may be large."""

    outputs: Outputs
    kept: np.ndarray
    """For each sample, whether it is measured."""
    labels: Tensor | None
    matches: Tensor | None
    groups: Tensor | None


class Accumulator:
    """Builds each layer's Statistics. Do not write to a batch or its outputs after adding them."""

    def __init__(self, embedder: Embedder, names: Iterable[str]) -> None:
        runner, routed = embedder.runner, embedder.routed
        self._embedder, self._device, self._pair = embedder, runner.device, embedder.pair
        self._width = runner.runtime.matryoshka_width
        self._truncated = truncated_names(routed, self._width)
        self._inputs = {name: each.inputs for name, each in routed.items()}
        names = [*names, *self._truncated.values()]
        if self._pair and set(self._pair) <= set(names):
            names.append(joint_name(self._pair))
        self._captured = {name: Statistics(runner.peers.rank) for name in names}
        self._buffered: list[_Buffered] = []
        self._hashes: dict[tuple[int, tuple[str, ...]], InputHashes] = {}
        """The input hashes, by the view's index and the entries that a tower reads from it."""
        self._key: object = None
        self._bytes = 0
        self._tokens: dict[str, list[Tensor]] = {}

    def add(self, batch: Batch, outputs: Outputs, unpooled: Unpooled) -> None:
        for name, tokens in unpooled:
            buffered = self._tokens.setdefault(name, [])
            buffered.append(tokens)
            if sum(map(len, buffered)) >= lines_in_a_block(tokens, PLACES * tokens.shape[2]):
                self._sum_tokens(name)
        for name in outputs.first if batch.group_names else ():
            self._captured[name].add_group_names(batch.group_names)
        kept = np.zeros(batch.rows, bool)
        kept[batch.keep] = True
        concat_key = _concat_key(batch, outputs, int(kept.sum()))
        is_wide = any(rows.shape[-1] > _MAX_CONCAT_WIDTH for rows in outputs.first.values())
        if concat_key != self._key or is_wide or self._bytes > _MAX_BUFFERED_BYTES:
            self._flush()
        self._key = concat_key
        self._buffered.append(_Buffered(outputs, kept, batch.labels, batch.matches, batch.groups))
        self._bytes += sum(rows.nbytes for each in outputs.all() for rows in each.values())
        for place, view in enumerate([*batch.views, *batch.hard_negatives]):
            for parts in {self._inputs.get(name, ()) for name in outputs.first}:
                if (place, parts) not in self._hashes:
                    self._hashes[place, parts] = InputHashes(parts)
                self._hashes[place, parts].add(view)

    def result(self) -> LayerStatistics:
        self._flush()
        for name in list(self._tokens):
            self._sum_tokens(name)
        return self._captured

    def _sum_tokens(self, name: str) -> None:
        with torch.autocast(self._device.type, enabled=False):
            self._captured[name].add_tokens(token_sums(padded(self._tokens.pop(name))))

    def _flush(self) -> None:
        buffered, self._buffered, self._bytes = self._buffered, [], 0
        hashes, self._hashes = self._hashes, {}
        if not buffered:
            return
        device = self._device
        with torch.autocast(device.type, enabled=False):
            kept = np.concatenate([each.kept for each in buffered])
            chosen = None if kept.all() else torch.from_numpy(np.flatnonzero(kept))
            labels, matches, groups = (
                None if parts[0] is None else _rows_at(torch.cat(parts), chosen)
                for parts in zip(*((w.labels, w.matches, w.groups) for w in buffered), strict=True)
            )
            inputs = {key: _rows_at(each.result(device), chosen) for key, each in hashes.items()}
            outputs = _concatenated([each.outputs for each in buffered])
            buffered.clear()
            matching = None if matches is None else matches.nonzero().squeeze(1)
            self._add(outputs, inputs, labels, groups, matching, int(kept.sum()))

    def _add(
        self,
        outputs: Outputs,
        hashes: dict[tuple[int, tuple[str, ...]], Tensor],
        labels: Tensor | None,
        groups: Tensor | None,
        matching: Tensor | None,
        samples: int,
    ) -> None:
        """Add the rows. `matching` indexes the positive pairs, or is None if all are positive."""
        embedder, captured = self._embedder, self._captured
        first, pair, hard_negatives = outputs.first, outputs.pair, outputs.hard_negatives
        views = 1 + max(place for place, _ in hashes)

        def inputs(view: int, name: str) -> Tensor:
            return hashes[view, self._inputs.get(name, ())]

        def add_search(key: str, rows: list[Tensor], known: list[Tensor]) -> None:
            columns = *rows[:2], torch.stack(known, 1), *rows[2:]
            owners = None if groups is None else _rows_at(groups, matching)
            captured[key].add_pairs(*(_rows_at(each, matching) for each in columns), groups=owners)

        def add_layer(key: str, name: str, width: int | None) -> None:
            def rows_of(*views: Embedded) -> list[Tensor]:
                return [each[name][..., :width] for each in views]

            (z,) = rows_of(first)
            is_by_sample = name not in embedder.routed or embedder.routed[name].is_by_sample
            if not is_by_sample or len(z) != samples:
                captured[key].add(z)
                return
            captured[key].add(as_rows(z), labels, inputs(0, name), groups)
            captured[key].add_group_names(captured[name].group_names)
            if not pair or name not in pair[0]:
                return
            if embedder.compares_given_views:
                known = [inputs(view, name) for view in range(views)]
                add_search(key, rows_of(*pair, *hard_negatives), known)
            else:
                add_search(key, rows_of(*pair), [inputs(0, name)] * 2)

        for name in first:
            add_layer(name, name, None)
        for name, key in self._truncated.items():
            add_layer(key, name, self._width)
        if self._pair and (joint := joint_name(self._pair)) in captured:
            query, document = self._pair
            documents = 0, *range(views - len(hard_negatives), views)
            known = [inputs(0, query), *(inputs(view, document) for view in documents)]
            add_search(
                joint, [first[query], *(each[document] for each in [first, *hard_negatives])], known
            )


def _concat_key(batch: Batch, outputs: Outputs, samples: int) -> object:
    """Return a key that is equal for batches that can be concatenated."""
    layers = [
        (name, rows.dtype, rows.ndim, rows.shape[-1], len(rows) == samples)
        for each in outputs.all()
        for name, rows in each.items()
    ]
    return (
        layers,
        len(batch.views),
        [t is None for t in (batch.labels, batch.matches, batch.groups)],
    )


def _concatenated(batches: list[Outputs]) -> Outputs:
    like = batches[0]
    columns = zip(*(each.all() for each in batches), strict=True)
    joined = {
        id(column[0]): {name: padded([each[name] for each in column]) for name in column[0]}
        for column in columns
    }
    pair, hard_negatives = (
        [joined[id(each)] for each in part] for part in (like.pair, like.hard_negatives)
    )
    return Outputs(joined[id(like.first)], pair, hard_negatives)


def _rows_at(tensor: Tensor, places: Tensor | None) -> Tensor:
    if places is None:
        return tensor
    return tensor.index_select(0, devices.moved(places, tensor.device))
