"""Which columns are the embedding, and which are an index, a label or a file name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._tables.body import Body
from uniformity_monitor.cli._tables.layout import Layout

_LABEL_NAME = re.compile(
    r"unnamed: 0(?:\.\d+)?|level_\d|(?:.*[ _.-])?"
    r"(?:id|idx|index|row|label|class|target|category|cluster|split|fold|epoch|step"
    r"|file|filename|name|path|timestamp)s?"
)
_NUMBERED_NAME = re.compile(r".*\d\W*")
_ENOUGH_ROWS = 8
_IF_LABEL = "To leave a label out, pass --drop with the column's number."


@dataclass(frozen=True)
class Choice:
    """The columns that the user settled, and the inference of the rest. Reasons are by column."""

    layout: Layout
    kept: frozenset[int]
    dropped: frozenset[int]

    @staticmethod
    def of(layout: Layout, keep: Sequence[str], drop: Sequence[str]) -> Choice:
        kept, dropped = (
            frozenset(column for text in texts for column in find_columns(text, layout))
            for texts in (keep, drop)
        )
        return Choice(layout, kept - dropped, dropped)

    def by_name_and_text(self) -> dict[int, str]:
        """The columns to leave out that need not be parsed."""
        layout = self.layout
        numeric = [c for c in range(layout.width) if c not in layout.text]
        names = {column: layout.name(column).lower() for column in numeric}
        labels = {column for column in numeric if _LABEL_NAME.fullmatch(names[column])}
        numbered = {c for c in numeric if c not in labels and _NUMBERED_NAME.fullmatch(names[c])}
        reasons = dict.fromkeys(layout.text, "text")
        reasons |= dict.fromkeys(labels, "named like an index or a label")
        if layout.names and not layout.name(0):
            reasons.setdefault(0, "an index with no name")
        unlike = [c for c in numeric if names[c] and c not in numbered and c not in labels]
        if len(numbered) > max(len(unlike), 1):
            reasons |= dict.fromkeys(unlike, "not named like the numbered columns")
        reasons |= self._other_families(sorted(numbered - self.kept - self.dropped))
        reasons = {column: why for column, why in reasons.items() if column not in self.kept}
        return reasons | dict.fromkeys(self.dropped, "named in an option")

    def by_value(self, body: Body) -> tuple[dict[int, str], list[str]]:
        """The further columns to leave out, and notes on the doubtful ones that stay."""
        # pandas writes NaN as nothing, so an empty column with a dimension's name is all NaN.
        spare = [c for c in body.columns if not _NUMBERED_NAME.fullmatch(self.layout.name(c))]
        reasons = {c: "empty" for c in spare if body.is_empty(c) and c not in self.kept}
        values = {
            column: _finite(body.values[:, place])
            for column, place in body.columns.items()
            if column not in reasons
        }
        whole = {column for column, v in values.items() if (v == np.rint(v)).all()}
        # A dead dimension is whole too.
        live = [column for column, v in values.items() if v.any()]
        suspects = [c for c in live if c in whole and c not in self.kept]
        fractional = [column for column in live if column not in whole]
        if len(suspects) > max(len(fractional), 3) or not fractional:
            return self._among_whole_numbers(values, reasons)

        # A dead dimension is written "0.0" among fractions, and a single class "0".
        ends = {min(values), max(values)} - self.kept
        doubtful = [c for c in ends if c not in live and set(self.layout.written(c)) == {"0"}]
        for column in suspects:
            named, v = self._has_word_name(column), values[column]
            outside = not fractional[0] < column < fractional[-1]
            if named and _NUMBERED_NAME.fullmatch(self.layout.name(column)):
                doubtful.append(column)
            elif _counts_up(v) and len(v) > 2:
                reasons[column] = "a row number"
            elif v.min() == v.max():
                doubtful.append(column)
            elif (named or outside) and v.min() >= -1 and self._is_no_accident(column, len(v)):
                reasons[column] = "whole numbers among fractions, like a label or an id"
            else:
                raise self._ambiguity(column, "holds only whole numbers, unlike the others")
        if not doubtful:
            return reasons, []
        kept = listing([self.layout.describe(column) for column in sorted(doubtful)])
        return reasons, [f"Kept {kept}, with only whole numbers. {_IF_LABEL}"]

    def require_enough(self, features: list[int], left_out: Mapping[int, str]) -> list[int]:
        if len(features) < 2:
            raise BadInput(
                "The table has fewer than two columns of embedding values. It needs each "
                "dimension in a cell of its own, between commas, semicolons, tabs or spaces. "
                + " ".join(left_out_notes(self.layout, left_out))
            )
        return features

    def _other_families(self, numbered: Sequence[int]) -> dict[int, str]:
        """Numbered columns under another stem, such as umap0 and umap1 beside e0 to e7."""
        families = defaultdict(list)
        for column in numbered:
            families[re.sub(r"[\d\W_]", "", self.layout.name(column).lower())].append(column)
        main = max(families.values(), key=len, default=[])
        others = sorted(set(numbered) - set(main))
        if len(main) >= 2 * len(others):
            return dict.fromkeys(others, "not named like the numbered columns")
        if len(main) == 1:
            return {}
        raise BadInput(
            f"It is ambiguous whether {self.layout.describe(main[0])} and "
            f"{self.layout.describe(others[0])} belong to one embedding: their names are numbered "
            "apart. Pass --keep or --drop with a range of columns, such as "
            f"{others[0] + 1}-{others[-1] + 1}."
        )

    def _among_whole_numbers(
        self, values: Mapping[int, NDArray[np.float64]], reasons: dict[int, str]
    ) -> tuple[dict[int, str], list[str]]:
        """In quantised embeddings, only its place and range can give a label away."""
        columns = list(values)
        if len(columns) < 3:
            return reasons, []
        first = values[columns[0]]
        unnamed = [c for c in columns if not self._has_word_name(c) and c not in self.kept]
        if columns[0] in unnamed and _counts_up(first) and len(first) > 3:
            reasons[columns.pop(0)] = "a row number"
        for column in (columns[0], columns[-1]):
            inner = [values[c] for c in columns[1:-1] if values[c].any()]
            if column in unnamed and _stands_apart(values[column], inner):
                raise self._ambiguity(column, "has another range than the other columns")
        if not {columns[0], columns[-1]} & set(unnamed):
            return reasons, []
        return reasons, [f"Among whole numbers, a label looks like a dimension. {_IF_LABEL}"]

    def _has_word_name(self, column: int) -> bool:
        """pandas' own names 0, 1, 2... say nothing of what a column holds."""
        name = self.layout.name(column)
        return bool(name) and not name.isdigit()

    def _is_no_accident(self, column: int, rows: int) -> bool:
        written = self.layout.written(column)
        return rows >= _ENOUGH_ROWS or all(cell.lstrip("-").isdigit() for cell in written)

    def _ambiguity(self, column: int, why: str) -> BadInput:
        return BadInput(
            f"It is ambiguous whether {self.layout.describe(column)} is a dimension or a label: "
            f"it {why}. Pass --keep {column + 1} or --drop {column + 1}."
        )


