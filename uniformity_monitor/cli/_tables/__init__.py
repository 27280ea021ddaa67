"""CSV, TSV and space-separated tables, read the same however they were saved.

The standard library's csv module splits the cells (`cells`). The first rows show where the data
starts (`layout`), every row is then parsed strictly (`body`), and last the columns that are not
part of the embedding are left out (`columns`). Each guess leaves a note, and a doubt is an error.
"""

from collections.abc import Sequence
from pathlib import Path

from uniformity_monitor.cli._matrix import LOADED_LIMIT, Matrix, require_size
from uniformity_monitor.cli._tables.body import read_body, require_no_totals
from uniformity_monitor.cli._tables.cells import open_table
from uniformity_monitor.cli._tables.columns import Choice, left_out_notes
from uniformity_monitor.cli._tables.layout import find_layout

__all__ = ["read_table"]


def read_table(
    path: Path, *, header: bool | None = None, keep: Sequence[str] = (), drop: Sequence[str] = ()
) -> Matrix:
    """The embeddings in a table. The options settle what would otherwise be inferred."""
    require_size(path.stat().st_size, LOADED_LIMIT, "The table")
    table = open_table(path)
    layout = find_layout(table, header)
    choice = Choice.of(layout, keep, drop)
    left_out = choice.by_name_and_text()
    parsed = [column for column in range(layout.width) if column not in left_out]
    body = read_body(table, layout, parsed)
    by_value, doubts = choice.by_value(body)
    left_out |= by_value
    features = choice.require_enough([c for c in parsed if c not in left_out], left_out)
    values = body.of(features)
    require_no_totals(values, body.last_row)
    notes = [*layout.notes, *left_out_notes(layout, left_out), *doubts, *body.notes(features)]
    return Matrix((len(values), len(features)), values.__getitem__, tuple(notes))
