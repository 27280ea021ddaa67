"""Losses that keep embeddings from collapsing. Each is added to the objective and minimised.

They take raw embeddings and normalise the rows themselves. With `gather_distributed=True` a loss
is computed over the rows of all ranks, and DDP's averaged gradient is that of one process
holding all the rows. Every rank must then call the loss, and its backward pass, at every step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uniformity_monitor import functional
from uniformity_monitor._core.gather import gather_views
from uniformity_monitor.functional._rows import (
    pooled,
    require_matrix,
    require_view_list,
    require_views,
)

__all__ = ["AlignmentUniformityLoss", "IVNELoss", "VNELoss", "WassersteinLoss", "linear_weight"]


class _Loss(nn.Module):
    def __init__(self, *, gather_distributed: bool = False) -> None:
        super().__init__()
        self.gather_distributed = gather_distributed

    @property
    def _min_rows(self) -> int:
        # A rank may hold few rows or none. `functional` checks the total.
        return 0 if self.gather_distributed else 2

    def _gathered(self, views: list[Tensor]) -> list[Tensor]:
        return gather_views(views) if self.gather_distributed else views

    def _all_rows(self, z: Tensor, z2: Tensor | None) -> Tensor:
        if z2 is None:
            return self._gathered([require_matrix(z, min_rows=self._min_rows)])[0]
        require_views(z, z2, min_rows=self._min_rows)
        return pooled(self._gathered([z, z2]))


class WassersteinLoss(_Loss):
    """W₂ from the rows' Gaussian fit to N(0, I/d), between 0 and √2 (Fang et al., 2024).

    Args:
        gather_distributed: Use the rows of all ranks.

    >>> round(WassersteinLoss()(torch.eye(4), -torch.eye(4)).item(), 5)
    0.0
    """

    def forward(self, z: Tensor, z2: Tensor | None = None) -> Tensor:
        """The loss of one N×d view, or of the rows of two views together."""
        return functional.wasserstein_uniformity(self._all_rows(z, z2))


class VNELoss(_Loss):
    """The von Neumann entropy as a regulariser of either sign (Kim et al., 2023).

    Args:
        raise_rank: True gives −VNE, which raises the rank (VNE⁺). False gives +VNE, which lowers
            it (VNE⁻).
        gather_distributed: Use the rows of all ranks.

    >>> round(VNELoss()(torch.eye(4)).item(), 4)
    -1.3863
    """

    def __init__(self, *, raise_rank: bool = True, gather_distributed: bool = False) -> None:
        super().__init__(gather_distributed=gather_distributed)
        if not isinstance(raise_rank, bool):
            raise TypeError(
                f"`raise_rank` must be True (VNE⁺) or False (VNE⁻), got {raise_rank!r}."
            )
        self.raise_rank = raise_rank

    def forward(self, z: Tensor, z2: Tensor | None = None) -> Tensor:
        """The loss of one N×d view, or of the rows of two views together."""
        entropy = functional.von_neumann_entropy(self._all_rows(z, z2))
        return -entropy if self.raise_rank else entropy


class IVNELoss(_Loss):
    """I-VNE⁺, a whole self-supervised objective: −α₁·(mean cosine) − α₂·(mean VNE of each view).

    The cosine pairs each of the first two views with every later view (Kim et al., 2023).

    Args:
        invariance_weight: α₁. None takes log N, with N counted over all ranks if they are gathered.
        entropy_weight: α₂.
        gather_distributed: Use the rows of all ranks.

    >>> round(IVNELoss()([torch.eye(4), torch.eye(4)]).item() / math.log(4), 4)
    -2.0
    """

    def __init__(
        self,
        *,
        invariance_weight: float | None = None,
        entropy_weight: float = 1.0,
        gather_distributed: bool = False,
    ) -> None:
        super().__init__(gather_distributed=gather_distributed)
        if invariance_weight is not None:
            _require_non_negative(invariance_weight=invariance_weight)
        _require_non_negative(entropy_weight=entropy_weight)
        self.invariance_weight = invariance_weight
        self.entropy_weight = entropy_weight

    def forward(self, views: Sequence[Tensor] | Tensor) -> Tensor:
        """The loss of V ≥ 2 views: a sequence of N×d tensors, or one V×N×d tensor."""
        zs = self._gathered(require_view_list(views, min_rows=self._min_rows))
        distance = _mean([functional.alignment(zs[i], z) for i in (0, 1) for z in zs[i + 1 :]])
        cosine = 1 - distance / 2
        entropy = _mean([functional.von_neumann_entropy(z) for z in zs])
        weight = math.log(len(zs[0])) if self.invariance_weight is None else self.invariance_weight
        return -weight * cosine - self.entropy_weight * entropy


class AlignmentUniformityLoss(_Loss):
    """A whole self-supervised objective: alignment + λ·(mean uniformity of the two views).

    From Wang and Isola, 2020.

    Args:
        uniformity_weight: λ.
        alpha: The power of the distance in `functional.alignment`.
        t: The sharpness of the kernel in `functional.uniformity`.
        gather_distributed: Use the rows of all ranks.

    >>> round(AlignmentUniformityLoss()(torch.eye(3), torch.eye(3)).item(), 5)
    -4.0
    """

    def __init__(
        self,
        *,
        uniformity_weight: float = 1.0,
        alpha: float = 2.0,
        t: float = 2.0,
        gather_distributed: bool = False,
    ) -> None:
        super().__init__(gather_distributed=gather_distributed)
        _require_non_negative(uniformity_weight=uniformity_weight)
        self.uniformity_weight = uniformity_weight
        self.alpha = alpha
        self.t = t

    def forward(self, z: Tensor, z2: Tensor) -> Tensor:
        """The loss of two N×d views of the same samples."""
        require_views(z, z2, min_rows=self._min_rows)
        z, z2 = self._gathered([z, z2])
        uniformity = _mean([functional.uniformity(view, self.t) for view in (z, z2)])
        return functional.alignment(z, z2, self.alpha) + self.uniformity_weight * uniformity


def linear_weight(step: float, total_steps: float, *, start: float, end: float) -> float:
    """A loss's weight: `start` at step 0, in a straight line to `end` at `total_steps` and after.

    >>> [linear_weight(epoch, 3, start=30, end=0) for epoch in range(5)]
    [30.0, 20.0, 10.0, 0.0, 0.0]
    """
    if not 0 < total_steps < math.inf:
        raise ValueError(
            f"`total_steps` must be positive and finite, got {total_steps!r}. "
            "If it comes from a Trainer, set max_epochs or max_steps."
        )
    _require_non_negative(step=step, start=start, end=end)
    return start + (end - start) * min(step, total_steps) / total_steps


def _mean(values: list[Tensor]) -> Tensor:
    return torch.stack(values).mean()


def _require_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"`{name}` must be a finite number, 0 or more, got {value!r}.")
