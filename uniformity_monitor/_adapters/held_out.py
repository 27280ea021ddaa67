"""Turn `held_out=` into sets. A Dataset is batched, unless it is a stream of batches."""

import math
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from uniformity_monitor._data import loaders
from uniformity_monitor._data.batch import Batch, Reader, is_empty
from uniformity_monitor._data.views import main_tensor, take_rows
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.routing import can_run_on
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._sets.loader_set import LoaderSet

_PEEKS = 4


def held_out_sets(runner: Runner, training_batch: Any = None) -> list[EvalSet]:
    """Return a set for each entry of `held_out=`. Call on every rank."""
    settings = runner.settings
    sets: list[EvalSet] = []
    for name, data in (settings.named_sets or {"": settings.held_out}).items():
        loader = _loader(data, runner, training_batch)
        # A batch size that the monitor has chosen says nothing about what fits in memory.
        is_batched_here = loader is not data and loader.batch_size
        sets.append(
            loader_set(
                loader,
                f"held_out[{name!r}]" if name else "held_out=",
                runner,
                name=name,
                evaluated_rows=0 if is_batched_here else math.inf,
            )
        )
    return sets


def loader_set(
    loader: Any, label: str, runner: Runner, reader: Reader | None = None, **options: Any
) -> LoaderSet:
    """Return a LoaderSet with the monitor's own `max_samples=`, `views=` and `labels=`."""
    settings, reader = runner.settings, reader or Reader.of(runner.settings)
    is_given = settings.held_out is not None
    return LoaderSet(
        loader, label, settings.max_samples, reader, runner.runtime, is_required=is_given, **options
    )


def _loader(data: Any, runner: Runner, training_batch: Any) -> Any:
    peers = runner.peers
    if not isinstance(data, Dataset):
        return data
    training = _read(training_batch, runner)
    # What fits in training fits in a check.
    rows = max(peers.all_gather(lambda: training.rows if training else 0)) or loaders.BATCH_SIZE
    if not isinstance(data, IterableDataset):
        return loaders.batched(data, rows)
    gives_batches = peers.all_gather(lambda: _gives_batches(data, training, runner))
    return loaders.batched(data, None if any(gives_batches) else rows)


def _gives_batches(stream: Any, training: Batch | None, runner: Runner) -> bool:
    with runner.isolated():
        with closing(loaders.read_in_order(loaders.batched(stream, None))) as items:
            item = next((raw for _, raw in islice(items, _PEEKS) if not is_empty(raw)), None)
        batch = None
        with suppress(Exception):
            batch = _read(runner.runtime.transfer(item), runner)
        if batch is None or training:
            return batch is not None and training is not None and _depth(batch) == _depth(training)
        if _depth(batch) < 2 or batch.rows < 2:
            return False
        has_a_loader = any(isinstance(each, DataLoader) for each in getattr(stream, "pipeline", ()))
        if has_a_loader or batch.labels is not None:
            return True
        return can_run_on(runner, take_rows(batch.views[0], slice(2)))


def _read(raw: Any, runner: Runner) -> Batch | None:
    with suppress(Exception), preserved_rng(runner.runtime.device):
        return Reader.of(runner.settings)(raw)
    return None


def _depth(batch: Batch) -> int:
    main = main_tensor(batch.views[0])
    return 0 if main is None else main.ndim
