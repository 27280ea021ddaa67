"""Image data sets, held in memory as N×C×H×W floats between 0 and 1."""

from __future__ import annotations

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

FASHION_MNIST_DIR = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Split:
    images: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Data:
    train: Split
    test: Split

    @property
    def channels(self) -> int:
        return self.train.images.shape[1]

    @property
    def classes(self) -> int:
        return int(self.train.labels.max()) + 1


def fashion_mnist(folder: Path | None) -> Data:
    """The first 10,000 training images and the first 5,000 test images."""
    folder = folder or FASHION_MNIST_DIR

    def read(name: str, header_bytes: int) -> Tensor:
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder / name} is missing. Install Debian's dataset-fashion-mnist, or name a "
                "folder that holds the four .gz files of Fashion-MNIST with --data-dir."
            )
        raw = gzip.decompress((folder / name).read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header_bytes))

    def split(prefix: str, count: int) -> Split:
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
        labels = read(f"{prefix}-labels-idx1-ubyte.gz", 8)
        return Split(images[:count] / 255, labels[:count].long())

    return Data(split("train", 10_000), split("t10k", 5_000))


def cifar(classes: int, folder: Path | None) -> Data:
    """CIFAR-10 or CIFAR-100, which torchvision downloads unless `folder` holds it."""
    from torchvision import datasets

    source = {10: datasets.CIFAR10, 100: datasets.CIFAR100}[classes]

    def split(train: bool) -> Split:
        loaded = source(folder or Path("data"), train=train, download=True)
        images = torch.from_numpy(loaded.data).permute(0, 3, 1, 2)
        return Split(images / 255, torch.tensor(loaded.targets))

    return Data(split(train=True), split(train=False))
