"""Checked input, unit rows in float64, and the way back to the caller's type."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


def require_matrix(z: object, name: str = "z", *, min_rows: int = 2) -> Tensor:
    """Return `z` if it is a floating-point N×d tensor, and say what is wrong otherwise."""
    if not isinstance(z, Tensor):
        raise TypeError(
            f"`{name}` must be a torch.Tensor, got {type(z).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if not z.is_floating_point():
        raise TypeError(
            f"`{name}` must hold floating-point embeddings, got dtype {z.dtype}. "
            "If these are embeddings, convert them with .float()."
        )
    if z.ndim != 2 or z.shape[0] < min_rows or z.shape[1] < 1:
        raise ValueError(
            f"`{name}` must be an N×d matrix with a row for each sample, N ≥ {min_rows} and "
            f"d ≥ 1, got shape {tuple(z.shape)}."
        )
    return z


def require_views(z: object, z2: object, *, min_rows: int = 2) -> None:
    """Check that `z` and `z2` can be two views of the same samples."""
    first = require_matrix(z, min_rows=min_rows)
    second = require_matrix(z2, "z2", min_rows=0)
    if first.shape != second.shape:
        raise ValueError(
            "`z` and `z2` must be two views of the same samples, row for row, got shapes "
            f"{tuple(first.shape)} and {tuple(second.shape)}."
        )


def where_float64_works(z: Tensor) -> Tensor:
    """`z` on its own device, or on the CPU for MPS, which has no float64 and no eigensolver."""
    return z.cpu() if z.device.type == "mps" else z


@dataclass(frozen=True)
class Rows:
    """Rows in float64. Unusable ones are zeroed and masked, since dropping them would sync."""

    values: Tensor
    norms: Tensor
    """Each row's length before it was normalised, or 0 if it is unusable."""
    usable: Tensor
    finite: Tensor

    @property
    def count(self) -> Tensor:
        """The usable rows, but at least 1, so that it can divide."""
        return self.usable.sum().clamp_min(1).double()

    def centred(self) -> tuple[Tensor, Tensor]:
        """The mean of the usable rows, and the rows less that mean."""
        mean = self.values.sum(0) / self.count
        return mean, torch.addr(self.values, self.usable.double(), mean, alpha=-1)


def prepare(z: Tensor, *, normalize: bool) -> Rows:
    """The rows of `z` in float64, on the unit sphere if `normalize`."""
    x = where_float64_works(z).double()
    if z.dtype == torch.float64:
        # Only float64 input can overflow or underflow when it is squared in float64.
        peak = x.detach().abs().amax(1)
        peak = torch.where(peak > 0, peak, 1.0)
        norms = torch.linalg.vector_norm(x / peak[:, None], dim=1) * peak
    else:
        norms = torch.linalg.vector_norm(x, dim=1)
    finite = norms.isfinite()
    usable = finite & (norms > 0) if normalize else finite
    if normalize:
        x = x / torch.where(usable, norms, 1.0)[:, None]
    return Rows(
        values=torch.where(usable[:, None], x, 0.0),
        norms=torch.where(usable, norms, 0.0),
        usable=usable,
        finite=finite,
    )


def finish(value: Tensor, z: Tensor, finite: Tensor) -> Tensor:
    """`value` on the device of `z`, in float32 or better, or NaN unless all rows are finite."""
    dtype = torch.promote_types(z.dtype, torch.float32)
    poison = torch.where(finite.all(), 0.0, torch.nan).to(dtype).to(z.device)
    # Through z, so that the gradient is NaN too and a gradient scaler skips the step.
    return value.to(dtype).to(z.device) + (z[0].to(dtype) * poison).sum()
