"""Collators for data that the Trainer's collator cannot take: raw texts and group columns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from uniformity_monitor._adapters.transformers.sentences import Row, input_columns, label_column
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.batch import GROUPS_KEY
from uniformity_monitor._torch.sharding import is_a
from uniformity_monitor.functional._labels import as_labels

_LONGEST_TEXT = 512


@dataclass(frozen=True)
class WithGroups:
    """Keeps a column away from a collator that would drop it or treat it as a text."""

    collator: Callable[..., Any]
    column: str

    def __call__(self, rows: Sequence[Any]) -> Any:
        if not isinstance(rows[0], Mapping) or self.column not in rows[0]:
            return self.collator(rows)
        batch = self.collator([{k: v for k, v in row.items() if k != GROUPS_KEY} for row in rows])
        values = (row[self.column] for row in rows)
        names = [str(value.tolist() if hasattr(value, "tolist") else value) for value in values]
        return {**batch, GROUPS_KEY: names}


def tokenizer_of(trainer: Any) -> Any:
    owners = trainer.processing_class, trainer.data_collator
    found = [each for owner in owners for each in (getattr(owner, "tokenizer", None), owner)]
    tokenizer = next((each for each in found if is_a(each, "PreTrainedTokenizerBase")), None)
    if tokenizer is None:
        raise SetupError(
            "held_out= holds texts, but the Trainer has no tokenizer. Give it processing_class=, "
            "or tokenise them as the training set is.",
            about=["held_out"],
        )
    # A fast tokenizer keeps the padding and truncation of its last call, and saves them.
    return copy.deepcopy(tokenizer)


@dataclass(frozen=True)
class Tokeniser:
    tokenizer: Any

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        longest = min(self.tokenizer.model_max_length, _LONGEST_TEXT)
        options = {"padding": True, "truncation": True, "max_length": longest}
        views = [
            dict(self.tokenizer([row[name] for row in rows], return_tensors="pt", **options))
            for name in input_columns(rows[0])
        ]
        if (label := label_column(rows[0])) is None:
            return {"views": views}
        labels = [row[label] for row in rows]
        named = isinstance(labels[0], str)
        return {
            "views": views,
            "label": as_labels(labels, len(rows)) if named else torch.tensor(labels),
        }
