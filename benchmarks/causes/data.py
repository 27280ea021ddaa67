"""Two small image sets as tensors."""

from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor

from benchmarks.detection.data import fashion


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
