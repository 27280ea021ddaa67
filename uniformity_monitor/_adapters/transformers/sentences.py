"""Support for sentence-transformers: its embedding, its columns and its scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn

from uniformity_monitor._data.loaders import first_items
from uniformity_monitor._locate.layers import TowerName
from uniformity_monitor._settings import Settings, joint_name
from uniformity_monitor._torch.sharding import is_a

LABEL_COLUMNS = ("label", "labels", "score", "scores")
DATASET_NAME = "dataset_name"

_EMBEDDING, _TOKENS = "sentence_embedding", "token_embeddings"
_MATCH_THRESHOLD = 0.75
_MATCHING_CLASSES = ("entailment", "duplicate", "paraphrase", "equivalent", "similar", "match")

Row = Mapping[str, Any]


def trains_sentences(trainer: Any) -> bool:
    return hasattr(trainer, "collect_features") and hasattr(trainer.model, "encode")


def has_towers(model: Any) -> bool:
    """Return whether queries and documents go through different modules."""
    return any(is_a(module, "Router") for module in model.children())


def matryoshka_width(trainer: Any) -> int | None:
    """Return the smallest width that a Matryoshka loss trains as an embedding of its own."""
    loss = getattr(trainer, "loss", None)
    losses = loss.values() if isinstance(loss, Mapping) else [loss]
    parts = [part for each in losses if isinstance(each, nn.Module) for part in each.modules()]
    return min(
        (int(w) for part in parts for w in getattr(part, "matryoshka_dims", ())), default=None
    )


def as_towers(settings: Settings) -> Settings:
    """Return the settings for a model with two towers, either of which can collapse alone."""
    names = "query", "document"
    stoppers = tuple(name for name in settings.stop_on_collapse if name not in settings.layers)
    if settings.names_a_layer_to_stop:
        stoppers += (*names, joint_name(names))
    return replace(
        settings,
        pair=names,
        layers={name: TowerName(name) for name in names},
        pool=dict.fromkeys(names, *settings.pool.values()),
        stop_on_collapse=stoppers,
    )


def for_sentences(settings: Settings, views: Callable[[Any], Any]) -> Settings:
    """Return settings whose default layer, or each tower of a pair, is the output of `encode`."""
    by_column = settings.pair and all(isinstance(p, TowerName) for p in settings.layers.values())
    layers = {
        name: f"output[{index}]" if by_column else path or f"output[{_EMBEDDING}]"
        for index, (name, path) in enumerate(settings.layers.items())
    }
    return replace(
        settings,
        layers=layers,
        # The sentence embedding is itself what people keep of such a model.
        further_names=(),
        views=settings.views or views,
        forward=settings.forward or _Encode(),
    )


class _Encode:
    route_text = "model(x)"

    def __call__(self, model: Any, features: Any) -> Any:
        if isinstance(features, tuple):
            return [self(model, column).get(_EMBEDDING) for column in features]
        output = dict(model(dict(features)))
        if _EMBEDDING in output:
            rows, width = output[_EMBEDDING], getattr(model, "truncate_dim", None)
            output[_EMBEDDING] = (rows[..., :width] if width else rows).to_dense()
        elif _TOKENS in output:
            # A model with a vector for each token has no other embedding.
            output[_EMBEDDING] = output[_TOKENS]
        return output


def first_columns(trainer: Any, batch: Any) -> Any:
    return trainer.collect_features(batch)[0][:2]


def is_default_views(views: Callable[[Any], Any] | None) -> bool:
    return views is None or getattr(views, "func", None) is first_columns


def label_column(row: Row) -> str | None:
    return next((name for name in LABEL_COLUMNS if name in row), None)


def input_columns(row: Row) -> list[str]:
    return [name for name in row if name not in (label_column(row), DATASET_NAME)]


def is_a_table(data: Any) -> bool:
    """Return whether the data's first sample can be read without consuming it."""
    return hasattr(data, "column_names") or isinstance(data, Sequence)


def first_item(data: Any) -> Any:
    """Return the first item or None, without advancing a stream that training also reads."""
    return next(iter(first_items(data, 1)), None)


def is_text(item: Any) -> bool:
    """Return whether the item is raw text, which a collator that expects tokens cannot take."""
    if isinstance(item, Mapping):
        columns = input_columns(item)
        tokenised = any(name.endswith("input_ids") for name in columns)
        return not tokenised and any(isinstance(item[name], str) for name in columns)
    return isinstance(item, str) or (
        isinstance(item, list | tuple) and isinstance(next(iter(item), None), str)
    )


def as_row(item: Any, like: Row) -> Row:
    """Return the item as a row. Unnamed columns take the names of `like`, by position."""
    dataset = {DATASET_NAME: like[DATASET_NAME]} if DATASET_NAME in like else {}
    if isinstance(item, Mapping):
        return {**dataset, **item}
    parts = list(item) if isinstance(item, list | tuple) else [item]
    label = {"label": parts.pop()} if len(parts) > 1 and isinstance(parts[-1], int | float) else {}
    names = [*input_columns(like), *(f"text_{index}" for index in range(len(parts)))]
    return {**dict(zip(names, parts, strict=False)), **label, **dataset}


def has_negatives(row: Row, settings: Settings) -> bool:
    """Return whether the columns after the first two are hard negatives.

    If the label is a teacher's embedding, those columns are translations. With `augment=`, the
    first two columns are not what is compared.
    """
    label, columns = _number(row.get(label_column(row) or "")), input_columns(row)
    distils = isinstance(label, list) and len(label) > len(columns)
    return len(columns) > 2 and not distils and settings.augment is None


def matching_scores(
    rows: Sequence[Row], classes: Sequence[str] | None, *, by_softmax: bool
) -> Callable[[Tensor], Tensor] | bool:
    """Return a function that tells from the scores of pairs whether each pair matches.

    Return True instead if all pairs match, and False if no pair is known to. `classes` are the
    names of the scores, if the dataset has any.
    """
    column = label_column(rows[0])
    scores = [_number(row[column]) for row in rows] if column else []
    if not scores or not all(isinstance(score, Real) for score in scores) or len(set(scores)) < 2:
        return True
    if len(input_columns(rows[0])) > 2:
        # The score is the margin of a positive over a negative.
        return partial(Tensor.gt, other=0)
    named = [index for index, name in enumerate(classes or ()) if name.lower() in _MATCHING_CLASSES]
    if named:
        return partial(Tensor.eq, other=named[0])
    if len(set(scores)) > 2 and (by_softmax or classes):
        return False
    lowest = min(0, *scores)
    return partial(Tensor.ge, other=lowest + _MATCH_THRESHOLD * (max(scores) - lowest))


def _number(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
