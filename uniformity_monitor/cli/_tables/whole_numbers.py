"""Tells labels and row numbers from dimensions by their values, in a table that has no types."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor.cli._columns import Column
from uniformity_monitor.cli._console import BadInput, listing

Values = NDArray[np.float64]

_ENOUGH_ROWS = 8
_IF_LABEL = "To leave a label out, pass --drop with the column's number."


def find_labels(
    columns: Mapping[Column, Values], kept: Collection[Column]
) -> tuple[dict[Column, str], list[str]]:
    """Return the reason for each column to leave out, and notes on the doubtful ones that stay."""
    values = {column: _finite(each) for column, each in columns.items()}
    # A dimension that is always zero is whole too, so it counts as neither kind.
    live = [column for column, each in values.items() if each.any()]
    is_whole = {column: (values[column] == np.rint(values[column])).all() for column in live}
    suspects = [column for column in live if is_whole[column] and column not in kept]
    fractional = [column.index for column in live if not is_whole[column]]
    if len(suspects) > max(len(fractional), 3) or not fractional or len(values) < 2:
        return _find_among_whole_numbers(values, kept)

    # A dead dimension is written "0.0" among fractions, and a single class "0".
    first, *_, last = values
    dead = [column for column in (first, last) if column not in live and column not in kept]
    doubtful = [column for column in dead if set(column.values) == {"0"}]
    reasons = {}
    for column in suspects:
        each, is_named = values[column], _has_word_name(column)
        is_outside = not fractional[0] < column.index < fractional[-1]
        as_integers = all(str(cell).lstrip("-").isdigit() for cell in column.values)
        is_no_accident = len(each) >= _ENOUGH_ROWS or as_integers
        if (is_named and column.has_numbered_name) or each.min() == each.max():
            doubtful.append(column)
        elif _counts_up(each) and len(each) > 2:
            reasons[column] = "a row number"
        elif (is_named or is_outside) and each.min() >= -1 and is_no_accident:
            reasons[column] = "whole numbers among fractions, like a label or an id"
        else:
            raise _ambiguity(column, "holds only whole numbers, unlike the others")
    names = listing(sorted(doubtful, key=lambda column: column.index))
    return reasons, [f"Kept {names}, with only whole numbers. {_IF_LABEL}"] if doubtful else []


def _find_among_whole_numbers(
    values: Mapping[Column, Values], kept: Collection[Column]
) -> tuple[dict[Column, str], list[str]]:
    """Find a label in quantised embeddings, where only its position and range reveal it."""
    columns, reasons = list(values), {}
    if len(columns) < 3:
        return {}, []
    unnamed = {c for c in columns if not _has_word_name(c) and c not in kept}
    first = values[columns[0]]
    if columns[0] in unnamed and _counts_up(first) and len(first) > 3:
        reasons[columns.pop(0)] = "a row number"
    ends = [column for column in (columns[0], columns[-1]) if column in unnamed]
    inner = [values[column] for column in columns[1:-1] if values[column].any()]
    for column in ends:
        if _has_another_range(values[column], inner):
            raise _ambiguity(column, "has another range than the other columns")
    note = f"Among whole numbers, a label looks like a dimension. {_IF_LABEL}"
    return reasons, [note] if ends else []


def _has_word_name(column: Column) -> bool:
    """Return whether the column has a name other than pandas' default 0, 1, 2..."""
    return bool(column.name and not column.name.isdigit())


def _ambiguity(column: Column, why: str) -> BadInput:
    return BadInput(
        f"It is ambiguous whether {column} is a dimension or a label: "
        f"it {why}. Pass --keep {column.index + 1} or --drop {column.index + 1}."
    )


def _finite(values: Values) -> Values:
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


def _counts_up(values: Values) -> bool:
    return bool((np.diff(values) == 1).all())


def _has_another_range(values: Values, others: Sequence[Values]) -> bool:
    if len(values) < 2 * _ENOUGH_ROWS or not others or values.min() == values.max():
        return False
    spans = [float(np.ptp(other)) for other in others]
    unsigned_among_signed = values.min() >= 0 and all(other.min() < 0 for other in others)
    return bool(unsigned_among_signed or not min(spans) / 4 <= np.ptp(values) <= max(spans) * 4)
