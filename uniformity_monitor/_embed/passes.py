"""Run one pass of the model over a set's batches, in lockstep on all ranks."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np
from torch import Tensor
from tqdm import tqdm

from uniformity_monitor._core import devices
from uniformity_monitor._core.errors import is_out_of_memory
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import count_kept
from uniformity_monitor._embed.accumulator import Accumulator, LayerStatistics, Outputs
from uniformity_monitor._embed.embedder import Embedder, Unpooled
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import running_statistics, with_statistics
from uniformity_monitor.functional._rows import pooled

_BAR_AFTER_SECONDS = 2.0

RunningStatistics = Mapping[str, Tensor]
"""The running means and variances of the model's BatchNorm layers, by the buffer's name."""
OnBatch = Callable[[Batch, Outputs], None]


def run_pass(
    embedder: Embedder,
    batches: Generator[Batch, None, None],
    peers: Peers,
    *,
    total: int | None = None,
    statistics: RunningStatistics | None = None,
    on_batch: OnBatch | None = None,
) -> tuple[LayerStatistics, int]:
    """Embed this rank's batches, and return the Statistics and the number of skipped batches.

    `total` is the number of samples, for the progress bar. `statistics` replace the model's own,
    and `on_batch` is given each batch with its embeddings. Call on every rank in `peers`.
    """
    runner, accumulator, skipped = embedder.runner, Accumulator(embedder, embedder.routed), 0
    bar = tqdm(
        desc="Measuring embeddings",
        total=total,
        unit=" samples",
        delay=_BAR_AFTER_SECONDS,
        leave=False,
        disable=not runner.runtime.progress_bar,
    )
    with bar, ExitStack() as stack:
        if peers.size > 1:
            statistics = _of_rank_zero(statistics or running_statistics(runner.model), runner)
            spare = partial((embedder.spare or Batch([])).to, runner.device)
            batches = stack.enter_context(in_lockstep(batches, spare, peers))
        stack.enter_context(runner.isolated())
        if statistics:
            stack.enter_context(with_statistics(runner.model, statistics))
        for batch in stack.enter_context(closing(batches)):
            try:
                unpooled: Unpooled = []
                first, pair = embedder.embed(batch, tokens=True, unpooled=unpooled)
                outputs = Outputs(first, pair, embedder.embed_hard_negatives(batch))
            except Exception as error:
                # Many models cannot take a single row, since `squeeze()` drops its batch axis.
                if batch.rows > 1 or is_out_of_memory(error):
                    raise
                skipped += 1
                continue
            accumulator.add(batch, outputs, unpooled)
            if on_batch:
                on_batch(batch, outputs)
            bar.update(count_kept(batch.keep, batch.rows))
    captured = peers.run_on_all(accumulator.result)
    runner.skip_bounds_checks(each.route for each in embedder.routed.values())
    return captured, skipped


def _of_rank_zero(statistics: RunningStatistics, runner: Runner) -> dict[str, Tensor]:
    """Return rank 0's BatchNorm statistics, which count as the model's. Call on every rank."""
    own = {name: tensor for name, tensor in statistics.items() if tensor.ndim == 1}

    def in_one_piece() -> tuple[dict[str, int], Tensor | None]:
        sizes = {name: len(tensor) for name, tensor in own.items()}
        return sizes, pooled(list(own.values())).cpu() if own else None

    sizes, values = runner.peers.from_rank_zero(in_one_piece)
    if values is None:
        return {}
    moved = runner.peers.run_on_all(lambda: devices.moved(values, runner.device))
    return dict(zip(sizes, moved.split(list(sizes.values())), strict=True))


@contextmanager
def in_lockstep(
    batches: Generator[Batch, None, None], spare: Callable[[], Batch], peers: Peers
) -> Iterator[Generator[Batch, None, None]]:
    """Give all ranks the same number of batches, with the same number of rows in each.

    A rank that has no batch left runs `spare`, whose rows are discarded. An error in the body is
    raised on the other ranks in the round that they are waiting in. Call on every rank.
    """
    current = Batch([])
    others_wait = True

    def advance() -> int:
        nonlocal current
        real = next(batches, None)
        current = real or replace(spare(), keep=slice(0))
        return real.rows if real else 0

    def rounds() -> Generator[Batch, None, None]:
        nonlocal others_wait
        # The set must restore its random states before the model's are restored.
        with closing(batches):
            while True:
                others_wait = False
                rows = max(peers.all_gather(advance))
                if not rows:
                    return
                others_wait = True
                yield _resized(current, rows)

    with closing(batches):
        try:
            yield rounds()
        except Exception as error:
            if others_wait:
                peers.all_gather(partial(_raise, error))
            raise


def _raise(error: Exception) -> NoReturn:
    raise error


def _resized(batch: Batch, rows: int) -> Batch:
    """Repeat the batch's samples until there are `rows` of them, unless they are packed."""
    own = batch.rows
    if own in (rows, 0):
        return batch
    resized = batch.take([row % own for row in range(rows)])
    keep = np.arange(own)[batch.keep].tolist()
    return replace(resized, keep=keep) if resized.rows == rows else batch
