"""Small networks for the checks, and two of the usual sizes that need no other library."""

import lightning as L
import torch
from torch import Tensor, nn

from uniformity_monitor.losses import AlignmentUniformityLoss


def _convolution(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)
    )


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        layers = _convolution(before, width, 1), _convolution(width, width, 3, stride)
        self.path = nn.Sequential(
            layers[0], nn.ReLU(), layers[1], nn.ReLU(), _convolution(width, 4 * width, 1)
        )
        self.skip = (
            _convolution(before, 4 * width, 1, stride) if before != 4 * width else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.skip(x)).relu()


class SimCLR(L.LightningModule):
    def __init__(self, depths: tuple[int, ...] = (1,), width: int = 8) -> None:
        """`SimCLR((3, 4, 6, 3), 64)` has ResNet-50's layers."""
        super().__init__()
        torch.manual_seed(0)
        # Its stem strides twice, since max pooling has no deterministic gradient on every release.
        blocks, before = [_convolution(3, width, 7, 4), nn.ReLU()], width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                blocks.append(Bottleneck(before, width << stage, 2 if stage and not index else 1))
                before = 4 * width << stage
        self.backbone = nn.Sequential(*blocks)
        self.projector = nn.Sequential(
            nn.Linear(before, before), nn.ReLU(), nn.Dropout(0.1), nn.Linear(before, 128)
        )
        self.loss = AlignmentUniformityLoss()

    def forward(self, x: Tensor) -> Tensor:
        return self.projector(self.backbone(x).mean((2, 3)))

    def training_step(self, views: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(*map(self, views))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Recommender(L.LightningModule):
    SIZES = 5000, 40

    def __init__(self) -> None:
        super().__init__()
        self.user_tower, self.item_tower = (nn.Embedding(size, 16) for size in self.SIZES)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        scores = self.user_tower(batch[1]) @ self.item_tower(batch[0]).T
        return -scores.log_softmax(1).diagonal().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.last = nn.LSTM(6, 24, num_layers=2, dropout=0.3), nn.Linear(24, 12)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.last(self.lstm(packed)[1][0][-1])


class TextEncoder(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        """`TextEncoder(12, 768)` has the layers of BERT base."""
        super().__init__()
        block = nn.TransformerEncoderLayer(width, 12, 4 * width, 0.1, "gelu", batch_first=True)
        self.words = nn.Embedding(30_522, width)
        self.blocks = nn.TransformerEncoder(block, depth)

    def forward(self, ids: Tensor) -> Tensor:
        return self.blocks(self.words(ids)).mean(1)


def views(samples: int, side: int, batch_size: int) -> list[list[Tensor]]:
    images = torch.randn(samples, 3, side, side, generator=torch.Generator().manual_seed(0))
    return [[part, part.flip(3)] for part in images.split(batch_size)]
