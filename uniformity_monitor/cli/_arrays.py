"""Readers of .npy, .npz, .pt and .safetensors. Headers are checked before any data is read."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._labels import as_label_list, require_label_key
from uniformity_monitor.cli._matrix import (
    LOADED_LIMIT,
    MAPPED_LIMIT,
    Matrix,
    Request,
    reading,
    require_size,
)


@dataclass(frozen=True)
class ArrayInfo:
    """The shape and type of an array, from its header."""

    shape: tuple[int, ...]
    dtype: str
    real: bool

    @property
    def is_matrix(self) -> bool:
        # Pooled feature maps are often saved as N×d×1×1.
        return self.real and len(self.shape) >= 2 and set(self.shape[2:]) <= {1}

    def __str__(self) -> str:
        return f"{self.dtype}, shape {self.shape}"


def read_npy(path: Path, request: Request) -> Matrix:
    """Memory-map the array in a .npy file."""
    with reading(".npy"):
        with path.open("rb") as file:
            entry, size = _npy_header(file)
            _require_matrix(entry)
            _require_promised_size(size, stored=path.stat().st_size - file.tell())
        require_size(size, MAPPED_LIMIT, "The array")
        return as_matrix(entry, np.load(path, mmap_mode="r", allow_pickle=False).__getitem__)


def read_npz(path: Path, request: Request) -> Matrix:
    """Load one array of a .npz archive, without decompressing the others."""
    with reading(".npz"), zipfile.ZipFile(path) as archive:
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        entries, sizes = {}, {}
        for name, member in members.items():
            with archive.open(member) as file:
                entries[name], size = _npy_header(file)
                sizes[name] = size, member.file_size - file.tell()
        key, notes = choose_array(entries, request.key)

        def load(name: str) -> Any:
            _require_promised_size(*sizes[name])
            require_size(sizes[name][0], LOADED_LIMIT, f"Decompressed, the array {name!r}")
            with archive.open(members[name]) as file:
                return np.lib.format.read_array(file, allow_pickle=False)

        labels = load_labels(request.labels, entries, entries[key], load)
        return as_matrix(entries[key], load(key).__getitem__, notes, labels)


def read_torch(path: Path, request: Request) -> Matrix:
    """Read a tensor that torch.save wrote, alone or in nested dicts and lists."""
    with reading("PyTorch", mapped=path.stat().st_size):
        size, mappable = _torch_size(path)
        require_size(size, MAPPED_LIMIT if mappable else LOADED_LIMIT, "Its content")
        parts = dict(_named_parts(_load_weights(path, mappable), (), set()))
        tensors = {name: part for name, part in parts.items() if not isinstance(part, list)}
        entries = {
            name: ArrayInfo(tuple(t.shape), str(t.dtype).removeprefix("torch."), not t.is_complex())
            for name, t in tensors.items()
        }
        key, notes = choose_array(entries, request.key)
        tensor = tensors[key].detach()
        if tensor.is_meta:
            raise BadInput("The tensor is on the meta device, so it has no values.")
        # A sparse or expanded tensor can stand for far more than the file holds.
        if (dense := tensor.numel() * tensor.element_size()) > size:
            require_size(dense, LOADED_LIMIT, "Expanded, the tensor")
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        lists = {
            name: ArrayInfo((len(parts[name]),), "list", False) for name in parts.keys() - tensors
        }
        labels = load_labels(request.labels, entries | lists, entries[key], parts.__getitem__)
        return as_matrix(entries[key], tensor.__getitem__, notes, labels)


def read_safetensors(path: Path, request: Request) -> Matrix:
    """Memory-map one tensor of a .safetensors file."""
    from safetensors import safe_open

    require_size(path.stat().st_size, MAPPED_LIMIT, "The file")
    with reading(".safetensors", mapped=path.stat().st_size):
        # NumPy checks the header without importing torch, but it cannot load bfloat16.
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
        entries = {
            name: ArrayInfo(tuple(s.get_shape()), s.get_dtype(), not s.get_dtype().startswith("C"))
            for name, s in slices.items()
        }
        key, notes = choose_array(entries, request.key)
        with safe_open(path, framework="pt") as file:
            labels = load_labels(request.labels, entries, entries[key], file.get_tensor)
            return as_matrix(entries[key], file.get_tensor(key).__getitem__, notes, labels)


def _npy_header(file: IO[bytes]) -> tuple[ArrayInfo, int]:
    """Read a .npy header, and return the array's description and its size in bytes."""
    npy = np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    # NumPy reads as long a header as the file claims before it checks the length.
    if not first_version:
        length = int.from_bytes(file.read(4), "little")
        if length > 2**20:
            raise ValueError(f"its header claims to be {length:,} bytes long")
        file.seek(-4, 1)
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return ArrayInfo(shape, dtype.name, dtype.kind in "biuf"), math.prod(shape) * dtype.itemsize


