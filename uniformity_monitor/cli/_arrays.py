"""Readers of .npy, .npz, .pt and .safetensors. Headers are checked before any data is read."""

import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._matrix import LOADED_LIMIT, MAPPED_LIMIT, Matrix, require_size


@dataclass(frozen=True)
class _Entry:
    """An array as its header describes it."""

    shape: tuple[int, ...]
    dtype: str
    real: bool

    @property
    def is_matrix(self) -> bool:
        # Pooled feature maps are often saved as N×d×1×1.
        return self.real and len(self.shape) >= 2 and set(self.shape[2:]) <= {1}

    def __str__(self) -> str:
        return f"{self.dtype}, shape {self.shape}"


def read_npy(path: Path) -> Matrix:
    """The array in a .npy file, memory-mapped."""
    with _reading(".npy"):
        with path.open("rb") as file:
            entry, size = _npy_header(file)
            _require_matrix(entry)
            _require_whole(size, stored=path.stat().st_size - file.tell())
        require_size(size, MAPPED_LIMIT, "The array")
        return _matrix(entry, np.load(path, mmap_mode="r", allow_pickle=False).__getitem__)


def read_npz(path: Path, key: str | None) -> Matrix:
    """One array of a .npz archive. The others are never decompressed."""
    with _reading(".npz"), zipfile.ZipFile(path) as archive:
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
        key, notes = _choose(entries, key)
        _require_whole(*sizes[key])
        require_size(sizes[key][0], LOADED_LIMIT, f"Decompressed, the array {key!r}")
        with archive.open(members[key]) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        return _matrix(entries[key], array.__getitem__, notes)


def read_torch(path: Path, key: str | None) -> Matrix:
    """A tensor that torch.save wrote, alone or in nested dicts and lists."""
    with _reading("PyTorch"):
        size, mappable = _torch_size(path)
        require_size(size, MAPPED_LIMIT if mappable else LOADED_LIMIT, "Its content")
        tensors = dict(_named_tensors(_load_weights(path, mappable), (), set()))
        entries = {
            name: _Entry(tuple(t.shape), str(t.dtype).removeprefix("torch."), not t.is_complex())
            for name, t in tensors.items()
        }
        key, notes = _choose(entries, key)
        tensor = tensors[key].detach()
        if tensor.is_meta:
            raise BadInput("The tensor is on the meta device, so it has no values.")
        # A sparse or expanded tensor can stand for far more than the file holds.
        if (dense := tensor.numel() * tensor.element_size()) > size:
            require_size(dense, LOADED_LIMIT, "Expanded, the tensor")
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        return _matrix(entries[key], tensor.__getitem__, notes)


def read_safetensors(path: Path, key: str | None) -> Matrix:
    """One tensor of a .safetensors file, memory-mapped."""
    from safetensors import safe_open

    require_size(path.stat().st_size, MAPPED_LIMIT, "The file")
    with _reading(".safetensors"):
        # NumPy checks the header without the wait for torch, but it has no bfloat16.
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
        entries = {
            name: _Entry(tuple(s.get_shape()), s.get_dtype(), not s.get_dtype().startswith("C"))
            for name, s in slices.items()
        }
        key, notes = _choose(entries, key)
        with safe_open(path, framework="pt") as file:
            return _matrix(entries[key], file.get_tensor(key).__getitem__, notes)


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    """Each library has its own exceptions for a damaged file, and no list of them."""
    try:
        yield
    except (BadInput, ImportError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).split("\n")[0].split(". ")[0][:160] or type(error).__name__
        raise BadInput(
            f"The file is truncated, damaged or not a {kind} file ({reason}). "
            "Save or copy it again."
        ) from error


def _npy_header(file: IO[bytes]) -> tuple[_Entry, int]:
    """The array that follows, and the bytes that it should take."""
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
    return _Entry(shape, dtype.name, dtype.kind in "biuf"), math.prod(shape) * dtype.itemsize


def _require_whole(promised: int, stored: int) -> None:
    sizes = f"its header promises {promised:,} bytes of data, and it holds {stored:,}"
    if stored < promised:
        raise BadInput(f"The array is truncated: {sizes}. Save or copy it again.")
    if stored > promised:
        raise BadInput(
            f"The array is followed by more data: {sizes}. If batches were saved one after "
            "another, concatenate them and save once."
        )


def _torch_size(path: Path) -> tuple[int, bool]:
    """The bytes that the file unpacks to, and whether they can be memory-mapped."""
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
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise BadInput(
            f"The file holds {f'the pickled object {found[1]}' if found else 'other data'} rather "
            "than only tensors. Objects are never unpickled, since that can run code. "
            "Save the embeddings alone with torch.save(torch.as_tensor(z), path)."
        ) from error


def _named_tensors(
    value: object, path: tuple[object, ...], seen: set[int]
) -> Iterator[tuple[str, Any]]:
    from torch import Tensor

    if isinstance(value, Tensor):
        yield ".".join(map(str, path)), value
    # A pickle can refer to one list many times over, or to itself.
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(child, (*path, name), seen)


def _choose(entries: Mapping[str, _Entry], key: str | None) -> tuple[str, tuple[str, ...]]:
    """The key to read, and a note if that was a choice."""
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


def _require_matrix(entry: _Entry) -> None:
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


def _matrix(entry: _Entry, source: Callable[[slice], Any], notes: tuple[str, ...] = ()) -> Matrix:
    rows, width = entry.shape[:2]
    return Matrix((rows, width), lambda block: source(block).reshape(-1, width), notes)
