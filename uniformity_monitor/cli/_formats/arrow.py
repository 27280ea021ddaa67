"""Reads Parquet and Arrow IPC. One pass checks every row, and a second yields blocks of rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uniformity_monitor._core.extras import require_extra
from uniformity_monitor.cli import _vectors as vectors
from uniformity_monitor.cli._columns import UNSEEN, Candidate, choose_field
from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._labels import as_label_list
from uniformity_monitor.cli._matrix import (
    LOADED_LIMIT,
    MAPPED_LIMIT,
    Matrix,
    Request,
    reading,
    require_size,
)
from uniformity_monitor.cli._vectors import SAMPLE_ROWS

Batches = Callable[[Sequence[str] | None, int], Iterator[Any]]
"""Given column names and a row count, yields record batches of at most that many rows."""

_BATCH_VALUES = 2**21
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_parquet(path: Path, request: Request) -> Matrix:
    require_extra("pyarrow", "arrow", "Reading Parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    def batches(names: Sequence[str] | None, rows: int) -> Iterator[Any]:
        # A buffer keeps a large row group from being read whole.
        with pa.OSFile(str(path)) as source:
            file = pq.ParquetFile(source, buffer_size=2**16, pre_buffer=False)
            fields = file.schema_arrow.names
            if names is not None:
                roots = {n[:end] for n in names for end, c in enumerate(f"{n}.") if c == "."}
                fields = [field for field in fields if field in roots]
            _require_small_batches(file.metadata, rows, None if names is None else tuple(fields))
            yield from file.iter_batches(rows, columns=fields, use_threads=False)

    return _read(path, "Parquet", batches, request, mapped=0)


def read_arrow(path: Path, request: Request) -> Matrix:
    """Read an IPC file such as Feather, or a stream such as Hugging Face datasets saves."""
    require_extra("pyarrow", "arrow", "Reading Arrow")
    import pyarrow as pa

    def batches(names: Sequence[str] | None, rows: int) -> Iterator[Any]:
        with pa.memory_map(str(path)) as source:
            if source.read_at(6, 0) == b"ARROW1":
                file = pa.ipc.open_file(source)
                whole = map(file.get_batch, range(file.num_record_batches))
            elif source.read_at(8, max(source.size() - 8, 0)) == _END_OF_STREAM:
                whole = pa.ipc.open_stream(source)
            else:
                raise ValueError("it has no end marker")
            for batch in whole:
                # pyarrow trusts the offsets in the file, and would crash on damaged ones.
                batch.validate(full=True)
                yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))

    return _read(path, "Arrow", batches, request, mapped=path.stat().st_size)


def _read(path: Path, kind: str, batches: Batches, request: Request, *, mapped: int) -> Matrix:
    require_size(path.stat().st_size, MAPPED_LIMIT, "The file")
    with reading(kind, mapped=mapped):
        sample = _sample(batches(None, SAMPLE_ROWS))
        chosen, notes = choose_field(sample, request)
        firsts = map(vectors.as_vector, chosen.columns[0].values)
        guess = max([chosen.width, *(len(v) for v in firsts if v is not None)]) or 4096
        size = max(_BATCH_VALUES // guess, 1)

        def blocks(width: int) -> Iterator[tuple[NDArray[Any], int]]:
            start = 0
            for batch in batches(chosen.names, size):
                block, gaps = _block(_columns(batch), chosen, start, width)
                yield block, gaps
                start, width = start + len(block), block.shape[1]

        rows = width = gaps = 0
        for block, missing in blocks(0):
            rows, width, gaps = rows + len(block), block.shape[1], gaps + missing
            require_size(rows * width * block.itemsize, MAPPED_LIMIT, "Decompressed, the column")
        notes += vectors.gap_notes(chosen.key, gaps, rows)
        labels = None
        if (key := request.labels) is not None:
            require_size(rows * 8, LOADED_LIMIT, f"In memory, {key!r}")
            parts = (_columns(batch)[key].to_pylist() for batch in batches([key], size))
            labels = as_label_list(key, [label for part in parts for label in part])
    source = _stream_slicer(lambda: (block for block, _ in blocks(width)), rows)
    return Matrix((rows, width), source, tuple(notes), labels, chosen.names)


def _require_small_batches(metadata: Any, rows: int, fields: tuple[str, ...] | None) -> None:
    """Raise if a decompressed batch is too large. Repeated values compress to almost nothing."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        values = sum(
            c.num_values for c in chunks if not fields or c.path_in_schema.startswith(fields)
        )
        share = min(rows / max(group.num_rows, 1), 1)
        require_size(int(4 * values * share), LOADED_LIMIT, "Decompressed, a block of rows")


