"""The largest clump of rows, found around a few probes.

A row's kernel density cannot tell a clump from the middle of a narrow cone, so nearness is
measured against the rows' own spread instead.
"""

from collections.abc import Mapping
from typing import SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor._core.metric_table import DIFFERENT_INPUTS, REST_CLUMPED, TIGHT_CLUMP
from uniformity_monitor._measure.parts.row_info import RowInfo, column_blocks
from uniformity_monitor.functional._stack import Stack

PROBES = 48
"""The probes are evenly spaced in the rows' order, so about five fall in a clump of a tenth."""
CLUMP_RADIUS, TIGHT_RADIUS, POINT_RADIUS = 1 / 6, 1 / 18, 1 / 100
"""The radii, as shares of the root mean square distance between rows."""
ONE_CLASS = 0.75
"""A clump is ignored if one class's share in it is this far on the way from chance to 1."""
_ROUNDING = 1e-14


def probe(stack: Stack, order: Tensor, count: Tensor) -> dict[str, Tensor]:
    """Return the probes' indices, and their cosines with every row, on the device."""
    halves = torch.arange(1, 2 * PROBES, 2, device=order.device)
    probes = order.take(halves * count // (2 * PROBES))
    cosines = stack.lengths.new_zeros(PROBES, len(stack))
    for unit in map(stack.unit, column_blocks(stack)):
        cosines.addmm_(unit.index_select(0, probes), unit.T)
    return {"probes": probes, "probed": cosines}


def clump_metrics(
    host: Mapping[str, Tensor], info: RowInfo, spread: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the clump metrics and their reference values."""
    cosines, probes = host["probed"].numpy(), host["probes"].numpy().astype(np.intp)
    count = int(info.counted.sum())
    near, nearer, same = (
        (cosines >= 1 - radius**2 * spread - _ROUNDING) & info.counted
        for radius in (CLUMP_RADIUS, TIGHT_RADIUS, POINT_RADIUS)
    )
    sizes, tight, points = (_clump_sizes(each, info) for each in (near, nearer, same))
    largest = int(sizes.argmax())
    elsewhere = cosines[largest, probes] < 1 - CLUMP_RADIUS**2 * spread - _ROUNDING
    others = np.count_nonzero(near[elsewhere] & ~near[largest], axis=1)
    rest = count - int(np.count_nonzero(near[largest]))
    metrics = {
        "clump_share": _share_of_other_rows(sizes[largest], count),
        "point_share": _share_of_other_rows(points.max(), count),
    }
    reference: dict[str, float] = {DIFFERENT_INPUTS: count} if info.inputs is not None else {}
    if metrics["clump_share"]:
        reference[TIGHT_CLUMP] = _share_of_other_rows(tight.max(), count)
        reference[REST_CLUMPED] = _share_of_other_rows(
            np.median(others) if len(others) else 0, rest
        )
    return metrics, reference


def _share_of_other_rows(size: SupportsFloat, count: int) -> float:
    """Return a clump's share without its probe, so that a row which stands alone scores 0."""
    return max(float(size) - 1, 0) / max(count - 1, 1)


def _clump_sizes(near: NDArray[np.bool_], info: RowInfo) -> NDArray[np.intp]:
    """Return the number of rows around each probe, or 0 where they are mostly one class."""
    sizes = np.asarray(np.count_nonzero(near, axis=1))
    if info.labels is None:
        return sizes
    classes = np.unique(info.labels, return_inverse=True)[1]
    chance = np.bincount(classes, info.counted) / max(info.counted.sum(), 1)
    # Labels that are all the same explain nothing.
    enough = np.where(chance < 1, chance + ONE_CLASS * (1 - chance), np.inf)
    for index in np.flatnonzero(sizes):
        if (
            np.bincount(classes[near[index]], minlength=len(chance)) >= enough * sizes[index]
        ).any():
            sizes[index] = 0
    return sizes
