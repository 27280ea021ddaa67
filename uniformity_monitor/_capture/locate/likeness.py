"""Whether two tensors are the same, or could be two draws of the same kind of input."""

import math

import torch
from torch import Tensor

from uniformity_monitor._capture.step.trace import Probe

_MOMENT_ROWS = 32
_MOMENT_VALUES = 2**12
_SCALE = 1.7
"""Augmentations change the standard deviation by less, and normalisations by more."""
_SHIFT = 0.75
_SIGNIFICANT = 4.0


def distance(ours: Tensor, theirs: Tensor | None) -> float:
    """The relative error of the rows that both have, in units of rounding. Up to 1 is equal."""
    if theirs is None or not ours.ndim or ours.is_nested or ours.shape[1:] != theirs.shape[1:]:
        return math.inf
    coarse = {ours.dtype, theirs.dtype} & {torch.float16, torch.bfloat16}
    rows = min(len(ours), len(theirs))
    a, b = ours[:rows].float(), theirs[:rows].to(ours.device).float()
    kept = b != 0
    if theirs.is_floating_point() and kept.sum() >= max(4, b.numel() / 4) and a[~kept].any():
        # Dropout zeroes some values, and scales the others up.
        scale = b[kept].norm() / a[kept].norm()
        a = a * kept * scale if 1.005 < scale < 5 else a
    error = float((a - b).norm() / b.norm().clamp_min(1e-30)) / (2e-2 if coarse else 1e-4)
    return math.inf if math.isnan(error) else error


def moments_of(tensor: Tensor) -> Tensor | None:
    """The mean and standard deviation of each of the first rows, from some of their values."""
    if tensor.ndim < 2 or tensor.is_nested or not tensor.numel() or _is_index(tensor.dtype):
        return None
    rows = tensor.detach()[:_MOMENT_ROWS]
    while rows[0].numel() > _MOMENT_VALUES:
        axis = max(range(1, rows.ndim), key=rows.size)
        rows = rows[(slice(None),) * axis + (slice(None, None, 3),)]
    deviation, mean = torch.std_mean(rows.float().flatten(1), dim=1, correction=0)
    return torch.stack([mean, deviation])


def gap(ours: Tensor, theirs: Probe) -> str:
    """In words, how an input differs in kind from training's, or nothing if it does not."""
    if ours.ndim != len(theirs.shape):
        return f"has shape {list(theirs.shape)} in training and {list(ours.shape)} here"
    if _is_index(ours.dtype) != _is_index(theirs.dtype):
        return f"is {theirs.dtype} in training and {ours.dtype} here"
    own = moments_of(ours)
    if own is None or theirs.moments is None:
        return ""
    a, b = theirs.moments.cpu(), own.cpu()
    (mean, deviation), (own_mean, own_deviation) = _pooled(a), _pooled(b)
    low, high = sorted((deviation, own_deviation))
    shifted = abs(mean - own_mean) > _SHIFT * low and _differ(a[0], b[0])
    scaled = high > _SCALE * low and (
        not low or _differ(*(m[1].clamp_min(1e-12).log() for m in (a, b)))
    )
    return describe(a, b) if shifted or scaled else ""


def describe(theirs: Tensor, ours: Tensor) -> str:
    (mean, deviation), (own_mean, own_deviation) = _pooled(theirs), _pooled(ours)
    return (
        f"has mean {_short(mean, deviation)} in training and {_short(own_mean, own_deviation)} "
        f"here, and standard deviation {deviation:.3g} and {own_deviation:.3g}"
    )


def is_function_of(ours: Tensor, theirs: Tensor | None) -> bool:
    """Whether training's values are one rising function of ours in each channel.

    A normalisation is. An augmentation, which is drawn for each sample, is not.
    """
    if theirs is None or ours.shape[1:] != theirs.shape[1:] or _is_index(theirs.dtype):
        return False
    a, b = by_channel(ours, theirs)
    steps = b.gather(1, a.argsort(1)).diff(dim=1)
    return a.shape[1] > 8 and bool((steps >= -1e-4 * b.std()).all() and steps.any())


def by_channel(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that both have, with a line for each channel of an image, or else one line."""
    rows, is_image = min(len(ours), len(theirs)), ours.ndim > 3 and ours.shape[1] <= 16
    a, b = (t[:rows].cpu().double() for t in (ours, theirs))
    if is_image:
        return a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1)
    return a.reshape(1, -1), b.reshape(1, -1)


def _pooled(moments: Tensor) -> tuple[float, float]:
    means, deviations = moments
    return float(means.mean()), float((deviations.square().mean() + means.var(correction=0)).sqrt())


def _differ(a: Tensor, b: Tensor) -> bool:
    """Whether two samples' means are further apart than their rows' own variety explains."""
    variance = max(float(t.var()) if len(t) > 1 else 0.0 for t in (a, b))
    error = math.sqrt(variance * (1 / len(a) + 1 / len(b)))
    return abs(float(a.mean() - b.mean())) > _SIGNIFICANT * error


def _short(mean: float, deviation: float) -> str:
    return "0.0" if abs(mean) < 0.05 * deviation else f"{mean:.3g}"


def _is_index(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.uint8
