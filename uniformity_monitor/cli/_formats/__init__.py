"""The reader for each extension. pyarrow, h5py and torch load only when a file needs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from uniformity_monitor.cli import _arrays as arrays
from uniformity_monitor.cli._formats.arrow import read_arrow, read_parquet
from uniformity_monitor.cli._formats.fvecs import read_fvecs
from uniformity_monitor.cli._formats.hdf5 import read_hdf5
from uniformity_monitor.cli._formats.json_lines import read_json_lines
from uniformity_monitor.cli._formats.text import has_vector_column, read_text
from uniformity_monitor.cli._formats.words import read_words
from uniformity_monitor.cli._matrix import Matrix, Request

__all__ = ["FORMATS"]


@dataclass(frozen=True)
class Format:
    """A reader, and whether --key (`has_keys`) and --keep and --drop (`has_columns`) apply."""

    read: Callable[[Path, Request], Matrix]
    has_keys: Callable[[Path], bool] = lambda _: True
    has_columns: bool = False


FORMATS: Mapping[str, Format] = {
    suffix: form
    for suffixes, form in {
        ".npy": Format(arrays.read_npy, has_keys=lambda _: False),
        ".npz": Format(arrays.read_npz),
        ".pt .pth": Format(arrays.read_torch),
        ".safetensors": Format(arrays.read_safetensors),
        ".h5 .hdf5 .hdf": Format(read_hdf5),
        ".parquet .pq": Format(read_parquet, has_columns=True),
        ".arrow .arrows .feather .ipc": Format(read_arrow, has_columns=True),
        ".jsonl .ndjson": Format(read_json_lines, has_columns=True),
        ".csv .tsv .txt": Format(read_text, has_keys=has_vector_column, has_columns=True),
        ".vec": Format(read_words, has_keys=lambda _: False),
        ".fvecs": Format(read_fvecs, has_keys=lambda _: False),
    }.items()
    for suffix in suffixes.split()
}
