"""Try everything on one batch, so that a mistake in the set-up shows before training."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from uniformity_monitor._base.errors import SetupError, UnsettledError
from uniformity_monitor._capture.data import loaders
from uniformity_monitor._capture.data.batch import Batch, is_empty
from uniformity_monitor._capture.containers import map_tensors, outline
from uniformity_monitor._capture.run.dropout import DROPOUT
from uniformity_monitor._capture.run.embedder import Embedder, Reached
from uniformity_monitor._capture.locate.layers import Layer, Modules, likely_layers, named_layer
from uniformity_monitor._capture.isolation.randomness import preserved_rng
from uniformity_monitor._capture.routes import Route
from uniformity_monitor._capture.data.sources import Source
from uniformity_monitor._capture.run.stated import stated_similarity
from uniformity_monitor._capture.run.tower_inputs import parts_read
from uniformity_monitor._capture.towers import joint_name
from uniformity_monitor._capture.data.views import are_equal, main_tensor
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._measure.on_request import requested_metric
from uniformity_monitor._measure.similarity import COSINE, Scorer, score_strips
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._measure.table import METRICS
from uniformity_monitor.rules import Threshold

Choices = dict[str, list[Layer]]

_GIVE_VIEWS = "needs two views of each sample. Set views= or augment=."
_GIVE = {"labels": "needs labels. Set labels=.", "a pair": "needs two towers. Set pair=."}
_DRAWS = 64
_PROBED_ROWS = 16


def held_out_loader(embedder: Embedder, settings: Settings, training_batch: Any) -> Any:
    """`held_out=` as batches. A stream gives samples, or has batched them itself."""
    stream, peers = settings.held_out, embedder.runtime.peers
    if not isinstance(stream, Dataset):
        return stream

    def training_rows() -> int:
        with suppress(Exception), preserved_rng(embedder.runtime.device):
            return settings.reader()(training_batch).rows
        return 0

    # What fits in training fits in a check.
    rows = max(peers.everyone(training_rows)) or loaders.BATCH_SIZE
    if not isinstance(stream, IterableDataset):
        return loaders.batched(stream, rows)
    as_it_is = loaders.batched(stream, None)

    def gives_batches() -> bool:
        with embedder.isolated(), closing(loaders.read_in_order(as_it_is)) as items:
            item = next((raw for _, raw in islice(items, 4) if not is_empty(raw)), None)
        with suppress(Exception):
            batch = settings.reader()(item := embedder.runtime.transfer(item))
            depth = _depth(batch)
            with suppress(Exception):
                return depth == _depth(settings.reader()(training_batch))
            stages = getattr(stream, "pipeline", ())
            declared = batch.labels is not None or any(isinstance(s, DataLoader) for s in stages)
            return (
                depth > 1 and batch.rows > 1 and (declared or _reaches(embedder, settings, batch))
            )
        return False

    return as_it_is if any(peers.everyone(gives_batches)) else loaders.batched(stream, rows)


def first_batch(source: Source, embedder: Embedder) -> Batch:
    with embedder.isolated():
        own = source.first()
    peers = embedder.runtime.peers
    if all(peers.everyone(lambda: own is not None)) and own:
        return own
    # A rank without data rehearses on another rank's batch.
    lent = peers.combined(
        lambda: [own.on_host()] if own else [], lambda firsts: next(filter(None, firsts))[0]
    )
    return own or lent.to(embedder.runtime.device)


def choices(settings: Settings, modules: Modules, known: Mapping[str, Layer]) -> Choices:
    """For each name, the layer that training showed, or else those that names suggest."""
    return {
        name: [known[name]]
        if name in known and known[name].path in modules
        else likely_layers(name, modules)
        if path is None
        else [named_layer(name, path, modules)]
        for name, path in settings.layers.items()
    }


def plan(embedder: Embedder, choose: Callable[[], Choices], batch: Batch) -> SetupError | None:
    """Give the embedder a route to each layer that has one. Returns why another has none."""
    embedder.reached, errors = {}, []
    if embedder.runtime.peers.size > 1:
        embedder.spare = batch.on_host()
    try:
        wanted = choose()
    except SetupError as error:
        return error
    for name, layers in wanted.items():
        shared = list({id(each.route): each.route for each in embedder.reached.values()}.values())
        try:
            embedder.reached[name] = _first_reached(embedder, layers, batch.views[0], shared)
        except SetupError as error:
            errors.append(error)
    return errors[0] if errors else None


def agreed_error(embedder: Embedder, own: SetupError | None) -> SetupError | None:
    """This rank's error, if all have one. Where only some do, their data is at fault."""
    peers = embedder.runtime.peers
    errors = peers.everyone(lambda: own and str(own))
    if any(errors) and not all(errors):
        rank = next(rank for rank, error in enumerate(errors) if error)
        raise own or SetupError(f"On rank {rank}: {errors[rank]}")
    return own