def left_out_notes(layout: Layout, reasons: Mapping[int, str]) -> list[str]:
    """A sentence for each reason for which columns were left out."""
    groups = defaultdict(list)
    for column in sorted(reasons):
        groups[reasons[column]].append(layout.describe(column))
    return [f"Left out {listing(columns)}: {reason}." for reason, columns in groups.items()]


def find_columns(text: str, layout: Layout) -> Sequence[int]:
    """The columns that an option names: by number from 1, by a range such as 3-10, or by name."""
    if span := re.fullmatch(r"(\d+)(?:-(\d+))?", text):
        first, last = int(span[1]), int(span[2] or span[1])
        if 1 <= first <= last <= layout.width:
            return range(first - 1, last)
    elif found := [c for c in range(layout.width) if layout.name(c).lower() == text.lower()]:
        return found
    words = [repr(name) for name in layout.names or () if name and not name.isdigit()]
    names = f", or one of {listing(words)}" if words else ""
    raise BadInput(f"There is no column {text!r}. Give its place from 1 to {layout.width}{names}.")


def _finite(values: NDArray[np.float64]) -> NDArray[np.float64]:
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


def _counts_up(values: NDArray[np.float64]) -> bool:
    return bool((np.diff(values) == 1).all())


def _stands_apart(values: NDArray[np.float64], others: Sequence[NDArray[np.float64]]) -> bool:
    if len(values) < 2 * _ENOUGH_ROWS or not others or values.min() == values.max():
        return False
    spans = [float(np.ptp(other)) for other in others]
    unsigned_among_signed = values.min() >= 0 and all(other.min() < 0 for other in others)
    return bool(unsigned_among_signed or not min(spans) / 4 <= np.ptp(values) <= max(spans) * 4)
