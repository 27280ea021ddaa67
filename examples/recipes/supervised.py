"""Kim et al.'s domain generalisation experiment: a classifier with regularised features."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.recipes.base import Recipe
from examples.recipes.data import Data
from examples.recipes.presets import Preset


def shannon_entropy(features: Tensor, temperature: float = 0.2) -> Tensor:
    """The InfoNCE estimate of the self-information I(h; h): 0 at a point, and at most log N."""
    unit = F.normalize(features)
    own_row = torch.arange(len(unit), device=unit.device)
    return math.log(len(unit)) - F.cross_entropy(unit @ unit.T / temperature, own_row)


class Supervised(Recipe):
    """Cross-entropy, plus a regulariser on the features under the linear head."""

    monitored_layer = "backbone"
    n_views = 1
    regulariser_weight = 0.1

    def __init__(
        self, preset: Preset, data: Data, *, regulariser: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__(preset, data)
        self.regulariser = regulariser

    def make_head(self) -> nn.Module:
        return nn.Linear(self.preset.features, self.data.classes)

    def objective(self, views: list[Tensor], labels: Tensor) -> Tensor:
        features = self.backbone(views[0])
        loss = F.cross_entropy(self.projector(features), labels)
        if self.regulariser is None:
            return loss
        return loss + self.regulariser_weight * self.regulariser(features)

    def classifier(self) -> Callable[[Tensor], Tensor]:
        """The trained head: a fresh probe could undo what the regulariser did."""
        return lambda features: self.projector(features.to(self.device)).argmax(1).cpu()
