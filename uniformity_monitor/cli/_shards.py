"""Reads a folder of files as one matrix."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from uniformity_monitor.cli._console import BadInput, listing
from uniformity_monitor.cli._formats import FORMATS
from uniformity_monitor.cli._matrix import Matrix, require_same_order


def shards_in(folder: Path) -> list[Path]:
    """Return the folder's data files, with `part-2` before `part-10` and without Spark's `_*`."""
    files = [p for p in folder.iterdir() if p.is_file() and not p.name.startswith((".", "_"))]
    shards = sorted((p for p in files if p.suffix.lower() in FORMATS), key=_natural_sort_key)
    suffixes = sorted({shard.suffix.lower() for shard in shards})
    if not shards:
        raise BadInput(f"{folder} holds no file of embeddings. Its own folders are not searched.")
    if len(suffixes) > 1:
        raise BadInput(
            f"{folder} holds files of several formats: {listing(suffixes)}. Keep only the shards "
            "in it."
        )
    return shards


def join_shards(shards: Sequence[Path], read: Callable[[Path], Matrix]) -> Matrix:
    """Concatenate the shards. Only one is open at a time, since a reader may load it whole."""
    opened = lru_cache(1)(read)
    shapes: list[tuple[int, int]] = []
    notes: dict[str, None] = {}
    labels: list[object] = []
    dimensions = opened(shards[0]).dimensions
    for shard in shards:
        matrix = opened(shard)
        require_same_order(f"{shard} and {shards[0].name}", matrix.dimensions, dimensions)
        shapes.append(matrix.shape)
        notes |= dict.fromkeys(matrix.notes)
        labels += matrix.labels or ()
        if matrix.shape[1] != shapes[0][1]:
            raise BadInput(
                f"{shard} has {matrix.shape[1]:,} columns, and {shards[0].name} has "
                f"{shapes[0][1]:,}. Keep only one model's shards in the folder."
            )
    *starts, rows = accumulate((shape[0] for shape in shapes), initial=0)

    def source(block: slice) -> Any:
        import torch

        first, end, _ = block.indices(rows)
        parts = [
            opened(shard).floats(slice(max(first - start, 0), min(end - start, height)))
            for shard, start, (height, _) in zip(shards, starts, shapes, strict=True)
            if start < end and first < start + height
        ]
        return torch.cat(parts)

    order = f"Joined {len(shards):,} shards, from {shards[0].name} to {shards[-1].name}."
    return Matrix((rows, shapes[0][1]), source, (order, *notes), labels or None, dimensions)


def _natural_sort_key(path: Path) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path.name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name
