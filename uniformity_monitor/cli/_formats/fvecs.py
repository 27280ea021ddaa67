"""Reads .fvecs, where each row is its length as an int32, and then that many float32 values."""

from pathlib import Path
from typing import Any

import numpy as np

from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._matrix import MAPPED_LIMIT, Matrix, Request, require_size


def read_fvecs(path: Path, request: Request) -> Matrix:
    """Memory-map the rows of an .fvecs file."""
    size = path.stat().st_size
    require_size(size, MAPPED_LIMIT, "The file")
    with path.open("rb") as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
    if width < 1 or size % (4 * (width + 1)):
        raise BadInput(
            f"The file is truncated, damaged or not an .fvecs file: its {size:,} bytes are not "
            f"whole rows of the {width:,} values that the first promises. Save or copy it again."
        )
    rows = np.memmap(path, "<f4", mode="r").reshape(-1, width + 1)

    def source(block: slice) -> Any:
        lengths = rows[block, 0].view("<i4")
        if len(wrong := np.flatnonzero(lengths != width)):
            raise BadInput(
                f"Row {(block.start or 0) + wrong[0] + 1:,} claims {lengths[wrong[0]]:,} values "
                f"and the first has {width:,}. Save vectors of one length."
            )
        return rows[block, 1:]

    return Matrix((len(rows), width), source)
