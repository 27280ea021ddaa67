"""What a run is made of besides its method: data, networks, optimiser and length."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from examples.recipes.data import Data, cifar, fashion_mnist


@dataclass(frozen=True, kw_only=True)
class Preset:
    load: Callable[[Path | None], Data]
    backbone: Callable[[int], nn.Module]
    """From the number of image channels to a network that gives `features` numbers."""
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    features: int
    hidden: int
    dim: int
    batch_size: int
    epochs: int
    warmup_share: float


def small_convnet(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for wide_in, wide_out in [(channels, 16), (16, 32), (32, 64)]:
        convolution = nn.Conv2d(wide_in, wide_out, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(wide_out), nn.ReLU(inplace=True)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return network.to(memory_format=torch.channels_last)


def cifar_resnet18(channels: int) -> nn.Module:
    from torchvision.models import resnet18

    network = resnet18(zero_init_residual=True)
    # The ImageNet stem would shrink a 32×32 image to 8×8 before the first block.
    network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    network.maxpool = network.fc = nn.Identity()
    return network


def lars(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    # Otherwise, importing lightly asks its makers' server for the latest version.
    os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")
    from lightly.utils.lars import LARS

    # lightly's LARS takes plain SGD steps in a group without weight decay.
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 1e-4},
        {"params": [p for p in parameters if p.ndim <= 1], "lr": 0.005},
    ]
    return LARS(groups, lr=0.2, momentum=0.9, trust_coefficient=0.02)


SMALL = Preset(
    load=fashion_mnist,
    backbone=small_convnet,
    optimizer=partial(torch.optim.AdamW, lr=3e-3, fused=True),
    features=256,
    hidden=256,
    dim=128,
    batch_size=128,
    epochs=5,
    warmup_share=0.05,
)

# Fang et al.'s appendix F.1. What it leaves open follows the code that they published.
CIFAR10 = Preset(
    load=partial(cifar, 10),
    backbone=cifar_resnet18,
    optimizer=lars,
    features=512,
    hidden=2048,
    dim=256,
    batch_size=256,
    epochs=500,
    warmup_share=10 / 500,
)

PRESETS = {
    "small": SMALL,
    "cifar10": CIFAR10,
    "cifar100": replace(CIFAR10, load=partial(cifar, 100)),
}
