"""How much a sample's tokens differ from each other, and from other samples' in the same place."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uniformity_monitor.functional._rows import where_float64_works

PLACES = 6
"""How many of each sample's tokens are compared."""


def token_sums(tokens: Tensor) -> Tensor:
    """Return sums that add up over batches, for N×T×d tokens whose padding is zero.

    The row for each position holds the sum of its unit tokens, and then their number. The last row
    begins with the sum of the samples' spreads, and ends with their number.
    """
    tokens = where_float64_works(tokens.detach())
    tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    lengths = torch.linalg.vector_norm(tokens, dim=2, keepdim=True)
    real = lengths.nan_to_num(0, 0, 0) > 0
    unit = (tokens / lengths).nan_to_num_(0, 0, 0)
    sizes = real.sum((1, 2))
    squares = torch.linalg.vector_norm(unit.sum(1), dim=1).double().square()
    spreads = (1 - (squares - sizes) / (sizes * (sizes - 1))).nan_to_num(0, 0, 0) * (sizes > 1)
    by_place = torch.cat([unit.sum(0).double(), real.sum(0)], 1)
    between = by_place.new_zeros(tokens.shape[2] - 1)
    within = torch.cat([spreads.sum(0, keepdim=True), between, (sizes > 1).sum(0, keepdim=True)])
    unused = by_place.new_zeros(PLACES - len(by_place), by_place.shape[1])
    return torch.cat([by_place, unused, within.unsqueeze(0)])


def token_metrics(sums: NDArray[np.float64]) -> dict[str, float]:
    """Return the two token metrics, each of which is 1 minus a mean cosine."""
    by_place, sizes, (spreads, *_, samples) = sums[:-1, :-1], sums[:-1, -1], sums[-1]
    pairs = (sizes * (sizes - 1)).sum()
    if not samples or not pairs:
        return {}
    across = 1 - (np.square(by_place).sum() - sizes.sum()) / pairs
    return {"token_spread": max(spreads / samples, 0.0), "token_dependence": max(across, 0.0)}
