"""The four methods to which Fang et al. add W₂, and Kim et al.'s I-VNE⁺."""

from __future__ import annotations

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.recipes.base import Recipe, mlp
from examples.recipes.data import Data
from examples.recipes.presets import Preset
from examples.recipes.whitening import standardize, zca_whiten
from uniformity_monitor.losses import IVNELoss, WassersteinLoss, linear_weight


class TwoViews(Recipe):
    """A method's own loss and, if asked, W₂ on both views' projections."""

    w2_weights: tuple[float, float]
    """At the start and at the end of training, from Table 3 of Fang et al."""

    def __init__(self, preset: Preset, data: Data, *, w2: bool = False) -> None:
        super().__init__(preset, data)
        self.w2 = WassersteinLoss() if w2 else None

    def own_loss(self, views: list[Tensor], z1: Tensor, z2: Tensor) -> Tensor:
        raise NotImplementedError

    def objective(self, views: list[Tensor], labels: Tensor) -> Tensor:
        z1, z2 = map(self, views)
        loss = self.own_loss(views, z1, z2)
        if self.w2 is None:
            return loss
        start, end = self.w2_weights
        weight = linear_weight(self.global_step, self.total_steps, start=start, end=end)
        return loss + weight * self.w2(z1, z2)


class WithTeacher(TwoViews):
    """Adds a moving average of the backbone and the projector."""

    momentum = 0.99

    def __init__(self, preset: Preset, data: Data, *, w2: bool = False) -> None:
        super().__init__(preset, data, w2=w2)
        self.teacher = deepcopy(nn.Sequential(self.backbone, self.projector)).requires_grad_(False)

    @torch.no_grad()
    def targets(self, views: list[Tensor]) -> list[Tensor]:
        """Move the teacher towards the student, and return its unit embedding of each view."""
        student = [*self.backbone.parameters(), *self.projector.parameters()]
        for average, current in zip(self.teacher.parameters(), student, strict=True):
            average.lerp_(current, 1 - self.momentum)
        return [F.normalize(self.teacher(view)) for view in views]


class MoCoV2(WithTeacher):
    """Chen et al., 2020: pick the other view's target out of a queue of earlier targets."""

    w2_weights = (1.0, 1.0)
    queue_size = 4096
    temperature = 0.2

    def __init__(self, preset: Preset, data: Data, *, w2: bool = False) -> None:
        super().__init__(preset, data, w2=w2)
        self.queue = nn.Buffer(F.normalize(torch.randn(self.queue_size, preset.dim)))

    def own_loss(self, views: list[Tensor], z1: Tensor, z2: Tensor) -> Tensor:
        key1, key2 = self.targets(views)
        loss = self.info_nce(z1, key2) + self.info_nce(z2, key1)
        self.queue = torch.cat([key1, key2, self.queue])[: self.queue_size]
        return loss

    def info_nce(self, z: Tensor, key: Tensor) -> Tensor:
        query = F.normalize(z) / self.temperature
        positive = (query * key).sum(1)
        negatives = (query @ self.queue.T).logsumexp(1)
        return (torch.logaddexp(positive, negatives) - positive).mean()


class BYOL(WithTeacher):
    """Grill et al., 2020: predict the other view's target."""

    w2_weights = (0.2, 0.2)

    def __init__(self, preset: Preset, data: Data, *, w2: bool = False) -> None:
        super().__init__(preset, data, w2=w2)
        self.predictor = mlp(preset.dim, preset.hidden, preset.dim)

    def own_loss(self, views: list[Tensor], z1: Tensor, z2: Tensor) -> Tensor:
        target1, target2 = self.targets(views)
        return self.prediction_error(z1, target2) + self.prediction_error(z2, target1)

    def prediction_error(self, z: Tensor, target: Tensor) -> Tensor:
        return (F.normalize(self.predictor(z)) - target).square().sum(1).mean()


class BarlowTwins(TwoViews):
    """Zbontar et al., 2021: bring the views' cross-correlation matrix to the identity."""

    w2_weights = (30.0, 0.0)
    redundancy_weight = 0.005

    def own_loss(self, views: list[Tensor], z1: Tensor, z2: Tensor) -> Tensor:
        correlation = standardize(z1).T @ standardize(z2) / len(z1)
        matched = correlation.diagonal()
        redundancy = correlation.square().sum() - matched.square().sum()
        return (1 - matched).square().sum() + self.redundancy_weight * redundancy


class ZeroCL(TwoViews):
    """Zhang et al., 2022: align the views once whitened, across features and across instances."""

    w2_weights = (30.0, 30.0)

    def own_loss(self, views: list[Tensor], z1: Tensor, z2: Tensor) -> Tensor:
        return self.whitened_mismatch(z1, z2) + self.whitened_mismatch(z1.T, z2.T)

    @staticmethod
    def whitened_mismatch(x1: Tensor, x2: Tensor) -> Tensor:
        matched = (zca_whiten(x1) * zca_whiten(x2)).mean(0)
        return (1 - matched).square().sum()


class IVNE(Recipe):
    """Kim et al., 2023: raise the cosine between views and the entropy of each view."""

    def __init__(self, preset: Preset, data: Data, *, n_views: int = 2) -> None:
        super().__init__(preset, data)
        self.n_views = n_views
        self.loss = IVNELoss()

    def objective(self, views: list[Tensor], labels: Tensor) -> Tensor:
        return self.loss([self(view) for view in views])
