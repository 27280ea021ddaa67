"""Train one healthy run, and measure its parts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.store import Recording
from benchmarks.parts.runs import Classifier, Run
from benchmarks.scratch import runs as scratch
from benchmarks.scratch.data import fashion
from benchmarks.wide import runs as wide
from uniformity_monitor import Report, RepresentationMonitor
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.parts.tokens import token_sums
from uniformity_monitor._measure.statistics import Statistics

_ROWS_IN_A_GROUP = 16
_EPOCHS, _TRAINING, _HELD_OUT, _BATCH, _WIDTH = 15, 1536, 512, 64, 32


def record(run: Run) -> Recording:
    """Train the run, and return each layer's baseline and its checks."""
    recipe = run.recipe

    def measure(
        z: Tensor, *pair: Tensor, labels: Tensor | None, tokens: Tensor | None = None
    ) -> Report:
        """Measure with many small, meaningless groups, whose noise must raise no alert."""
        statistics, groups = Statistics(), torch.arange(len(z)) // _ROWS_IN_A_GROUP
        statistics.add(z, labels if run.has_labels else None, groups=groups)
        if pair:
            statistics.add_pairs(*pair, groups=groups)
        if tokens is not None:
            statistics.add_tokens(token_sums(tokens))
        return summarise(statistics)

    if isinstance(recipe, Classifier):
        return Recording(_classify(recipe, run.has_labels))
    if isinstance(recipe, scratch.Run):
        from benchmarks.scratch.train import record as record_from_scratch

        return record_from_scratch(recipe, measure)
    if isinstance(recipe, wide.Run):
        from benchmarks.wide.train import record as record_wide

        return record_wide(recipe, lambda z, z2, labels: measure(z, z, z2, labels=labels))
    from benchmarks.finetune.train import Check
    from benchmarks.finetune.train import record as record_finetune

    def measure_check(check: Check) -> Report:
        pair = () if check.z2 is None else (check.z, check.z2)
        return measure(check.z, *pair, labels=check.labels, tokens=check.tokens)

    return record_finetune(recipe, measure_check)


class _Network(nn.Module):
    def __init__(self, encoder: str, classes: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, _WIDTH, 2 + (encoder == "conv"), 2)
        self.position = nn.Parameter(0.02 * torch.randn(49, _WIDTH)) if encoder == "vit" else None
        if encoder == "vit":
            blocks = [nn.TransformerEncoderLayer(_WIDTH, 2, 64, 0, batch_first=True) for _ in "12"]
        else:
            blocks = [nn.ReLU(), nn.Conv2d(_WIDTH, _WIDTH, 3), nn.BatchNorm2d(_WIDTH), nn.ReLU()]
        self.tokens = nn.Sequential(*blocks)
        self.features = nn.Sequential(nn.Linear(_WIDTH, 64), nn.Tanh())
        self.head = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.embed(images)
        if self.position is None:
            return self.head(self.features(self.tokens(maps).mean((2, 3))))
        return self.head(self.features(self.tokens(maps.flatten(2).mT + self.position).mean(1)))


def _classify(run: Classifier, has_labels: bool) -> dict[str, list[Report]]:
    """Train under a real monitor, whose groups are the darker and the brighter images."""
    torch.manual_seed(run.seed)
    pixels, labels = fashion()
    is_left_out = [
        run.rare and label == run.garments[0] and row % 10 for row, label in enumerate(labels)
    ]
    rows = [r for r, label in enumerate(labels) if label in run.garments and not is_left_out[r]]
    rows = rows[: _HELD_OUT + _TRAINING]
    x = F.avg_pool2d(torch.tensor(pixels[rows]).unsqueeze(1) / 255, 2)
    y = torch.tensor([run.garments.index(labels[row]) for row in rows])
    network, middle = _Network(run.encoder, len(run.garments)), x.mean((1, 2, 3)).median()
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    monitor = RepresentationMonitor(
        network,
        ["tokens", "features"],
        held_out=[(x[:_HELD_OUT], y[:_HELD_OUT])],
        labels=None if has_labels else False,
        groups=lambda batch: batch[0].mean((1, 2, 3)) > middle,
        rules=[],
        strict=True,
    )
    for epoch in range(_EPOCHS):
        for batch in (_HELD_OUT + torch.randperm(_TRAINING)).split(_BATCH):
            optimiser.zero_grad()
            F.cross_entropy(network(x[batch]), y[batch]).backward()
            optimiser.step()
        monitor.check(epoch, (epoch + 1) * _TRAINING // _BATCH)
    return {name: [monitor.baseline[name], *own] for name, own in monitor.history.items()}
