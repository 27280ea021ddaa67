"""Try everything on one batch, so that a mistake in the set-up shows before training."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from uniformity_monitor._core.errors import NeedsTraceError, SetupError, blamed_on
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.views import are_equal
from uniformity_monitor._embed.embedder import Embedded, Embedder
from uniformity_monitor._locate.layers import is_tower_word
from uniformity_monitor._locate.model_similarity import stated_similarity
from uniformity_monitor._locate.tower_inputs import entries_read
from uniformity_monitor._measure.on_request import requested_metric
from uniformity_monitor._measure.similarity import COSINE, Scorer, score_strips
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._settings import DROPOUT, Settings, joint_name
from uniformity_monitor._torch.containers import map_tensors, outline
from uniformity_monitor.rules import Threshold

_NEEDS_VIEWS = "needs two views of each sample. Set views= or augment=."
_NEEDS = {
    "labels": "needs labels. Set labels=.",
    "a pair": "needs two towers. Set pair=.",
    "groups": "needs groups. Set groups=.",
    "training": "is only shown, and no rule judges it.",
}
_AUGMENT_TRIES = 64
_PROBED_ROWS = 16


def dry_run(embedder: Embedder, batch: Batch, *, equal_views: bool) -> tuple[Embedder, str]:
    """Check the settings against what the routes give.

    Return the embedder with its second view and similarities, and a description of the batch.
    """
    embedder, rows, has_a_pair = choose_views(embedder, batch, equal_views=equal_views)
    settings, modules = embedder.runner.settings, embedder.runner.modules
    inputs = {}
    if settings.pair and set(settings.pair) <= rows.keys():
        _require_alike({name: rows[name] for name in settings.pair}, embedder)
    if embedder.pair and rows:
        inputs = entries_read(embedder, batch.take(slice(_PROBED_ROWS)).views[0])
    routed = {
        name: replace(
            each,
            similarity=settings.similarity or stated_similarity(modules, each.layer.path),
            inputs=inputs.get(name, ()),
        )
        for name, each in embedder.routed.items()
    }
    embedder = replace(embedder, routed=routed)
    paired = has_a_pair and all(each.is_by_sample for each in routed.values())
    for name, z in rows.items():
        _require_extras(settings, z.shape[1], paired=paired)
        if callable(settings.similarity):
            _require_scores(settings.similarity, z)
        if settings.pool.get(name) == "cls":
            _require_varied_first_tokens(z, batch.views[0])
    _require_thresholds(
        settings, paired=paired, labelled=batch.labels is not None, towers=bool(embedder.pair)
    )
    return embedder, describe_contents(embedder, batch, has_a_pair=has_a_pair)


def choose_views(
    embedder: Embedder, batch: Batch, *, equal_views: bool
) -> tuple[Embedder, Embedded, bool]:
    """Return the embedder with its second view, the embeddings, and whether there is a pair."""
    augment = embedder.runner.settings.augment
    if callable(augment):
        _require_a_change(augment, batch.views[0])
    equal_views &= len(batch.views) > 1 or not embedder.augments_by_a_module
    by_dropout = augment == DROPOUT or (equal_views and augment is None)
    if by_dropout:
        with_dropout = replace(embedder, second_view="dropout")
        rows, pair = with_dropout.embed(batch)
        if not (rows and are_equal(*pair)):
            return with_dropout, rows, bool(pair)
        if augment:
            raise SetupError(
                'augment="dropout" changes nothing, since no dropout comes before the layer. '
                "Remove it, or set augment= to a function."
            )
    can_pair = any(each.is_by_sample for each in embedder.routed.values())
    if augment is None and len(batch.views) == 1 and embedder.pairing.augmentation and can_pair:
        embedder = replace(embedder, second_view="augmented")
    else:
        embedder = replace(embedder, second_view="none" if by_dropout else "given")
    rows, pair = embedder.embed(batch)
    return embedder, rows, bool(pair)


def describe_contents(embedder: Embedder, batch: Batch, *, has_a_pair: bool) -> str:
    """Return the batch's views, labels and groups in words, for the start-up message."""
    settings = embedder.runner.settings
    by_sample = [each.is_by_sample for each in embedder.routed.values()]
    if batch.groups is not None and by_sample and not any(by_sample):
        raise SetupError(
            "groups= needs a layer with one row a sample, and this has one for each token or "
            'node. Set pool="mean", or remove groups=.'
        )
    if has_a_pair and not all(by_sample):
        return "no alignment, since the rows of two views do not correspond"
    labels = "; labels" * (batch.labels is not None) + "; groups" * (batch.groups is not None)
    labels += _how_it_is_scored(embedder, batch)
    if embedder.second_view == "dropout":
        return f"2 views that differ by dropout{labels}"
    if embedder.pair:
        scored = ", where its score says that they match" * (batch.matches is not None)
        return f"{joint_name(embedder.pair)} pairs their rows{scored}{labels}"
    if settings.augment is not None:
        return f"1 view, and 2 augmented copies for alignment{labels}"
    scored = ", paired where their score says that they match" * (batch.matches is not None)
    pairing = embedder.pairing
    note = pairing.note if pairing.is_paired == has_a_pair else ""
    if has_a_pair and embedder.second_view == "augmented":
        return f"1 view, and 2 copies for alignment, {note}{labels}"
    if has_a_pair:
        note = "" if pairing.augmentation else note
        return f"2 views{note and f' ({note})'}{scored}{labels}"
    return f"1 view, so no alignment{note and f', since {note}'}{labels}"


