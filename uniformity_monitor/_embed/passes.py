"""The monitor's own pass: a source in, each layer's statistics out."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
from torch import Tensor
from tqdm import tqdm

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import is_out_of_memory
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.lockstep import in_lockstep
from uniformity_monitor._data.sources import Source
from uniformity_monitor._embed.embedder import Embedder, Unpooled
from uniformity_monitor._embed.intake import Captured, Intake, Outputs
from uniformity_monitor._embed.memory import within_memory
from uniformity_monitor._isolation.isolated import running_statistics, with_statistics
from uniformity_monitor._locate.layers import joint_name
from uniformity_monitor.functional._rows import pooled

_BAR_AFTER_SECONDS = 2.0

Running = Mapping[str, Tensor]
"""BatchNorm's running statistics."""
Hear = Callable[[Batch, Outputs], None]


def run_pass(
    embedder: Embedder,
    source: Source,
    *,
    together: bool = True,
    statistics: Running | None = None,
    hear: Hear | None = None,
) -> Captured:
    """This rank's share of a pass over `source`. Unless `together`, others need not join.

    `statistics` are running statistics to normalise by, in place of the model's. `hear` is given
    each batch with its rows.
    """
    if not embedder.reached:
        return {}
    together = together and embedder.runtime.peers.size > 1
    if together:
        statistics = _of_rank_zero(embedder, statistics)
    work = partial(_pass, embedder, source, statistics, hear, together=together)
    try:
        captured = within_memory(work, embedder, source, together=together)
    finally:
        source.end_check()
    embedder.tried_routes |= {each.route for each in embedder.reached.values()}
    return captured


def _pass(
    embedder: Embedder,
    source: Source,
    statistics: Running | None,
    hear: Hear | None,
    *,
    together: bool,
) -> Captured:
    runtime, names = embedder.runtime, [*embedder.reached, *embedder.narrowed().values()]
    if embedder.pair and set(embedder.pair) <= set(names):
        names.append(str(joint_name(embedder.pair)))
    intake = Intake(embedder, names)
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
            spare = partial(embedder.spare.to, runtime.device)
            batches = stack.enter_context(in_lockstep(batches, spare, runtime.peers))
        stack.enter_context(embedder.isolated())
        if statistics:
            stack.enter_context(with_statistics(embedder.model, statistics))
        for batch in stack.enter_context(closing(batches)):
            try:
                unpooled: Unpooled = []
                first, pair = embedder.embed(batch, tokens=True, unpooled=unpooled)
                outputs = Outputs(first, pair, embedder.embed_rivals(batch))
            except Exception as error:
                # Many models cannot take a single row, since `squeeze()` drops its batch axis.
                if batch.rows > 1 or is_out_of_memory(error):
                    raise
                source.skipped += 1
                continue
            intake.add(batch, outputs, unpooled)
            if hear:
                hear(batch, outputs)
            bar.update(len(np.arange(batch.rows)[batch.keep]))
    return runtime.peers.each(intake.result) if together else intake.result()


def _of_rank_zero(embedder: Embedder, statistics: Running | None) -> dict[str, Tensor]:
    """A collective. Each rank has BatchNorm statistics of its own, and rank 0's are the model's."""
    own = statistics or running_statistics(embedder.model)
    own = {name: tensor for name, tensor in own.items() if tensor.ndim == 1}

    def in_one_piece() -> tuple[dict[str, int], Tensor | None]:
        sizes = {name: len(tensor) for name, tensor in own.items()}
        return sizes, pooled(list(own.values())).cpu() if own else None

    sizes, values = embedder.runtime.peers.from_rank_zero(in_one_piece)
    if values is None:
        return {}
    moved = embedder.runtime.peers.each(lambda: devices.moved(values, embedder.runtime.device))
    return dict(zip(sizes, moved.split(list(sizes.values())), strict=True))
