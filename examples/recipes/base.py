"""What every recipe shares: a backbone, a head, the optimiser's schedule and a linear probe."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from examples.recipes.augment import augment
from examples.recipes.data import Data
from examples.recipes.presets import Preset


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for wide_in, wide_out in pairwise(widths[:-1]):
        layers += [nn.Linear(wide_in, wide_out, bias=False), nn.BatchNorm1d(wide_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


class Recipe(LightningModule):
    """A subclass supplies `objective`."""

    monitored_layer = "projector"
    n_views = 2

    def __init__(self, preset: Preset, data: Data) -> None:
        super().__init__()
        self.preset = preset
        self.data = data
        self.backbone = preset.backbone(data.channels)
        self.projector = self.make_head()

    @property
    def total_steps(self) -> int:
        return self.preset.epochs * (len(self.data.train.images) // self.preset.batch_size)

    def make_head(self) -> nn.Module:
        return mlp(self.preset.features, self.preset.hidden, self.preset.hidden, self.preset.dim)

    def objective(self, views: list[Tensor], labels: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = self.objective([augment(images) for _ in range(self.n_views)], labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.preset.optimizer([p for p in self.parameters() if p.requires_grad])
        total = self.total_steps
        warmup = int(self.preset.warmup_share * total)

        def warmup_then_cosine(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warmup_then_cosine)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        batches = images.split(self.preset.batch_size)
        return torch.cat([self.backbone(batch.to(self.device)).cpu() for batch in batches])

    def classifier(self) -> Callable[[Tensor], Tensor]:
        """Features to labels, by a linear probe fitted to the clean training images."""
        probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-3, max_iter=1000))
        probe.fit(self.features(self.data.train.images).numpy(), self.data.train.labels.numpy())
        return lambda features: torch.from_numpy(probe.predict(features.numpy()))


class Untrained(Recipe):
    """The baseline. No weight moves, and only BatchNorm's running statistics see the data."""

    n_views = 1

    def objective(self, views: list[Tensor], labels: Tensor) -> Tensor:
        with torch.no_grad():
            self(views[0])
        return torch.zeros((), device=self.device, requires_grad=True)
