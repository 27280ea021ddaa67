"""Train SimSiam twice on scikit-learn's digits: as published, and without its stop-gradient."""

import logging
import os
import sys
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torch.utils.data import DataLoader

from uniformity_monitor import UniformityMonitor


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


class SimSiam(L.LightningModule):
    """Chen and He (2021). Nothing in it knows of the monitor."""

    def __init__(self, stop_gradient: bool) -> None:
        super().__init__()
        self.stop_gradient = stop_gradient
        self.backbone = nn.Sequential(mlp(64, 256, 256), nn.BatchNorm1d(256), nn.ReLU())
        self.projector = nn.Sequential(mlp(256, 256, 64), nn.BatchNorm1d(64, affine=False))
        self.predictor = mlp(64, 32, 64)

    def training_step(self, views: list[Tensor], batch_idx: int) -> Tensor:
        z1, z2 = (self.projector(self.backbone(view)) for view in views)
        p1, p2 = self.predictor(z1), self.predictor(z2)
        if self.stop_gradient:
            z1, z2 = z1.detach(), z2.detach()
        loss = -(cosine_similarity(p1, z2) + cosine_similarity(p2, z1)).mean() / 2
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-3)


def two_views(images: list[Tensor]) -> list[Tensor]:
    x = torch.stack(images)
    return [x * (torch.rand_like(x) > 0.3) + 0.2 * torch.randn_like(x) for _ in range(2)]


def train(name: str, stop_gradient: bool, folder: Path) -> UniformityMonitor:
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    training = DataLoader(digits[:1280], batch_size=64, shuffle=True, collate_fn=two_views)
    held_out = DataLoader(digits[1280:], batch_size=256, collate_fn=two_views)

    monitor = UniformityMonitor(held_out=held_out, stop_on_collapse=True)
    loggers = [
        TensorBoardLogger(folder / "tensorboard", name),
        MLFlowLogger(
            "simsiam",
            run_name=name,
            tracking_uri=f"sqlite:///{folder / 'mlflow.db'}",
            artifact_location=(folder / "artifacts").as_uri(),
        ),
    ]
    L.Trainer(
        max_epochs=30,
        devices=1,
        callbacks=[monitor],
        logger=loggers,
        log_every_n_steps=20,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(SimSiam(stop_gradient), training)
    return monitor


if __name__ == "__main__":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    torch.set_num_threads(1)  # So small a model only loses by more, above all on a busy machine.
    logging.disable(logging.INFO)
    logging.getLogger("lightning.pytorch.loggers.mlflow").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    folder = Path("runs").absolute()
    folder.mkdir(exist_ok=True)
    for name, stop_gradient in [("healthy", True), ("no-stop-gradient", False)]:
        print(f"\n== SimSiam, {name} ==")
        monitor = train(name, stop_gradient, folder)
        ranks = [each.metrics["centred_effective_rank"] for each in monitor.history["projector"]]
        print("Directions in use, by epoch:", *(f"{rank:.1f}" for rank in ranks))
    programs = Path(sys.executable).parent
    print("\nTo open the dashboards:")
    print(f"  {programs / 'tensorboard'} --logdir {folder / 'tensorboard'}")
    print(f"  {programs / 'mlflow'} ui --backend-store-uri sqlite:///{folder / 'mlflow.db'}")
