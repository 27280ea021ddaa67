"""Test whether two tensors are equal, or could be two draws of the same kind of input."""

import math

import torch
from torch import Tensor

from uniformity_monitor._torch.sparse import dense_rows, is_sparse

HALF_PRECISION = frozenset({torch.float16, torch.bfloat16})

_MOMENT_ROWS = 32
_MOMENT_VALUES = 2**12
_MAX_SCALE = 1.7
"""Augmentations scale the standard deviation by less than this, and normalisations by more."""
_MAX_SHIFT = 0.75
_SIGNIFICANT = 4.0
_COMPARED_ROWS, _COMPARED_COLUMNS = 256, 512
_MIN_MATCHING_SHARE = 0.9
"""In a different batch, rounding may send a few rows to another code or expert."""


def are_close(ours: Tensor, theirs: Tensor, *, is_coarse: bool = False) -> bool:
    """Return whether most rows are equal up to rounding, in the same order."""
    if ours.shape != theirs.shape or ours.is_nested:
        return False
    tolerance = _tolerance(ours, theirs, is_coarse)
    if is_sparse(ours) or is_sparse(theirs):
        ours, theirs = dense_rows(ours, _MOMENT_ROWS), dense_rows(theirs, _MOMENT_ROWS)
    a, b = _as_matrices(ours, theirs.to(ours.device))
    close = (a - b).norm(dim=1) <= tolerance * b.norm(dim=1)
    return not len(close) or float(close.float().mean()) >= _MIN_MATCHING_SHARE


def is_constant(tensor: Tensor, *, is_coarse: bool = False) -> bool:
    """Return whether there are several rows, and most equal the first up to rounding."""
    if tensor.is_nested or is_sparse(tensor) or len(tensor) < 2:
        return False
    return are_close(tensor[1:], tensor[:1].expand_as(tensor[1:]), is_coarse=is_coarse)


def share_rows(ours: Tensor, theirs: Tensor, *, is_coarse: bool = False) -> bool:
    """Return whether the smaller tensor's rows are among the other's, in any order."""
    tolerance, is_same_batch = _tolerance(ours, theirs, is_coarse), ours.shape == theirs.shape
    ours, theirs = _dense(ours), _dense(theirs)
    if ours.shape[1:] != theirs.shape[1:]:
        if ours.ndim != theirs.ndim or ours.shape[-1] != theirs.shape[-1]:
            return False
        ours, theirs = ours.flatten(0, -2), theirs.flatten(0, -2)
    fewer, more = sorted(_as_matrices(ours, theirs.to(ours.device)), key=len)
    if not len(fewer):
        return False
    fewer = fewer[:: math.ceil(len(fewer) / _COMPARED_ROWS)]
    nearest = torch.cdist(fewer, more, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
    found = float((nearest <= tolerance * fewer.norm(dim=1)).float().mean())
    return found >= (1 if is_same_batch else _MIN_MATCHING_SHARE)


def _dense(tensor: Tensor) -> Tensor:
    return torch.cat(tensor.unbind()) if tensor.is_nested else tensor.to_dense()


def _as_matrices(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten both tensors to matrices, and keep the same random sample of their columns."""
    a, b = (each.reshape(len(each), math.prod(each.shape[1:])) for each in (ours, theirs))
    if a.shape[1] > _COMPARED_COLUMNS:
        generator = torch.Generator().manual_seed(0)
        columns = torch.randint(a.shape[1], (_COMPARED_COLUMNS,), generator=generator, device="cpu")
        a, b = a[:, columns], b[:, columns]
    return a.float().nan_to_num(0, 1, -1), b.float().nan_to_num(0, 1, -1)


def _tolerance(ours: Tensor, theirs: Tensor, is_coarse: bool) -> float:
    return 5e-2 if is_coarse or {ours.dtype, theirs.dtype} & HALF_PRECISION else 2e-3


def row_moments(tensor: Tensor) -> Tensor | None:
    """Return the mean and standard deviation of each of the first rows, from a subsample."""
    if tensor.ndim < 2 or tensor.is_nested or not tensor.numel() or is_index(tensor.dtype):
        return None
    rows = dense_rows(tensor.detach(), _MOMENT_ROWS)
    while rows[0].numel() > _MOMENT_VALUES:
        axis = max(range(1, rows.ndim), key=rows.size)
        rows = rows[(slice(None),) * axis + (slice(None, None, 3),)]
    deviation, mean = torch.std_mean(rows.float().flatten(1), dim=1, correction=0)
    return torch.stack([mean, deviation]).cpu()


def describe_mismatch(theirs: Tensor | None, ours: Tensor | None) -> str:
    """Describe how an input's moments differ from training's, or return "" if they do not."""
    if theirs is None or ours is None:
        return ""
    (mean, deviation), (own_mean, own_deviation) = _pooled(theirs), _pooled(ours)
    low, high = sorted((deviation, own_deviation))
    shifted = abs(mean - own_mean) > _MAX_SHIFT * low and _differ(theirs[0], ours[0])
    log_deviations = (moments[1].clamp_min(1e-12).log() for moments in (theirs, ours))
    scaled = high > _MAX_SCALE * low and (not low or _differ(*log_deviations))
    return _describe_moments(theirs, ours) if shifted or scaled else ""


def look_alike(first: object, second: object) -> bool:
    """Return whether two inputs have similar moments. Ids are ignored, as they may be sorted."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return not describe_mismatch(row_moments(first), row_moments(second))


def _describe_moments(theirs: Tensor, ours: Tensor) -> str:
    (mean, deviation), (own_mean, own_deviation) = _pooled(theirs), _pooled(ours)
    return (
        f"has a mean of {_format_mean(mean, deviation)} (standard deviation {deviation:.3g}) in "
        f"training, but {_format_mean(own_mean, own_deviation)} ({own_deviation:.3g}) in a check"
    )


def is_function_of(ours: Tensor, theirs: Tensor | None) -> bool:
    """Return whether training's values are one increasing function of ours in each channel.

    That is true of a normalisation, but not of an augmentation, which is drawn for each sample.
    """
    if theirs is None or ours.shape[1:] != theirs.shape[1:] or is_index(theirs.dtype):
        return False
    a, b = _by_channel(ours, theirs)
    steps = b.gather(1, a.argsort(1)).diff(dim=1)
    return a.shape[1] > 8 and bool((steps >= -1e-4 * b.std()).all() and steps.any())


def _by_channel(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten the rows that both tensors have to one row per image channel, or else to one row."""
    rows, is_image = min(len(ours), len(theirs)), ours.ndim > 3 and ours.shape[1] <= 16
    rows = min(rows, _MOMENT_ROWS) if is_sparse(ours) or is_sparse(theirs) else rows
    a, b = (dense_rows(t, rows).cpu().double() for t in (ours, theirs))
    if is_image:
        return a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1)
    return a.reshape(1, -1), b.reshape(1, -1)


def _pooled(moments: Tensor) -> tuple[float, float]:
    means, deviations = moments
    return float(means.mean()), float((deviations.square().mean() + means.var(correction=0)).sqrt())


def _differ(a: Tensor, b: Tensor) -> bool:
    """Return whether two samples' means are further apart than their variance explains."""
    variance = max(float(t.var()) if len(t) > 1 else 0.0 for t in (a, b))
    error = math.sqrt(variance * (1 / len(a) + 1 / len(b)))
    return abs(float(a.mean() - b.mean())) > _SIGNIFICANT * error


def _format_mean(mean: float, deviation: float) -> str:
    return "0.0" if abs(mean) < 0.05 * deviation else f"{mean:.3g}"


def is_index(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.uint8