def _columns(batch: Any) -> dict[str, Any]:
    """Return a batch's arrays by name, with those in a struct under names such as `a.b`."""
    import pyarrow as pa

    def leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(array, pa.ExtensionArray):
            shape = getattr(array.type, "shape", None) or [1]
            array = array.storage
            # A tensor is stored flat. As a list of lists, a matrix cannot pass for a vector.
            if (count := math.prod(shape) // max(shape)) > 1:
                rows = pa.FixedSizeListArray.from_arrays(array.flatten(), max(shape))
                array = pa.FixedSizeListArray.from_arrays(rows, count)
        if pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from leaves(f"{name}.{field.name}", child)
        else:
            yield name, array

    pairs = zip(batch.schema.names, batch.columns, strict=True)
    return dict(leaf for name, array in pairs for leaf in leaves(name, array))


def _sample(batches: Iterator[Any]) -> dict[str, list[Any]]:
    import pyarrow as pa

    sample: dict[str, list[Any]] = {}
    floats, rows = set(), 0
    for batch in batches:
        for name, array in _columns(batch).items():
            # Not every timestamp can be converted to a Python value.
            values = ["a time"] if pa.types.is_temporal(array.type) else array.to_pylist()
            sample.setdefault(name, []).extend(values)
            if _is_list(array.type) and pa.types.is_floating(array.type.value_type):
                floats.add(name)
        if (rows := rows + len(batch)) >= SAMPLE_ROWS:
            break
    if not rows:
        raise BadInput("The table has no rows. Save a row for each sample.")
    # Where the first rows are null, the type still shows a column of vectors.
    return sample | {n: [UNSEEN] for n in floats if all(map(vectors.is_gap, sample[n]))}


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _block(
    columns: dict[str, Any], chosen: Candidate, start: int, width: int
) -> tuple[NDArray[Any], int]:
    """Return a batch's rows and its number of gaps. `width` is 0 until a vector is seen."""
    names = chosen.names
    if chosen.dimensions:
        if wrong := [name for name in names if not _is_number(columns[name].type)]:
            raise BadInput(f"Column {wrong[0]!r} does not hold numbers. Pass --drop {wrong[0]!r}.")
        return np.column_stack([columns[p].to_numpy(zero_copy_only=False) for p in names]), 0
    array = columns[names[0]]
    if not (_is_list(array.type) and _is_number(array.type.value_type)):
        places = (f"Row {start + row + 1:,}" for row in range(len(array)))
        return vectors.stack(chosen.key, zip(places, array.to_pylist(), strict=True), width)
    import pyarrow.compute as pc

    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    filled = lengths > 0
    width = width or int(lengths[filled.argmax()])
    if len(odd := np.flatnonzero(filled & (lengths != width))):
        where = f"Row {start + odd[0] + 1:,}, column {chosen.key!r}"
        raise vectors.length_error(where, lengths[odd[0]], width)
    values = array.flatten().to_numpy(zero_copy_only=False).reshape(filled.sum(), width)
    return vectors.with_gaps(values, filled), int((~filled).sum())


def _stream_slicer(
    blocks: Callable[[], Iterator[NDArray[Any]]], rows: int
) -> Callable[[slice], Any]:
    """Return a function that slices rows out of a stream, and restarts it to go back."""
    remaining, held, first = blocks(), np.empty((0, 0)), 0

    def source(block: slice) -> Any:
        nonlocal remaining, held, first
        start, stop, _ = block.indices(rows)
        if start < first:
            remaining, held, first = blocks(), held[:0], 0
        parts = [held[start - first : stop - first]]
        while first + len(held) < stop:
            first, held = first + len(held), next(remaining)
            parts.append(held[max(start - first, 0) : stop - first])
        return np.concatenate([part for part in parts if len(part)])

    return source
