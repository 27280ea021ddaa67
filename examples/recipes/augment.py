"""Augmentation of whole batches, with separate random draws for each image."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_TILT_DEGREES = 10


def augment(images: Tensor) -> Tensor:
    """A random crop, flip, small rotation, colour distortion and cutout."""
    return _cut_out(_distort_colour(_reframe(images)))


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Every image turned about its centre by the same angle."""
    angle = images.new_full((len(images),), math.radians(degrees))
    return _resample(images, _rotations(angle), images.new_zeros(len(images), 2, 1))


def _reframe(images: Tensor) -> Tensor:
    side = _uniform(images, 0.4, 1.0, 1, 1).sqrt()
    linear = side * _rotations(_uniform(images, -1, 1) * math.radians(MAX_TILT_DEGREES))
    linear[:, :, 0] *= torch.where(_uniform(images, 0, 1, 1) < 0.5, -1, 1)
    return _resample(images, linear, (1 - side) * _uniform(images, -1, 1, 2, 1))


def _distort_colour(images: Tensor) -> Tensor:
    def strength() -> Tensor:
        return _uniform(images, 0.6, 1.4, 1, 1, 1)

    if images.shape[1] > 1:
        saturation = strength() * (_uniform(images, 0, 1, 1, 1, 1) > 0.2)
        tinted = images * _uniform(images, 0.8, 1.2, images.shape[1], 1, 1)
        images = torch.lerp(tinted.mean(1, keepdim=True), tinted, saturation)
    contrasted = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, strength())
    return (contrasted * strength()).clamp(0, 1)


def _cut_out(images: Tensor) -> Tensor:
    def band(size: int) -> Tensor:
        positions = torch.linspace(0, 1, size, device=images.device)
        return (positions - _uniform(images, 0, 1, 1, 1)).abs() < 1 / 8

    height, width = images.shape[2:]
    return images * ~(band(height).unsqueeze(3) & band(width).unsqueeze(2))


def _uniform(images: Tensor, low: float, high: float, *shape: int) -> Tensor:
    return images.new_empty(len(images), *shape).uniform_(low, high)


def _rotations(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def _resample(images: Tensor, linear: Tensor, shift: Tensor) -> Tensor:
    grid = F.affine_grid(torch.cat([linear, shift], 2), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)
