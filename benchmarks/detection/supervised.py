"""Classifiers, regressions and metric learning on obscured images."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection import probe
from benchmarks.detection.data import SIDE, Samples, garments, obscure
from benchmarks.detection.networks import WIDTH, Encoder, backbone
from benchmarks.detection.run import Run
from benchmarks.detection.task import HELD_OUT_ROWS, Task, batches, group_option

_BATCH_SIZE, _MARGIN = 96, 0.3
# Tops, long sleeves, shoes, full length, and things that are often dark.
_TAGS = ((0, 2, 4, 6), (2, 4, 6), (5, 7, 9), (1, 3), (5, 7, 8))


class Predictor(nn.Module):
    """A backbone and a linear head."""

    def __init__(self, run: Run, outputs: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone(run, SIDE), nn.Linear(WIDTH, outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


class MarginEncoder(Encoder):
    """An encoder with a learnt centre for each class."""

    def __init__(self, run: Run, classes: int) -> None:
        super().__init__(run, SIDE)
        self.centres = nn.Parameter(0.1 * torch.randn(classes, run.dim))


def task(run: Run) -> Task:
    training, watched, unseen = _samples(run)
    watched, probed = watched[:HELD_OUT_ROWS], obscure(unseen.inputs)
    model = _model(run, training.labels)
    grade = probe.explained_variance if run.method == "regression" else probe.accuracy

    def loss(step: int) -> Tensor:
        batch, fault = training.draw(_BATCH_SIZE), run.fault_at(step)
        labels = batch.labels.roll(1, 0) if fault == "mispaired" else batch.labels
        outputs = model(obscure(batch.inputs))
        if isinstance(model, MarginEncoder):
            return _margin_softmax(outputs, model.centres, labels, fault)
        if run.kind == "metric learning":
            return _pair_loss(run, outputs, labels, fault)
        return _HEAD_LOSSES[run.method](outputs, labels)

    return Task(
        model,
        batches(obscure(watched.inputs), *[watched.labels] * run.labels),
        loss,
        lambda: grade(model.backbone(probed), unseen.labels),
        rates={"adam": 3e-3, "sgd": 0.01 if run.method == "regression" else 0.05},
        monitor_options=group_option(run),
    )


def _samples(run: Run) -> tuple[Samples, ...]:
    """Return the samples for training, the monitor and the probe. The probe's stay balanced."""
    count = 10 if run.method == "regression" else run.classes or 10
    order = torch.randperm(10)[:count].tolist() if count < 10 else range(10)
    training, watched, unseen = garments(tuple(order))
    if run.method == "regression":
        return _with_targets(run.classes or 1, training, watched, unseen)
    if run.skewed:
        kept = torch.logspace(0, -1, count)
        training, watched = (s[torch.rand(len(s)) < kept[s.labels]] for s in (training, watched))
    if run.method == "multilabel":
        tags = torch.tensor([[float(label in tag) for tag in _TAGS] for label in range(10)])
        training, watched = (Samples(s.inputs, tags[s.labels]) for s in (training, watched))
    return training, watched, unseen


def _with_targets(count: int, *sets: Samples) -> tuple[Samples, ...]:
    """The targets are the clean image's first principal components, at unit variance."""
    pixels = sets[0].inputs.flatten(1)
    variances, axes = torch.linalg.eigh(pixels.T.cov())
    axes = axes[:, -count:] / variances[-count:].sqrt()
    return tuple(Samples(s.inputs, (s.inputs.flatten(1) - pixels.mean(0)) @ axes) for s in sets)


def _model(run: Run, labels: Tensor) -> Predictor | Encoder:
    outputs = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
    if run.kind != "metric learning":
        return Predictor(run, outputs)
    return MarginEncoder(run, outputs) if run.method == "margin_softmax" else Encoder(run, SIDE)


def _margin_softmax(z: Tensor, centres: Tensor, labels: Tensor, fault: str) -> Tensor:
    cosines, own = F.normalize(z) @ F.normalize(centres).T, F.one_hot(labels, len(centres))
    if fault == "no_negatives":
        return 1 - (cosines * own).sum(1).mean()
    return F.cross_entropy(16 * (cosines - _MARGIN * own), labels)


def _pair_loss(run: Run, z: Tensor, labels: Tensor, fault: str) -> Tensor:
    u, itself = F.normalize(z), torch.eye(len(z), dtype=torch.bool)
    cosines, same = u @ u.T, labels[:, None] == labels
    positives = same & ~itself
    if fault == "no_negatives":
        return ((1 - cosines) * positives).sum() / positives.sum()
    if run.method == "supcon":
        chances = (cosines / run.temperature).masked_fill(itself, -1e4).log_softmax(1)
        return -((chances * positives).sum(1) / positives.sum(1).clamp_min(1)).mean()
    distances = (2 - 2 * cosines).clamp_min(1e-8).sqrt()
    if run.method == "batch_hard":
        near, far = (distances * positives).amax(1), distances.masked_fill(same, 9).amin(1)
    else:
        draws = torch.rand(len(z), len(z))
        near, far = (
            distances.gather(1, (draws * allowed).argmax(1, keepdim=True))
            for allowed in (positives, ~same)
        )
    return F.relu(near - far + _MARGIN).mean()


_HEAD_LOSSES: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "classifier": F.cross_entropy,
    "multilabel": F.binary_cross_entropy_with_logits,
    "regression": F.mse_loss,
}
