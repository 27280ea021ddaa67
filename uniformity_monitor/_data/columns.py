"""Read the columns that make pairs: one of a sample's several rows, and the pairs' scores."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from uniformity_monitor._data.views import count_rows, take_rows
from uniformity_monitor._torch.containers import (
    entries,
    last_key,
    map_tensors,
    named_as_dict,
    named_tensors,
    part_at,
)
from uniformity_monitor._torch.roles import words
from uniformity_monitor._torch.sparse import is_sparse

CLASS_WORDS = {"label", "labels", "target", "targets", "y"}
SCORE_WORDS = CLASS_WORDS | {"click", "clicked", "score", "scores", "match", "relevant"}

Form = Literal["grouped", "blocks", "stacked", "sliced", "rolled"]
"""Where a column keeps each sample's k rows.

Among N·k rows they are "grouped" by sample, or in k "blocks". The others are N×k: "stacked" drops
the second axis, "sliced" leaves it with a length of 1, and "rolled" moves one row to its front.
"""


class UnevenGroupsError(ValueError):
    """A column does not hold the same number of rows for each sample."""


@dataclass(frozen=True)
class Member:
    """One of the k rows that a column holds for each sample, such as a query's first passage."""

    index: int
    form: Form
    count: int | str = 0
    """For flat rows, k or else the accessor of an entry that has one row for each sample."""

    def read(self, view: Any, batch: Any) -> Any:
        """Return this member's rows of a view. An index past a smaller k wraps around."""
        if self.form not in ("grouped", "blocks"):
            return map_tensors(self._of_a_stack, view)
        rows, count = count_rows(view), self.count
        count = count if isinstance(count, int) else rows // count_rows(part_at(batch, count))
        if not count or rows % count:
            raise UnevenGroupsError
        index, samples = self.index % count, rows // count
        if self.form == "grouped":
            return take_rows(view, slice(index, None, count))
        return take_rows(view, slice(index * samples, (index + 1) * samples))

    def _of_a_stack(self, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or (tensor.ndim != 3 and self.form == "rolled"):
            return tensor
        index = self.index % tensor.shape[1]
        if self.form == "rolled":
            return tensor.roll(-index, 1)
        return tensor[:, index] if self.form == "stacked" else tensor[:, index : index + 1]

    def describe(self, column: str) -> str:
        if self.form == "blocks":
            return f"block {self.index} of {column}"
        return f"row {self.index} of each group in {column}"


@dataclass(frozen=True)
class Scores:
    """A column with a score for each pair, of which only some say that the pair matches."""

    key: str
    threshold: float = 0.0
    match_above: bool = True

    def __call__(self, batch: Any) -> Tensor:
        above: Tensor = part_at(batch, self.key).flatten() > self.threshold
        return above if self.match_above else ~above


def find_scores(batch: Any, rows: int) -> Scores | None:
    """Find a column of 0 and 1, or of -1 and 1, that is named like a label or is a tuple's last."""
    parts = named_tensors(batch)
    named = [key for key in parts if words(last_key(key)) & SCORE_WORDS]
    is_a_tuple = isinstance(named_as_dict(batch), list | tuple)
    unnamed = list(entries(batch))[2:][-1:] if is_a_tuple else []
    binary = (key for key in named or unnamed if is_vector(parts.get(key), rows))
    return next((Scores(key) for key in binary if is_binary(parts[key])), None)


def is_vector(part: Any, rows: int) -> bool:
    """Return whether this is a dense tensor with one number for each of `rows` samples."""
    is_dense = isinstance(part, Tensor) and not (part.is_nested or is_sparse(part))
    return is_dense and part.shape in ((rows,), (rows, 1))


def is_binary(vector: Tensor) -> bool:
    return bool(((vector == 0) | (vector.float().abs() == 1)).all())