def can_reach(embedder: Embedder, settings: Settings, raw: Any) -> bool:
    """Whether names alone give routes that take this batch, on every rank."""

    def attempt() -> bool:
        with suppress(Exception), embedder.isolated():
            return _reaches(embedder, settings, settings.reader()(raw))
        return False

    return all(embedder.runtime.peers.everyone(attempt))


def _reaches(embedder: Embedder, settings: Settings, batch: Batch) -> bool:
    with suppress(SetupError), embedder.isolated():
        for layers in choices(settings, embedder.modules, {}).values():
            _first_reached(embedder, layers, batch.views[0], [])
        return True
    return False


def _first_reached(
    embedder: Embedder, layers: list[Layer], view: Any, shared: list[Route]
) -> Reached:
    errors = []
    for layer in layers:
        try:
            return embedder.reach(layer, view, shared)
        except SetupError as error:
            errors.append(error)
    if len(errors) == 1:
        raise errors[0]
    raise UnsettledError(
        f"No trainable module is named like a projector, and no encoder could be run. {errors[0]}"
    ) from errors[0].__cause__


def _depth(batch: Batch) -> int:
    main = main_tensor(batch.views[0])
    return 0 if main is None else main.ndim


def rehearse(embedder: Embedder, batch: Batch, settings: Settings, *, twins: bool) -> str:
    """Check the settings against what the routes give, and say what the views are.

    With `twins`, the two views are the same input.
    """
    if callable(settings.augment):
        _require_a_change(settings.augment, batch.views[0])
    by_dropout = settings.augment == DROPOUT or (twins and settings.augment is None)
    embedder.second_view = "dropout" if by_dropout else "given"
    rows, pair = embedder.embed(batch)
    if by_dropout and rows and are_equal(*pair):
        if settings.augment:
            raise SetupError(
                'augment="dropout" changes nothing, since no dropout comes before the layer. '
                "Remove it, or set augment= to a function."
            )
        embedder.second_view, pair = "none", []
    if settings.pair and set(settings.pair) <= rows.keys():
        _require_alike({name: rows[name] for name in settings.pair}, embedder)
    embedder.similarities = {
        name: settings.similarity or stated_similarity(embedder.modules, each.layer.path)
        for name, each in embedder.reached.items()
    }
    if settings.pair and rows:
        embedder.tower_parts = parts_read(embedder, batch.take(slice(_PROBED_ROWS)).views[0])
    paired = bool(pair) and all(map(embedder.has_a_row_a_sample, rows))
    for name, z in rows.items():
        _require_extras(settings, z.shape[1], paired=paired)
        if callable(settings.similarity):
            _require_scores(settings.similarity, z)
        if settings.pool[name] == "cls":
            _require_varied_first_tokens(z, batch.views[0])
    _require_thresholds(settings, paired=paired, labelled=batch.labels is not None)
    if pair and not paired:
        return "no alignment, since the rows of two views do not correspond"
    labels = ("" if batch.labels is None else "; labels") + _how_it_is_scored(embedder, batch)
    if embedder.second_view == "dropout":
        return f"2 views that differ by dropout{labels}"
    if settings.pair:
        scored = ", where its score says that they match" * (batch.matches is not None)
        return f"{joint_name(settings.pair)} pairs their rows{scored}{labels}"
    if settings.augment is not None:
        return f"1 view, and 2 augmented copies for alignment{labels}"
    scored = ", paired where their score says that they match" * (batch.matches is not None)
    return (f"2 views{scored}" if pair else "1 view, so no alignment") + labels


