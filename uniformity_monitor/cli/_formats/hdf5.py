"""Reads one HDF5 dataset, from any group. Data that is stored in another file is never opened."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from uniformity_monitor._core.extras import require_extra
from uniformity_monitor.cli._arrays import ArrayInfo, as_matrix, choose_array, load_labels
from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._matrix import (
    LOADED_LIMIT,
    MAPPED_LIMIT,
    Matrix,
    Request,
    reading,
    require_size,
)

_IN_ANOTHER_FILE = "is stored in another file, which is never opened. Inspect that file instead"
_NOT_A_MATRIX = "holds records or rows of varying length. Save the vectors as an N×d dataset"


def read_hdf5(path: Path, request: Request) -> Matrix:
    """Open a dataset of an HDF5 file, to be read block by block."""
    require_extra("h5py", "hdf5", "Reading HDF5")
    import h5py

    key, label_key = (name and name.lstrip("/") for name in (request.key, request.labels))
    with reading("HDF5"), h5py.File(path, "r") as file:
        entries, unreadable = _contents(file)
        for name, why in unreadable.items():
            # With no key, the unreadable dataset may be the embedding, and not the only matrix.
            if key is None or name in (key, label_key):
                others = listing([repr(other) for other in entries])
                choice = f", or choose with --key among {others}" * bool(others and key is None)
                raise BadInput(f"{name!r} {why}{choice}.")
        key, notes = choose_array(entries, key)
        _require_readable(file[key], MAPPED_LIMIT)

        def load(name: str) -> Any:
            return _values(_require_readable(file[name], LOADED_LIMIT), slice(None))

        labels = load_labels(label_key, entries, entries[key], load)

    def source(block: slice) -> Any:
        with reading("HDF5"), h5py.File(path, "r") as file:
            return _values(file[key], block)

    return as_matrix(entries[key], source, notes, labels)


def _values(data: Any, rows: slice) -> Any:
    try:
        return data[rows]
    except OSError:
        # A filter reports a failed allocation as it reports damage. If memory is the cause, this
        # raises MemoryError: gzip's buffer doubles as it grows, and is copied when it does.
        np.empty(3 * _chunk_bytes(data), np.uint8)
        raise


def _chunk_bytes(data: Any) -> int:
    return int(math.prod(data.chunks or ()) * data.dtype.itemsize)


def _contents(file: Any) -> tuple[dict[str, ArrayInfo], dict[str, str]]:
    """Return the readable datasets, and the reason why each other one cannot be read."""
    import h5py

    names: list[bytes] = []
    file.id.links.visit(names.append)
    entries, unreadable = {}, {}
    for name in (name.decode() for name in names):
        link = file.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            unreadable[name] = _IN_ANOTHER_FILE
        # A soft link can lead through an external one, and its target is listed anyway.
        if not isinstance(link, h5py.HardLink) or not isinstance(data := file[name], h5py.Dataset):
            continue
        # Even the shape of a virtual dataset can open its sources.
        if data.is_virtual or data.external:
            unreadable[name] = _IN_ANOTHER_FILE
        elif h5py.check_string_dtype(data.dtype):
            entries[name] = ArrayInfo(data.shape or (), "text", False)
        elif h5py.check_vlen_dtype(data.dtype) or any(
            data.dtype[field].shape for field in data.dtype.names or ()
        ):
            unreadable[name] = _NOT_A_MATRIX
        else:
            shape, dtype = (*(data.shape or ()), *data.dtype.shape), data.dtype.base
            entries[name] = ArrayInfo(shape, dtype.name, dtype.kind in "biuf")
    return entries, unreadable


def _require_readable(data: Any, limit: int) -> Any:
    name = repr(data.name.lstrip("/"))
    require_size(data.nbytes, limit, f"The dataset {name}")
    require_size(_chunk_bytes(data), LOADED_LIMIT, f"Decompressed, a chunk of {name}")
    # HDF5 reads what was never written as zeros, which would pass for a collapse.
    if data.chunks:
        chunks = math.prod(-(-n // each) for n, each in zip(data.shape, data.chunks, strict=True))
        unwritten = data.id.get_num_chunks() < chunks
    else:
        unwritten = data.size and not data.id.get_storage_size()
    if unwritten:
        raise BadInput(
            f"The dataset {name} has the shape {data.shape}, but not all of it was written. "
            "Finish writing it, or resize it to the rows that were."
        )
    return data
