"""An all-gather of rows whose gradients flow back to the rank that owns them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_views(views: list[Tensor]) -> list[Tensor]:
    """Return each view with the rows of all ranks, in rank order.

    Ranks may hold any number of rows. Call on every rank.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return views
    # At least float32, in which the ranks' gradients can be summed without overflow.
    local = torch.stack([v.to(torch.promote_types(v.dtype, torch.float32)) for v in views], dim=1)
    gather: Callable[[Tensor, list[int]], Tensor] = _GatherRows.apply
    return list(gather(local, _row_counts(local)).unbind(1))


def _row_counts(local: Tensor) -> list[int]:
    """Return each rank's number of rows.

    Any other difference raises on all ranks, so that none is left waiting. Call on every rank.
    """
    layout = torch.tensor([*local.shape, 8 * local.element_size()], device=local.device)
    layouts = torch.stack(_all_gather(layout)).tolist()
    others = [tuple(rest) for _, *rest in layouts]
    if len(set(others)) > 1:
        raise ValueError(
            "With gather_distributed=True, ranks may differ only in their number of rows, got "
            f"(views, width, bits) of {others}."
        )
    return [count for count, *_ in layouts]


def _all_gather(x: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return parts


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, counts: list[int]) -> Tensor:
        start = sum(counts[: dist.get_rank()])
        ctx.own_rows = slice(start, start + len(local))
        # all_gather needs equal sizes.
        padded = local.new_zeros(max(*counts, 1), *local.shape[1:])
        padded[: len(local)] = local
        return torch.cat([part[:n] for part, n in zip(_all_gather(padded), counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on these rows. DDP then divides this sum by the world size.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[ctx.own_rows], None
