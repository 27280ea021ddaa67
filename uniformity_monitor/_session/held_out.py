"""`held_out=` as batches. A Dataset is batched, and a stream may have batched itself."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from uniformity_monitor._data import loaders
from uniformity_monitor._data.batch import Batch, is_empty
from uniformity_monitor._data.sources import LoaderSource, Source
from uniformity_monitor._data.views import main_tensor, take_rows
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._session import routing
from uniformity_monitor._session.settings import Settings

_PEEKS = 4

FIRST = ""
"""What stands for the first set, whose keys have no name of their own."""


@dataclass(frozen=True)
class Sets:
    """The batches of a check."""

    first: Source
    first_name: str = ""
    further: Mapping[str, LoaderSource] = field(default_factory=dict)
    are_required: bool = True
    """Otherwise a further one that cannot be measured is left out, with a note."""

    @staticmethod
    def of(named: Mapping[str, LoaderSource], *, are_required: bool = True) -> "Sets":
        """Any of several may have no groups, and a further one may have no labels."""
        (name, first), *further = named.items()
        if further:
            first.reader.may_lack = ("groups",)
        for _, source in further:
            source.reader.may_lack = ("groups", "labels")
        return Sets(first, name, dict(further), are_required)


def loader_source(loader: Any, name: str, embedder: Embedder, settings: Settings) -> LoaderSource:
    return LoaderSource(loader, name, settings.max_samples, settings.reader(), embedder.runtime)


def held_out_sets(embedder: Embedder, settings: Settings, training_batch: Any = None) -> Sets:
    """A collective."""

    def source_of(data: Any, name: str) -> LoaderSource:
        loader = _loader(data, embedder, settings, training_batch)
        source = loader_source(
            loader, f"held_out[{name!r}]" if name else "held_out=", embedder, settings
        )
        if loader is not data and loader.batch_size:
            source.evaluated_rows = 0
        return source

    named = settings.named_sets() or {FIRST: settings.held_out}
    return Sets.of({name: source_of(data, name) for name, data in named.items()})


def _loader(data: Any, embedder: Embedder, settings: Settings, training_batch: Any) -> Any:
    peers = embedder.runtime.peers
    if not isinstance(data, Dataset):
        return data
    training = _read(training_batch, embedder, settings)
    # What fits in training fits in a check.
    rows = max(peers.everyone(lambda: training.rows if training else 0)) or loaders.BATCH_SIZE
    if not isinstance(data, IterableDataset):
        return loaders.batched(data, rows)
    gives_batches = peers.everyone(lambda: _gives_batches(data, training, embedder, settings))
    return loaders.batched(data, None if any(gives_batches) else rows)


def _gives_batches(
    stream: Any, training: Batch | None, embedder: Embedder, settings: Settings
) -> bool:
    with embedder.isolated():
        with closing(loaders.read_in_order(loaders.batched(stream, None))) as items:
            item = next((raw for _, raw in islice(items, _PEEKS) if not is_empty(raw)), None)
        batch = None
        with suppress(Exception):
            batch = _read(embedder.runtime.transfer(item), embedder, settings)
        if batch is None or training:
            return batch is not None and training is not None and _depth(batch) == _depth(training)
        if _depth(batch) < 2 or batch.rows < 2:
            return False
        has_a_loader = any(isinstance(each, DataLoader) for each in getattr(stream, "pipeline", ()))
        if has_a_loader or batch.labels is not None:
            return True
        return (
            routing.reach_all(
                embedder, settings, StepRoutes(), take_rows(batch.views[0], slice(2))
            )[1]
            is None
        )


def _read(raw: Any, embedder: Embedder, settings: Settings) -> Batch | None:
    with suppress(Exception), preserved_rng(embedder.runtime.device):
        return settings.reader()(raw)
    return None


def _depth(batch: Batch) -> int:
    main = main_tensor(batch.views[0])
    return 0 if main is None else main.ndim
