"""Two small image sets as tensors, and a batched augmentation."""

from __future__ import annotations

import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor

FASHION = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
BATCH_SIZE = {"fashion": 256, "digits": 128}


@cache
def load(dataset: str) -> tuple[Tensor, Tensor]:
    """The training and held-out images, N×1×H×W with values from 0 to 1."""
    if dataset == "digits":
        images = torch.from_numpy(load_digits().images).float()[:, None] / 16
        images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
        return images[:1280], images[1280:1792]
    if not FASHION.exists():
        raise SystemExit(f"{FASHION} is missing. Install Debian's dataset-fashion-mnist.")
    with gzip.open(FASHION) as file:
        pixels = np.frombuffer(file.read(16 + 5120 * 28 * 28), np.uint8, offset=16)
    images = F.avg_pool2d(torch.tensor(pixels).view(-1, 1, 28, 28) / 255, 2)
    return images[:4096], images[4096:]


def augment(images: Tensor) -> Tensor:
    """A random crop, shear, gain and noise for each image."""
    count = len(images)
    theta = torch.eye(2, 3) * torch.empty(count, 1, 1).uniform_(0.75, 1.1)
    theta += torch.empty(count, 2, 3).uniform_(-1, 1) * torch.tensor([0.1, 0.1, 0.2])
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    moved = F.grid_sample(images, grid, align_corners=False)
    return moved * torch.empty(count, 1, 1, 1).uniform_(0.6, 1.4) + 0.05 * torch.randn_like(moved)
