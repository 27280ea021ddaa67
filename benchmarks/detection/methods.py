"""Nine self-supervised losses whose guard against collapse can be removed."""

from __future__ import annotations

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.networks import Encoder, dense
from benchmarks.detection.run import Run

_PARTS = {
    "predictor": ("byol", "simsiam"),
    "prototypes": ("swav", "dino"),
    "teacher": ("byol", "dino"),
}


class Learner(Encoder):
    """A backbone and a projector, with every extra part that one of the methods needs."""

    def __init__(self, run: Run, side: int) -> None:
        super().__init__(run, side)
        self.run = run
        if run.method == "simsiam" and run.batchnorm:
            self.projector.append(nn.BatchNorm1d(run.dim, affine=False))
        self.predictor = nn.Sequential(*dense(run.dim, 64, run), nn.Linear(64, run.dim))
        self.prototypes = nn.Parameter(torch.randn(64, run.dim))
        self.teacher = deepcopy(self._online()).requires_grad_(False)
        self.centre = torch.zeros(64)

    def remove_unused_parts(self) -> None:
        """Leave the model as a user would write it, with no weights that never train."""
        for part, methods in _PARTS.items():
            if self.run.method not in methods:
                delattr(self, part)

    def loss(self, x1: Tensor, x2: Tensor, fault: str) -> Tensor:
        """The run's loss on two views, without the guard that `fault` names."""
        z = torch.stack([self(x1), self(x2)])
        if self.run.method in ("byol", "dino"):
            return getattr(self, self.run.method)(z, self._targets(x1, x2), fault)
        return getattr(self, self.run.method)(z, fault)

    def simclr(self, z: Tensor, fault: str) -> Tensor:
        if fault == "no_negatives":
            return _distance(*z)
        u = F.normalize(z.flatten(0, 1), dim=1)
        logits = (u @ u.T / self.run.temperature).fill_diagonal_(-torch.inf)
        return F.cross_entropy(logits, torch.arange(len(u)).roll(len(u) // 2))

    def byol(self, z: Tensor, targets: Tensor, fault: str) -> Tensor:
        return _distance(self._predict(z, fault), targets.flip(0))

    def simsiam(self, z: Tensor, fault: str) -> Tensor:
        targets = z if fault == "no_stop_gradient" else z.detach()
        return _distance(self._predict(z, fault), targets.flip(0)) / 2

    def vicreg(self, z: Tensor, fault: str) -> Tensor:
        loss = F.mse_loss(*z)
        if fault != "no_variance":
            loss = loss + F.relu(1 - (z.var(1) + 1e-4).sqrt()).mean()
        if fault != "no_covariance":
            weight = (1 / 3 if self.run.high_rank else 1 / 25) / self.run.dim
            loss = loss + weight * sum(_off_diagonal(view.T.cov()) for view in z)
        return loss

    def barlow(self, z: Tensor, fault: str) -> Tensor:
        a, b = (F.batch_norm(view, None, None, training=True) for view in z)
        correlation = a.T @ b / len(a)
        weight = (fault != "no_redundancy") * (20 if self.run.high_rank else 2) / self.run.dim
        loss = (1 - correlation.diagonal()).square().sum() + weight * _off_diagonal(correlation)
        return loss / self.run.dim

    def align_uniform(self, z: Tensor, fault: str) -> Tensor:
        if fault == "no_uniformity":
            return _distance(*z)
        u = F.normalize(z, dim=2)
        kernel = (4 * (u @ u.mT - 1)).exp().triu(1)
        return _distance(*z) + kernel.sum((1, 2)).log().mean()

    def wmse(self, z: Tensor, fault: str) -> Tensor:
        if fault == "no_whitening":
            return _distance(*z)
        # Groups of columns are whitened apart, since a batch cannot whiten a wide projector.
        groups = z.flatten(0, 1).T.unflatten(0, (-1, min(self.run.dim, 32))).double()
        groups = groups - groups.mean(2, keepdim=True)
        covariance = groups @ groups.mT / groups.shape[2] + 1e-6 * torch.eye(groups.shape[1])
        factor = torch.linalg.cholesky_ex(covariance).L
        white = torch.linalg.solve_triangular(factor, groups, upper=False)
        return _distance(*white.flatten(0, 1).T.float().chunk(2))

    def swav(self, z: Tensor, fault: str) -> Tensor:
        scores = self._scores(z)
        codes = (scores.detach() / 0.05).softmax(2)
        for _ in range(0 if fault == "no_sinkhorn" else 3):
            codes = F.normalize(F.normalize(codes, p=1, dim=1), p=1, dim=2)
        return _cross_entropy(scores, codes)

    def dino(self, z: Tensor, targets: Tensor, fault: str) -> Tensor:
        scores = self._scores(targets).detach()
        centred = scores if fault == "no_centring" else scores - self.centre
        self.centre.lerp_(scores.mean((0, 1)), 0.1)
        return _cross_entropy(self._scores(z), (centred / 0.04).softmax(2))

    def _online(self) -> nn.Module:
        return nn.Sequential(self.backbone, self.projector)

    def _predict(self, z: Tensor, fault: str) -> Tensor:
        return z if fault == "no_predictor" else torch.stack([self.predictor(view) for view in z])

    def _scores(self, z: Tensor) -> Tensor:
        return F.normalize(z, dim=2) @ F.normalize(self.prototypes, dim=1).T

    @torch.no_grad()
    def _targets(self, x1: Tensor, x2: Tensor) -> Tensor:
        for slow, fast in zip(self.teacher.parameters(), self._online().parameters(), strict=True):
            slow.lerp_(fast, 0.02)
        return torch.stack([self.teacher(x1), self.teacher(x2)])


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return 2 - 2 * F.cosine_similarity(a, b, dim=-1).mean()


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix.square().sum() - matrix.diagonal().square().sum()


def _cross_entropy(scores: Tensor, codes: Tensor) -> Tensor:
    """Each view predicts the other view's codes."""
    return -(codes.flip(0) * (scores / 0.1).log_softmax(2)).sum(2).mean()
