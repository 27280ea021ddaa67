"""Where a tensor keeps its samples, when it does not give each one row."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Arrangement:
    axis: int = 0
    """1 for a sequence model that puts time first."""
    is_blocked: bool = False
    """If a sample has several rows, whether all samples come once before any comes again."""
    has_copies: bool = False
    """Whether a sample's rows are equal, since the one view stood for each of training's."""

    def by_sample(self, tensor: Tensor, samples: int) -> Tensor:
        """With the samples first. A sample's several rows become its tokens, or its maps."""
        rows = tensor.shape[self.axis]
        if rows == samples or rows % samples:
            return tensor.movedim(self.axis, 0)
        groups = self.grouped(tensor, samples)
        if self.has_copies:
            return groups[:, 0]
        return groups.transpose(1, 2) if tensor.ndim > 3 else groups.flatten(1, -2)

    def grouped(self, tensor: Tensor, samples: int) -> Tensor:
        """With the samples first, and each sample's rows second."""
        tensor = tensor.movedim(self.axis, 0)
        if self.is_blocked:
            return torch.unflatten(tensor, 0, (-1, samples)).transpose(0, 1)
        return torch.unflatten(tensor, 0, (samples, -1))
