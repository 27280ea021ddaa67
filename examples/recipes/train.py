"""One monitored run of one recipe."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from examples.recipes.augment import augment, rotate
from examples.recipes.base import Recipe, Untrained
from examples.recipes.data import Data
from examples.recipes.presets import Preset
from examples.recipes.self_supervised import BYOL, IVNE, BarlowTwins, MoCoV2, ZeroCL
from examples.recipes.supervised import Supervised, shannon_entropy
from uniformity_monitor import UniformityMonitor
from uniformity_monitor.losses import VNELoss

RECIPES: dict[str, Callable[[Preset, Data], Recipe]] = {
    "untrained": Untrained,
    "moco": MoCoV2,
    "moco+w2": partial(MoCoV2, w2=True),
    "byol": BYOL,
    "byol+w2": partial(BYOL, w2=True),
    "barlow-twins": BarlowTwins,
    "barlow-twins+w2": partial(BarlowTwins, w2=True),
    "zero-cl": ZeroCL,
    "zero-cl+w2": partial(ZeroCL, w2=True),
    "ivne-2": partial(IVNE, n_views=2),
    "ivne-6": partial(IVNE, n_views=6),
    "supervised": Supervised,
    "supervised+vne-plus": partial(Supervised, regulariser=VNELoss(raise_rank=True)),
    "supervised+vne-minus": partial(Supervised, regulariser=VNELoss(raise_rank=False)),
    "supervised+se-minus": partial(Supervised, regulariser=shannon_entropy),
}

SHIFT_DEGREES = 30
METRICS = ("uniformity", "wasserstein", "alignment", "effective_rank")

Scores = dict[str, float]


class Scoreboard(Callback):
    """After each epoch: top-1 accuracy on upright and rotated test images, beside the metrics."""

    def __init__(self, monitor: UniformityMonitor, show: Callable[[str], None]) -> None:
        self.monitor = monitor
        self.show = show
        self.epochs: list[Scores] = []

    def on_train_epoch_end(self, trainer: Trainer, recipe: Recipe) -> None:
        recipe.eval()
        classify, test = recipe.classifier(), recipe.data.test

        def top1(images: Tensor) -> float:
            return 100 * (classify(recipe.features(images)) == test.labels).float().mean().item()

        scores = {
            "top1": top1(test.images),
            "top1_rotated": top1(rotate(test.images, SHIFT_DEGREES)),
        }
        recipe.train()
        recipe.log_dict(scores)
        report = self.monitor.history[recipe.monitored_layer][-1]
        scores |= {name: report.metrics[name] for name in METRICS}
        self.epochs.append(scores)
        values = "  ".join(f"{name} {value:.3f}" for name, value in scores.items())
        self.show(f"epoch {trainer.current_epoch}  {values}")


def train(
    name: str,
    preset: Preset,
    data: Data,
    *,
    seed: int,
    out: Path,
    show: Callable[[str], None] = print,
) -> list[Scores]:
    """Train the recipe, write TensorBoard logs under `out`, and return each epoch's scores."""
    seed_everything(seed, verbose=False)
    recipe = RECIPES[name](preset, data)
    monitor = UniformityMonitor(
        recipe.monitored_layer, held_out=data.test.images.split(preset.batch_size), augment=augment
    )
    scoreboard = Scoreboard(monitor, show)
    trainer = Trainer(
        max_epochs=1 if isinstance(recipe, Untrained) else preset.epochs,
        devices=1,
        callbacks=[monitor, scoreboard],  # In this order, so that the report is this epoch's.
        logger=TensorBoardLogger(out, name=name),
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(
        TensorDataset(data.train.images, data.train.labels),
        batch_size=preset.batch_size,
        shuffle=True,
        drop_last=True,
        generator=torch.Generator().manual_seed(seed),
    )
    trainer.fit(recipe, loader)
    return scoreboard.epochs
