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
def load(dataset: str) -> tuple[Tensor, Tensor, Tensor]:
    """The training and held-out images, N×1×H×W from 0 to 1, and the held-out labels."""
    if dataset == "digits":
        digits = load_digits()
        order = torch.randperm(len(digits.images), generator=torch.Generator().manual_seed(0))
        images = torch.from_numpy(digits.images).float()[order, None] / 16
        return images[:1280], images[1280:1792], torch.from_numpy(digits.target)[order[1280:1792]]
    pixels, labels = fashion()
    images = F.avg_pool2d(torch.tensor(pixels[:5120]).unsqueeze(1) / 255, 2)
    return images[:4096], images[4096:], torch.tensor(labels[4096:5120])


@cache
def fashion() -> tuple[np.ndarray, list[int]]:
    """Fashion-MNIST's training images as bytes, and their labels."""
    if not FASHION.exists():
        raise SystemExit(f"{FASHION} is missing. Install Debian's dataset-fashion-mnist.")
    images = np.frombuffer(gzip.decompress(FASHION.read_bytes()), np.uint8, offset=16)
    labels = gzip.decompress(FASHION.with_name("train-labels-idx1-ubyte.gz").read_bytes())
    return images.reshape(-1, 28, 28), list(labels[8:])


def augment(images: Tensor) -> Tensor:
    """A random crop, shear, gain and noise for each image."""
    count = len(images)
    theta = torch.eye(2, 3) * torch.empty(count, 1, 1).uniform_(0.75, 1.1)
    theta += torch.empty(count, 2, 3).uniform_(-1, 1) * torch.tensor([0.1, 0.1, 0.2])
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    moved = F.grid_sample(images, grid, align_corners=False)
    return moved * torch.empty(count, 1, 1, 1).uniform_(0.6, 1.4) + 0.05 * torch.randn_like(moved)
