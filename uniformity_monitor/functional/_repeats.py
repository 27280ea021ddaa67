"""Count repeated rows by their hashes, with no host sync."""

import torch
from torch import Tensor

from uniformity_monitor.functional._rows import where_float64_works
from uniformity_monitor.functional._stack import lines_in_a_block

_GRID = 2.0**16
_ODD = -0x61C8864680B583EB


def row_hashes(z: Tensor) -> Tensor:
    """Return a hash of each row, or 0 for an unusable row.

    Rows that agree to 16 bits of their largest value get the same hash, because a straight-through
    quantiser's copies of one code differ in their last bits.
    """
    z = where_float64_works(z.detach())
    weights = hash_weights(z.shape[1] + 1, z.device)
    hashes = []
    for block in z.split(lines_in_a_block(z, z.shape[1])):
        x = block.to(torch.promote_types(z.dtype, torch.float32))
        largest = x.abs().amax(1, keepdim=True)
        # The offset keeps round values, such as 1, away from a change of scale.
        exponent = (largest.log2() + 0.37).floor().nan_to_num(0, 0, 0)
        cells = (x / exponent.exp2()).mul_(_GRID).round_().nan_to_num_(0, 0, 0)
        sums = (torch.cat([cells, exponent], 1).long().mul_(weights)).sum(1)
        hashes.append(sums.bitwise_or(1) * ((largest > 0) & largest.isfinite()).squeeze(1))
    return torch.cat(hashes)


def repeats(hashes: Tensor) -> Tensor:
    """Return the number of different rows, and the perplexity of their shares."""
    usable = hashes != 0
    sizes, count = group_sizes(hashes, usable).clamp_min(1), usable.sum().clamp_min(1)
    distinct = (usable / sizes).sum().round()
    return torch.stack([distinct, (count.double().log() - sizes.log().sum() / count).exp()])


def group_sizes(values: Tensor, counted: Tensor) -> Tensor:
    """Return how many counted values equal each counted value, and 0 for the others."""
    ordered, order = values.sort()
    before = torch.nn.functional.pad(counted.take(order).cumsum(0), (1, 0))
    first, last = (torch.searchsorted(ordered, values, right=side) for side in (False, True))
    return ((before.take(last) - before.take(first)) * counted).double()


def hash_weights(count: int, device: torch.device) -> Tensor:
    """Return odd pseudo-random integers. A longer list begins with a shorter one."""
    x = torch.arange(1, count + 1, device=device)
    for shift in (30, 27, 31):
        x = x * _ODD
        x = x.bitwise_xor(x.bitwise_right_shift(shift))
    return x.bitwise_or(1)