def _require_promised_size(promised: int, stored: int) -> None:
    sizes = f"its header promises {promised:,} bytes of data, and it holds {stored:,}"
    if stored < promised:
        raise BadInput(f"The array is truncated: {sizes}. Save or copy it again.")
    if stored > promised:
        raise BadInput(
            f"The array is followed by more data: {sizes}. If batches were saved one after "
            "another, concatenate them and save once."
        )


def _torch_size(path: Path) -> tuple[int, bool]:
    """Return the file's unpacked size, and whether its data can be memory-mapped."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return path.stat().st_size, False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    # torch would map compressed bytes as if they were values.
    stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    return sum(member.file_size for member in members), stored


def _load_weights(path: Path, mmap: bool) -> object:
    import torch

    try:
        with warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        found: list[str] = []
        with suppress(ValueError, pickle.UnpicklingError):  # Only the zip format can be scanned.
            found = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise BadInput(
            f"The file holds {f'the pickled object {found[0]}' if found else 'other data'} rather "
            "than only tensors. Objects are never unpickled, since that can run code. "
            "Save the embeddings alone with torch.save(torch.as_tensor(z), path)."
        ) from error


def _named_parts(
    value: object, path: tuple[object, ...], seen: set[int]
) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, and each list of words or numbers (possible labels), with its key."""
    from torch import Tensor

    if isinstance(value, Tensor):
        yield ".".join(map(str, path)), value
    # A pickle can refer to one list many times over, or to itself.
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        if not isinstance(value, Mapping) and all(isinstance(v, str | int | float) for v in value):
            yield ".".join(map(str, path)), list(value)
            return
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_parts(child, (*path, name), seen)


def choose_array(entries: Mapping[str, ArrayInfo], key: str | None) -> tuple[str, tuple[str, ...]]:
    """Return the key of the array to read, and a note if it was chosen among several."""
    if not entries:
        raise BadInput("The file holds no arrays. Save the embeddings as an N×d matrix.")
    by_use = sorted(entries, key=lambda name: not entries[name].is_matrix)
    contents = listing([f"{name!r} ({entries[name]})" for name in by_use], most=40)
    notes: tuple[str, ...] = ()
    if key is None and len(entries) == 1:
        key = by_use[0]
    elif key is None:
        # Labels are often saved as N×1.
        matrices = [name for name, e in entries.items() if e.is_matrix and min(e.shape[:2]) > 1]
        if not matrices:
            raise BadInput(f"The file holds no N×d matrix of numbers, only {contents}.")
        if len(matrices) > 1:
            raise BadInput(f"The file holds several matrices. Choose one with --key: {contents}.")
        key, notes = matrices[0], (f"Took {matrices[0]!r}, the only matrix among {contents}.",)
    elif key not in entries:
        raise BadInput(f"The file has no key {key!r}. It holds {contents}.")
    _require_matrix(entries[key])
    return key, notes


def load_labels(
    key: str | None, entries: Mapping[str, ArrayInfo], matrix: ArrayInfo, load: Callable[[str], Any]
) -> list[object] | None:
    """Load the labels under `key`, after checking their shape."""
    if key is None:
        return None
    require_label_key(key, list(entries))
    entry, rows = entries[key], matrix.shape[0]
    if entry.shape not in ((rows,), (rows, 1)) or entry.dtype == "object":
        raise BadInput(
            f"{key!r} ({entry}) is not one number or word for each of {rows:,} rows. Save the "
            "labels as a vector of numbers or strings; for one-hot labels, their argmax."
        )
    require_size(rows * 8, LOADED_LIMIT, f"In memory, {key!r}")
    values = load(key)
    return as_label_list(key, values if isinstance(values, list) else values.reshape(-1).tolist())


def _require_matrix(entry: ArrayInfo) -> None:
    if entry.dtype == "object":
        raise BadInput(
            "The array holds pickled Python objects, which are never loaded, since that can run "
            "code. Save an N×d array of numbers, such as np.stack(rows)."
        )
    if not entry.real:
        raise BadInput(f"The array ({entry}) does not hold real numbers. Save it as floats.")
    if not entry.is_matrix:
        raise BadInput(
            f"The array ({entry}) is not an N×d matrix. Pool, flatten or stack it to one row for "
            "each sample, and save each view on its own."
        )


def as_matrix(
    entry: ArrayInfo,
    source: Callable[[slice], Any],
    notes: tuple[str, ...] = (),
    labels: list[object] | None = None,
) -> Matrix:
    rows, width = entry.shape[:2]
    return Matrix((rows, width), lambda block: source(block).reshape(-1, width), notes, labels)
