"""Variational autoencoders on clean images."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection import probe
from benchmarks.detection.data import SIDE, garments
from benchmarks.detection.networks import WIDTH, backbone
from benchmarks.detection.run import Run
from benchmarks.detection.task import HELD_OUT_ROWS, Task, batches

_BATCH_SIZE = 96
_KL_WEIGHTS = {"high_kl_weight": 30, "very_high_kl_weight": 200}


class VAE(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        is_conv = run.method == "conv_vae"
        self.encoder = backbone(replace(run, encoder="conv") if is_conv else run, SIDE)
        self.mean, self.log_variance = nn.Linear(WIDTH, run.dim), nn.Linear(WIDTH, run.dim)
        if is_conv:
            maps = nn.Linear(WIDTH, 8 * 49), nn.ReLU(), nn.Unflatten(1, (8, 7, 7))
            last = [*maps, nn.ConvTranspose2d(8, 1, 2, 2)]
        else:
            last = [nn.Linear(WIDTH, SIDE * SIDE), nn.Unflatten(1, (1, SIDE, SIDE))]
        self.decoder = nn.Sequential(nn.Linear(run.dim, WIDTH), nn.ReLU(), *last)

    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images)
        return self.mean(features), self.log_variance(features)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.posterior(images)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return self.decoder(code), mean, log_variance


def task(run: Run) -> Task:
    training, watched, unseen = garments()
    model, watched = VAE(run), watched[:HELD_OUT_ROWS]
    noise = torch.randn(len(unseen), run.dim)

    def loss(step: int) -> Tensor:
        images = training.draw(_BATCH_SIZE).inputs
        logits, mean, log_variance = model(images)
        error = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + _KL_WEIGHTS.get(run.fault_at(step), 1) * divergence) / _BATCH_SIZE

    def score() -> float:
        # Means that have shrunk far below the posterior's noise would still probe well.
        mean, log_variance = model.posterior(unseen.inputs)
        return probe.accuracy(mean + (log_variance / 2).exp() * noise, unseen.labels)

    held_out = batches(watched.inputs, *[watched.labels] * run.labels)
    return Task(model, held_out, loss, score, rates={"adam": 3e-3, "sgd": 3e-3})
