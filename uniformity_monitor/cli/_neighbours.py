"""Measures how many nearest neighbours two embeddings of the same samples share."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor.cli._matrix import Matrix
from uniformity_monitor.functional._neighbours import cosine_strips, with_positions
from uniformity_monitor.functional._stack import Stack

NEIGHBOURS = 10
_MOST_SAMPLES, _MOST_VALUES, _BLOCK_VALUES = 4096, 2**25, 2**22


@dataclass(frozen=True)
class NeighbourOverlap:
    share: float
    chance: float
    samples: int

    def __str__(self) -> str:
        return (
            f"{self.share:.1%} of each sample's {NEIGHBOURS} nearest neighbours are kept, among "
            f"{self.samples:,} samples (chance is {self.chance:.1%})."
        )


def neighbours_kept(new: Matrix, baseline: Matrix) -> NeighbourOverlap | None:
    """Compare neighbours by cosine. Return None if too few samples are usable in both."""
    rows, most = new.shape[0], _MOST_VALUES // max(new.shape[1], baseline.shape[1])
    chosen = np.sort(np.random.RandomState(0).permutation(rows)[: min(most, _MOST_SAMPLES)])
    both = [_rows_at(matrix, chosen) for matrix in (new, baseline)]
    usable = both[0].usable & both[1].usable
    if (samples := int(usable.sum())) <= 2 * NEIGHBOURS:
        return None
    ours, theirs = (_nearest(each.where(usable)) for each in both)
    share = (ours.unsqueeze(2) == theirs.unsqueeze(1)).any(2).double().mean()
    return NeighbourOverlap(float(share), NEIGHBOURS / (samples - 1), samples)


def _rows_at(matrix: Matrix, chosen: np.ndarray) -> Stack:
    size = max(_BLOCK_VALUES // matrix.shape[1], 1)
    blocks = (
        matrix.floats(slice(start, start + size))[chosen[chosen // size == start // size] - start]
        for start in (size * np.unique(chosen // size)).tolist()
    )
    return Stack.of(torch.cat([block.double() for block in blocks]))


def _nearest(rows: Stack) -> Tensor:
    strips = with_positions(cosine_strips(rows, rows), torch.arange(len(rows)))
    others = (cosines.scatter_(1, own, -torch.inf) for own, cosines in strips)
    return torch.cat([cosines.topk(NEIGHBOURS).indices for cosines in others])