def _how_it_is_scored(embedder: Embedder, batch: Batch) -> str:
    negatives = "; hard negatives" if batch.hard_negatives else ""
    similarities = (each.similarity for each in embedder.routed.values())
    other = next((each for each in similarities if each != COSINE), None)
    if other is None:
        return negatives
    return f"{negatives}; scored by {other if isinstance(other, str) else 'its own similarity'}"


def _require_a_change(augment: Callable[[Any], Any], view: Any) -> None:
    def augmented() -> Any:
        with blamed_on("augment"):
            return augment(map_tensors(torch.clone, view))

    # Try many times, since the function may usually leave a whole batch unchanged.
    if all(are_equal(augmented(), view) for _ in range(_AUGMENT_TRIES)):
        raise SetupError(
            "augment= changes nothing, so alignment would be 0 whatever the model does. Give a "
            'function that returns a changed view, or augment="dropout" if the views differ by '
            "dropout alone."
        )


def _require_scores(similarity: Scorer, z: torch.Tensor) -> None:
    # Use two sizes, so that a row-by-row function cannot pass for one that scores all pairs.
    rows = z[:1].expand(3, -1)
    try:
        next(score_strips([rows[:2]], [rows], similarity))
    except Exception as error:
        raise SetupError(
            f"similarity= must be a function from N×d and M×d rows to their N×M scores: {error}"
        ) from error


def _require_alike(towers: Mapping[str, torch.Tensor], embedder: Embedder) -> None:
    settings, modules = embedder.runner.settings, embedder.runner.modules
    routed = [embedder.routed[name] for name in towers]
    is_by_names = any(is_tower_word(settings.layers[name], modules) for name in towers)
    error_type = NeedsTraceError if is_by_names else SetupError
    first, second = towers.values()
    a, b = (each.layer for each in routed)
    are_computed_apart = (a.is_derived or b.is_derived or a.method != b.method) and not are_equal(
        first, second
    )
    if modules[a.path] is modules[b.path] and a.item == b.item and not are_computed_apart:
        is_from_a_step = all(each.route.is_traced for each in routed)
        raise (SetupError if is_from_a_step else error_type)(
            f"pair= needs two different layers, but {a} and {b} are one module. For one network "
            "and two inputs, set views= instead."
        )
    if first.shape != second.shape or not all(each.is_by_sample for each in routed):
        raise error_type(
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
            raise SetupError(f"{name} {_NEEDS_VIEWS}")
        statistics = Statistics()
        statistics.add(torch.eye(min(width, 128) + 1, width) + 0.5)
        try:
            requested_metric(name, statistics)
        except ValueError as error:
            raise SetupError(f"Remove {name} from extra_metrics=: {error}") from error


def _require_thresholds(settings: Settings, *, paired: bool, labelled: bool, towers: bool) -> None:
    has = {"two views": paired or towers, "labels": labelled, "a pair": towers}
    has |= {"groups": settings.groups is not None, "training": False}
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
            needs = _NEEDS.get(info.needs, _NEEDS_VIEWS)
            remedy = "Add it to extra_metrics=." if info.on_request else f"It {needs}"
        raise SetupError(f"Threshold's metric {rule.metric!r} is not measured. {remedy}")
