"""The small networks that are trained from scratch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.run import Run

WIDTH, HIGH_RANK_WIDTH, TOKEN_WIDTH = 128, 320, 32
_DEPTHS = {"mlp": 2, "deep": 6}


class Encoder(nn.Module):
    """A backbone and a projector."""

    def __init__(self, run: Run, side: int) -> None:
        super().__init__()
        width = width_of(run)
        self.backbone = backbone(run, side)
        self.projector = nn.Sequential(*dense(width, width, run), nn.Linear(width, run.dim))

    def forward(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone(images))


class Transformer(nn.Module):
    """A ViT of two blocks on four patches. LayerScale starts it as nearly a constant function."""

    def __init__(self, side: int, layer_scale: float, width: int = TOKEN_WIDTH) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, side // 2, side // 2)
        self.positions = nn.Parameter(0.02 * torch.randn(5, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.scales = nn.Parameter(torch.full((2, width), layer_scale))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        tokens = F.pad(self.patches(images).flatten(2).mT, (0, 0, 1, 0)) + self.positions
        for block, scale in zip(self.blocks, self.scales, strict=True):
            tokens = tokens + scale * (block(tokens) - tokens)
        return self.out(tokens[:, 0])


def backbone(run: Run, side: int) -> nn.Module:
    if run.encoder.startswith("vit"):
        return Transformer(side, 1e-5 if run.encoder == "vit_layerscale" else 1.0)
    if run.encoder in _DEPTHS:
        width = width_of(run)
        layers = [nn.Flatten(), *dense(side * side, width, run)]
        for _ in range(_DEPTHS[run.encoder] - 1):
            layers += dense(width, width, run)
        return nn.Sequential(*layers)
    layers, momentum = [], run.batchnorm_momentum
    for before, after in ((1, 8), (8, 16)):
        norm = nn.BatchNorm2d(after, momentum=momentum) if run.batchnorm else nn.Identity()
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), norm, nn.ReLU()]
        side = (side + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), *dense(16 * side * side, WIDTH, run))


def dense(before: int, after: int, run: Run) -> list[nn.Module]:
    norm = (
        nn.BatchNorm1d(after, momentum=run.batchnorm_momentum) if run.batchnorm else nn.Identity()
    )
    return [nn.Linear(before, after), norm, nn.ReLU()]


def width_of(run: Run) -> int:
    return HIGH_RANK_WIDTH if run.high_rank else WIDTH
