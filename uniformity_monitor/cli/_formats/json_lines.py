"""Reads JSON Lines: an object or an array on each line. Nested fields have names such as `a.b`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from uniformity_monitor.cli._columns import choose_field
from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._labels import as_label_list
from uniformity_monitor.cli._lines import read_lines
from uniformity_monitor.cli._matrix import LOADED_LIMIT, Matrix, Request, require_size
from uniformity_monitor.cli._vectors import SAMPLE_ROWS, gap_notes, stack


def read_json_lines(path: Path, request: Request) -> Matrix:
    """Load the vector on each line."""
    require_size(path.stat().st_size, LOADED_LIMIT, "The file")
    sample = defaultdict(list)
    for _, record in islice(_records(path), SAMPLE_ROWS):
        for name, value in record.items():
            sample[name].append(value)
    chosen, notes = choose_field(sample, request)
    names = chosen.names
    labels: list[object] = []

    def vectors() -> Iterator[tuple[str, object]]:
        for line, record in _records(path):
            if request.labels is not None:
                labels.append(record.get(request.labels))
            fields = [record.get(name) for name in names]
            yield f"Line {line}", fields if chosen.dimensions else fields[0]

    values, gaps = stack(chosen.key, vectors())
    return Matrix(
        (len(values), values.shape[1]),
        values.__getitem__,
        (*notes, *gap_notes(chosen.key, gaps, len(values))),
        None if request.labels is None else as_label_list(request.labels, labels),
        names,
    )


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = dict(_fields(json.loads(line), ""))
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"Line {number} is truncated or is not JSON ({getattr(error, 'msg', error)}). "
                "Save one whole object or array on each line."
            ) from error
        yield number, record


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _fields(child, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        # An API's response lists its results. Several on one line stay together, as a matrix,
        # so that they are refused and not cut down to the first.
        results = defaultdict(list)
        for item in value:
            for key, child in _fields(item, name):
                results[key].append(child)
        for key, children in results.items():
            if len(value) == 1:
                yield key, children[0]
            elif isinstance(children[0], list | str):
                yield key, children
    else:
        yield name or "vector", value
