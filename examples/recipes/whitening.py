"""Standardising and ZCA whitening of a batch's columns, with gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

SHRINKAGE = 0.01


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt()


def zca_whiten(x: Tensor) -> Tensor:
    """Uncorrelated columns, as close to the given ones as can be."""
    x = standardize(x)
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    return x @ InverseSqrt.apply(torch.lerp(x.T @ x / len(x), identity, SHRINKAGE))


class InverseSqrt(torch.autograd.Function):
    """A^−½. Autograd through `eigh` divides by the gaps between eigenvalues, which can be zero."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        roots = values.sqrt()
        ctx.save_for_backward(roots, vectors)
        return vectors / roots @ vectors.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        roots, vectors = ctx.saved_tensors
        # (a^−½ − b^−½)/(a − b) for each pair of eigenvalues, with the gap cancelled.
        slopes = -1 / (roots * roots[:, None] * (roots + roots[:, None]))
        return vectors @ (slopes * (vectors.T @ gradient @ vectors)) @ vectors.T
