"""Fashion-MNIST, WordNet's nouns, and the augmentations."""

from __future__ import annotations

import gzip
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FASHION = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
WORDNET = Path("/usr/share/wordnet/data.noun")
SIDE = 14
GARMENTS = (0, 6, 2, 4, 3, 1, 5, 7, 9, 8)
"""Fashion-MNIST's classes. Those that look most alike come first, so a few are no trivial task."""


@dataclass(frozen=True)
class Samples:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> Samples:
        return Samples(self.inputs[rows], self.labels[rows])

    def draw(self, count: int) -> Samples:
        return self[torch.randint(len(self), (count,))]


@cache
def garments(classes: tuple[int, ...] = GARMENTS) -> tuple[Samples, Samples, Samples]:
    """Return disjoint small images of these classes for training, the monitor and the probe."""
    pixels, labels = fashion()
    rows = [row for row, label in enumerate(labels) if label in classes][:10_240]
    images = F.avg_pool2d(torch.tensor(pixels[rows]).unsqueeze(1) / 255, 2)
    samples = Samples(images, torch.tensor([classes.index(labels[row]) for row in rows]))
    return samples[4096:], samples[2048:4096], samples[:2048]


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


def obscure(images: Tensor, strength: float = 1.0, noise: float = 0.1) -> Tensor:
    """Add a smooth random background that is stronger than the garment, and vary gain and noise.

    On clean images an untrained network probes as well as a trained one. On these it does not.
    """
    count = len(images)
    background = (torch.randn(count, 16) @ _backgrounds()).view_as(images)
    gain = torch.empty(count, 1, 1, 1).uniform_(0.6, 1.4)
    return gain * images + strength * (0.85 * background + noise * torch.randn_like(images))


@cache
def _backgrounds() -> Tensor:
    grids = torch.eye(16).view(16, 1, 4, 4)
    return F.interpolate(grids, SIDE, mode="bicubic", align_corners=True).flatten(1)


@cache
def nouns() -> list[tuple[str, str, int]]:
    """Each noun's first word, definition and lexicographer file, shuffled."""
    if not WORDNET.exists():
        raise SystemExit(f"{WORDNET} is missing. Install Debian's wordnet-base.")
    found = {}
    for line in WORDNET.read_text().splitlines():
        if not line.startswith(" "):
            entry, _, gloss = line.partition(" | ")
            _, file, _, _, word, *_ = entry.split()
            found[word] = word.replace("_", " "), gloss.partition(";")[0].strip(), int(file)
    return Random(0).sample(list(found.values()), len(found))