def _how_it_is_scored(embedder: Embedder, batch: Batch) -> str:
    negatives = "; hard negatives" if batch.rivals else ""
    other = next((each for each in embedder.similarities.values() if each != COSINE), None)
    if other is None:
        return negatives
    return f"{negatives}; scored by {other if isinstance(other, str) else 'its own similarity'}"


def _require_a_change(augment: Callable[[Any], Any], view: Any) -> None:
    # Many draws, since it may leave a whole batch as it is most of the time.
    if all(are_equal(augment(map_tensors(torch.clone, view)), view) for _ in range(_DRAWS)):
        raise SetupError(
            "augment= changes nothing, so alignment would be 0 whatever the model does. Give a "
            'function that returns a changed view, or augment="dropout" if the views differ by '
            "dropout alone."
        )


def _require_scores(similarity: Scorer, z: torch.Tensor) -> None:
    # Sets of two sizes, so that a function of matching rows cannot pass for one of all pairs.
    rows = z[:1].expand(3, -1)
    try:
        next(score_strips([rows[:2]], [rows], similarity))
    except Exception as error:
        raise SetupError(
            f"similarity= must be a function from N×d and M×d rows to their N×M scores: {error}"
        ) from error


def _require_alike(towers: Mapping[str, torch.Tensor], embedder: Embedder) -> None:
    first, second = towers.values()
    a, b = (embedder.reached[name].layer for name in towers)
    if embedder.modules[a.path] is embedder.modules[b.path] and a.item == b.item:
        raise SetupError(
            f"pair= needs two different layers, but {a} and {b} are one module. For one network "
            "and two inputs, set views= instead."
        )
    if first.shape != second.shape or not all(map(embedder.has_a_row_a_sample, towers)):
        raise SetupError(
            f"pair= needs layers that give one row a sample in a shared space, but they give "
            f"{outline(towers)}. Set layers= to each tower's last projection."
        )


def _require_varied_first_tokens(z: torch.Tensor, view: Any) -> None:
    ids = view.get("input_ids") if isinstance(view, Mapping) else None
    texts_differ = isinstance(ids, torch.Tensor) and bool((ids != ids[0]).any())
    if texts_differ and torch.allclose(z, z[:1], rtol=1e-6, atol=1e-7):
        raise SetupError(
            'pool="cls" gives the same row for every text, as the first token of a causal model '
            'does. Set pool="last" or pool="mean".'
        )


def _require_extras(settings: Settings, width: int, *, paired: bool) -> None:
    for name in settings.extra_metrics:
        if METRICS[name].needs == "two views" and not paired:
            raise SetupError(f"{name} {_GIVE_VIEWS}")
        statistics = Statistics()
        statistics.add(torch.eye(min(width, 128) + 1, width) + 0.5)
        try:
            requested_metric(name, statistics)
        except ValueError as error:
            raise SetupError(f"Remove {name} from extra_metrics=: {error}") from error


def _require_thresholds(settings: Settings, *, paired: bool, labelled: bool) -> None:
    towers = bool(settings.pair)
    has = {"two views": paired or towers, "labels": labelled, "a pair": towers}
    measured = [
        name
        for name, info in METRICS.items()
        if has.get(info.needs, True) and (name in settings.extra_metrics or not info.on_request)
    ]
    for rule in settings.rules:
        if not isinstance(rule, Threshold) or rule.metric in measured:
            continue
        remedy = f"Choose from: {', '.join(measured)}."
        if info := METRICS.get(rule.metric):
            needs = _GIVE.get(info.needs, _GIVE_VIEWS)
            remedy = "Add it to extra_metrics=." if info.on_request else f"It {needs}"
        raise SetupError(f"Threshold's metric {rule.metric!r} is not measured. {remedy}")
