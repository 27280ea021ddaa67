"""The monitor's own pass: a source in, each layer's statistics out."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from functools import cache

import torch
from torch import Tensor
from tqdm import tqdm

from uniformity_monitor._capture.data.batch import Batch
from uniformity_monitor._capture.data.inputs import input_hashes
from uniformity_monitor._capture.data.lockstep import in_lockstep
from uniformity_monitor._capture.data.sources import Source
from uniformity_monitor._capture.isolation.isolated import running_statistics, with_statistics
from uniformity_monitor._capture.locate.layers import joint_name
from uniformity_monitor._capture.run.embedder import Embedded, Embedder
from uniformity_monitor._measure.similarity import as_rows
from uniformity_monitor._measure.statistics import Statistics

Captured = dict[str, Statistics]
"""Each layer's rows on one rank."""

_BAR_AFTER_SECONDS = 2.0


def nothing_yet(names: Iterable[str], embedder: Embedder) -> Captured:
    return {name: Statistics(embedder.runtime.peers.rank) for name in names}


def run_pass(
    embedder: Embedder,
    source: Source,
    *,
    together: bool = True,
    statistics: Mapping[str, Tensor] | None = None,
) -> Captured:
    """This rank's share of a pass over `source`. Unless `together`, others need not join.

    `statistics` are running statistics to normalise by, in place of the model's.
    """
    runtime, captured = embedder.runtime, nothing_yet(embedder.reached, embedder)
    if not captured:
        return captured
    if embedder.pair and set(embedder.pair) <= captured.keys():
        captured |= nothing_yet([str(joint_name(embedder.pair))], embedder)
    together = together and runtime.peers.size > 1
    if together:
        statistics = _of_rank_zero(embedder, statistics)
    bar = tqdm(
        desc="Measuring embeddings",
        total=source.samples,
        unit=" samples",
        delay=_BAR_AFTER_SECONDS,
        leave=False,
        disable=not runtime.progress_bar,
    )
    with bar, ExitStack() as stack:
        batches = source.batches()
        if together:
            spare = embedder.spare.to(runtime.device)
            batches = stack.enter_context(in_lockstep(batches, spare, runtime.peers))
        stack.enter_context(embedder.isolated())
        if statistics:
            stack.enter_context(with_statistics(embedder.model, statistics))
        for batch in stack.enter_context(closing(batches)):
            try:
                first, pair = embedder.embed(batch, tokens=True)
                rivals = embedder.embed_rivals(batch)
            except Exception:
                # Many models cannot take a single row, since `squeeze()` drops its batch axis.
                if batch.rows > 1:
                    raise
                source.skipped += 1
                continue
            _take_in(captured, embedder, batch, first, pair, rivals)
            bar.update(len(range(batch.rows)[batch.keep]))
    return captured


def _take_in(
    captured: Captured,
    embedder: Embedder,
    batch: Batch,
    first: Embedded,
    pair: list[Embedded],
    rivals: list[Embedded],
) -> None:
    """Add what one batch gave to each layer's statistics, and to those of the towers' pair."""
    views, device = [*batch.views, *batch.rivals], embedder.runtime.device
    rival_views = range(len(batch.views), len(views))

    @cache
    def hashes(view: int, parts: tuple[str, ...]) -> Tensor:
        return input_hashes(views[view], device, parts)[batch.keep]

    def inputs(view: int, name: str) -> Tensor:
        return hashes(view, embedder.tower_parts.get(name, ()))

    def add_search(key: str, rows: list[Tensor], known: list[Tensor]) -> None:
        columns = *rows[:2], torch.stack(known, 1), *rows[2:]
        captured[key].add_pairs(*map(batch.matching, columns))

    for name, z in first.items():
        if not embedder.has_a_row_a_sample(name):
            captured[name].add(z)
            continue
        captured[name].add(as_rows(z), batch.labels_of(batch.keep), inputs(0, name))
        if pair and embedder.compares_given_views:
            known = [inputs(view, name) for view in range(len(views))]
            add_search(name, [each[name] for each in [*pair, *rivals]], known)
        elif pair:
            add_search(name, [copy[name] for copy in pair], [inputs(0, name)] * 2)
    if embedder.pair and (joint := str(joint_name(embedder.pair))) in captured:
        query, document = embedder.pair
        known = [inputs(0, query), *(inputs(view, document) for view in (0, *rival_views))]
        add_search(joint, [first[query], *(each[document] for each in [first, *rivals])], known)


def _of_rank_zero(embedder: Embedder, statistics: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """Each rank has BatchNorm statistics of its own, and rank 0's are the model's."""

    def on_host() -> dict[str, Tensor]:
        own = statistics or running_statistics(embedder.model)
        return {name: tensor.cpu() for name, tensor in own.items()}

    return embedder.runtime.peers.from_rank_zero(on_host)
