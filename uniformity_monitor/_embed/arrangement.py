"""Describe where a tensor keeps its samples, if it does not have one row for each."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Arrangement:
    axis: int = 0
    """The axis of the samples, which is 1 for a sequence model that puts time first."""
    is_blocked: bool = False
    """If a sample has several rows, whether all samples come once before any comes again."""
    has_copies: bool = False
    """Whether a sample's rows are equal, since one view replaced each of training's views."""

    def by_sample(self, tensor: Tensor, samples: int) -> Tensor:
        """Move the samples to axis 0. A sample's several rows become its tokens or positions."""
        rows = tensor.shape[self.axis]
        if rows == samples or rows % samples:
            return tensor.movedim(self.axis, 0)
        groups = self.grouped(tensor, samples)
        if self.has_copies:
            return groups[:, 0]
        return groups.transpose(1, 2) if tensor.ndim > 3 else groups.flatten(1, -2)

    def grouped(self, tensor: Tensor, samples: int) -> Tensor:
        """Return the tensor with the samples on axis 0 and each sample's rows on axis 1."""
        tensor = tensor.movedim(self.axis, 0)
        if self.is_blocked:
            return torch.unflatten(tensor, 0, (-1, samples)).transpose(0, 1)
        return torch.unflatten(tensor, 0, (samples, -1))
