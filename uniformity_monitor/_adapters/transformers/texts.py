"""Raw texts as a plain loop's held-out set, for a sentence model that can tokenise them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from uniformity_monitor._adapters.transformers.sentences import (
    Row,
    as_row,
    first_item,
    for_sentences,
    input_columns,
    is_a_table,
    is_text,
    label_column,
    matching_scores,
)
from uniformity_monitor._data.batch import GROUPS_KEY
from uniformity_monitor._data.loaders import BATCH_SIZE, first_items
from uniformity_monitor._settings import Settings
from uniformity_monitor.functional._labels import as_labels


def for_a_sentence_model(settings: Settings, model: nn.Module) -> Settings:
    """Return settings that tokenise the sets, if a sentence model is given only raw texts."""
    sets = settings.named_sets or {"": settings.held_out}
    are_texts = all(_holds_texts(each) for each in sets.values())
    can_tokenise = hasattr(model, "encode") and hasattr(model, "tokenize")
    if not (can_tokenise and are_texts) or settings.views or settings.forward:
        return settings
    column = settings.groups if isinstance(settings.groups, str) else None
    loaders = {name: _loader(data, model, column) for name, data in sets.items()}
    held_out = loaders if settings.named_sets else loaders[""]
    return for_sentences(replace(settings, held_out=held_out), itemgetter("views"))


def _holds_texts(data: Any) -> bool:
    return is_a_table(data) and is_text(first_item(data))


def _loader(data: Any, model: Any, groups: str | None) -> DataLoader[Any]:
    rows = [as_row(item, {}) for item in first_items(data, None)]
    columns = [name for name in input_columns(rows[0]) if name != groups][:2]
    label = label_column(rows[0])
    matches = len(columns) == 1 or matching_scores(rows, None, by_softmax=False)
    if callable(matches):
        rows = [row for row in rows if matches(torch.tensor(row[str(label)]))]
    collator = _Collator(model, columns, label if len(columns) == 1 else None, groups)
    table: Any = rows
    return DataLoader(table, BATCH_SIZE, collate_fn=collator)


@dataclass(frozen=True)
class _Collator:
    model: Any
    columns: Sequence[str]
    label: str | None
    groups: str | None

    def __call__(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        tokenise = getattr(self.model, "preprocess", None) or self.model.tokenize
        views = [dict(tokenise([row[name] for row in rows])) for name in self.columns]
        batch: dict[str, Any] = {"views": views}
        if self.label:
            batch["label"] = as_labels([row[self.label] for row in rows], len(rows))
        if self.groups in rows[0]:
            batch[GROUPS_KEY] = [str(row[str(self.groups)]) for row in rows]
        return batch
