"""CSV, TSV and space-separated tables, read the same however they were saved.

The standard library's csv module splits the cells (`cells`). The first rows show where the data
starts (`layout`), every row is then parsed strictly (`body`), and last the columns that are not
part of the embedding are left out (`columns`). Each guess leaves a note, and a doubt is an error.
"""

from dataclasses import replace

from uniformity_monitor.cli._labels import label_vector, require_label_key
from uniformity_monitor.cli._matrix import Matrix, Request
from uniformity_monitor.cli._tables.body import read_body, require_no_totals
from uniformity_monitor.cli._tables.cells import Table
from uniformity_monitor.cli._tables.columns import Choice, left_out_notes
from uniformity_monitor.cli._tables.layout import Layout

__all__ = ["label_column", "read_table"]


def read_table(table: Table, layout: Layout, request: Request) -> Matrix:
    """The embeddings in a table. The options settle what would otherwise be inferred."""
    choice = Choice.of(layout, request.keep, request.drop)
    label = None if request.labels is None else label_column(request.labels, layout)
    taken = {} if label is None else {label: "the labels or groups"}
    choice = replace(choice, dropped=choice.dropped.union(taken))
    left_out = choice.by_name_and_text() | taken
    parsed = [column for column in range(layout.width) if column not in left_out]
    body = read_body(table, layout, parsed, label)
    by_value, doubts = choice.by_value(body)
    left_out |= by_value
    features = choice.require_enough([c for c in parsed if c not in left_out], left_out)
    values = body.of(features)
    require_no_totals(values, body.last_row)
    notes = [*layout.notes, *left_out_notes(layout, left_out), *doubts, *body.notes(features)]
    labels = label_vector(request.labels, body.labels) if request.labels else None
    names = tuple(map(layout.name, features))
    return Matrix((len(values), len(features)), values.__getitem__, tuple(notes), labels, names)


def label_column(name: str, layout: Layout) -> int:
    """The column that --labels names, as --keep and --drop would: by its name or its place."""
    places = {layout.name(column).lower(): column for column in range(layout.width)}
    places |= {str(column + 1): column for column in range(layout.width)}
    if name.lower() not in places:
        require_label_key(name, layout.names or ())
    return places[name.lower()]
