"""Input checks, conversion to unit rows in float64, and results in the caller's dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Views = Sequence[Tensor] | Tensor
"""V views of N samples: a sequence of N×d tensors, or one V×N×d tensor."""


def require_matrix(z: object, name: str = "z", *, min_rows: int = 2) -> Tensor:
    """Return `z`, or raise if it is not a floating-point N×d tensor."""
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
    """Raise unless `z` and `z2` can be two views of the same samples."""
    first = require_matrix(z, min_rows=min_rows)
    second = require_matrix(z2, "z2", min_rows=0)
    if first.shape != second.shape:
        raise ValueError(
            "`z` and `z2` must be two views of the same samples, row for row, got shapes "
            f"{tuple(first.shape)} and {tuple(second.shape)}."
        )


def require_view_list(views: object, *, min_rows: int = 2) -> list[Tensor]:
    """Return the views as a list, or raise unless they are two or more matrices of one shape."""
    expected = "`views` must be a sequence of N×d tensors or one V×N×d tensor, with V ≥ 2"
    if not isinstance(views, Tensor | Sequence):
        raise TypeError(f"{expected}, got {type(views).__name__}.")
    if isinstance(views, Tensor) and (views.ndim != 3 or len(views) < 2):
        raise ValueError(f"{expected}, got shape {tuple(views.shape)}.")
    if len(views) < 2:
        raise ValueError(f"{expected}, got a {type(views).__name__} of length {len(views)}.")
    checked = [require_matrix(v, f"views[{i}]", min_rows=min_rows) for i, v in enumerate(views)]
    shapes = [tuple(view.shape) for view in checked]
    if len(set(shapes)) > 1:
        raise ValueError(f"`views` must show the same samples, row for row, got shapes {shapes}.")
    return checked


def measured_dtype(z: Tensor) -> torch.dtype:
    """Return the dtype in which `z` is kept. float8 can be converted, and little else."""
    return torch.float32 if z.element_size() == 1 else z.dtype


def where_float64_works(z: Tensor) -> Tensor:
    """Return `z`, moved to the CPU if it is on MPS, which has no float64 and no eigensolver."""
    z = z if z.dtype == measured_dtype(z) else z.float()
    return z.cpu() if z.device.type == "mps" else z


def pooled(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate the parts' rows. A single part is returned without a copy."""
    if len(parts) == 1:
        return parts[0]
    # Autocast's own cat refuses the half-precision type that it does not cast to.
    with torch.autocast(parts[0].device.type, enabled=False):
        return torch.cat(list(parts))


def lengths_of(z: Tensor) -> Tensor:
    """Return each row's Euclidean norm in float64."""
    if z.dtype == torch.float64:
        return _UnitRows.forward(z)[1]
    lengths: Tensor = torch.linalg.vector_norm(z.double(), dim=1)
    return lengths


@dataclass(frozen=True)
class Rows:
    """Rows in float64. Zero and non-finite rows are masked, since dropping them would sync."""

    values: Tensor
    norms: Tensor
    """What each row was divided by, or 0 if it is unusable."""
    usable: Tensor
    finite: Tensor

    @property
    def count(self) -> Tensor:
        """The number of usable rows, but at least 1, so that it can be a divisor."""
        return self.usable.sum().clamp_min(1).double()

    def centred(self) -> tuple[Tensor, Tensor]:
        """Return the mean of the usable rows, and the rows minus that mean."""
        mean = self.values.sum(0) / self.count
        return mean, torch.addr(self.values, self.usable.double(), mean, alpha=-1)


class _UnitRows(torch.autograd.Function):
    """Unit rows in float64, and their lengths. Zero and non-finite rows become zero.

    It works in place, since a large new tensor costs more than the arithmetic on it.
    """

    @staticmethod
    def forward(z: Tensor) -> tuple[Tensor, Tensor]:
        x = z.to(torch.float64, copy=True)
        scale = x.new_ones(())
        if z.dtype == torch.float64:
            # Only float64 input can overflow or underflow when it is squared in float64.
            scale = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)
            x.div_(torch.where(scale > 0, scale, 1.0))
        norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return x.div_(norms).nan_to_num_(0), (norms * scale).squeeze(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, of_unit: Tensor, of_norms: Tensor) -> Tensor:
        unit, norms = ctx.saved_tensors
        divisors = torch.where(norms > 0, norms, torch.inf).unsqueeze(1)
        radial = torch.linalg.vecdot(unit, of_unit) - of_norms * norms.nan_to_num(0)
        return of_unit.addcmul(unit, radial.unsqueeze(1), value=-1).div_(divisors)


def prepare(z: Tensor, *, normalize: bool) -> Rows:
    """Return the rows of `z` in float64, on the unit sphere if `normalize`."""
    z = where_float64_works(z)
    if not normalize:
        finite = z.isfinite().all(1)
        values = torch.where(finite.unsqueeze(1), z, 0.0).double()
        return Rows(values, finite.double(), finite, finite)
    unit, norms = _UnitRows.apply(z)  # type: ignore[no-untyped-call]
    finite = norms.isfinite()
    usable = finite & (norms > 0)
    return Rows(unit, torch.where(usable, norms, 0.0), usable, finite)


def as_result(value: Tensor, z: Tensor, finite: Tensor) -> Tensor:
    """Return `value` on `z`'s device in float32 or better, or NaN unless all rows are finite."""
    dtype = torch.float64 if z.dtype == torch.float64 else torch.float32
    poison = torch.where(finite.all(), 0.0, torch.nan).to(dtype).to(z.device)
    # The NaN goes through z, so that the gradient is NaN too and a gradient scaler skips the step.
    return value.to(dtype).to(z.device) + (z.select(0, 0).to(dtype) * poison).sum()
