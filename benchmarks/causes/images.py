"""Runs on images under Lightning, from scratch and from pretrained ResNets."""

from typing import Any

import lightning.pytorch as L
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.causes.data import load
from benchmarks.causes.runs import IMAGE_MODELS, Run
from benchmarks.detection import run as detection
from benchmarks.detection.data import augment
from benchmarks.detection.methods import Learner
from uniformity_monitor import UniformityMonitor

_GUARDS = {
    "simclr": "no_negatives",
    "vicreg": "no_variance",
    "barlow": "no_redundancy",
    "align_uniform": "no_uniformity",
    "simsiam": "no_stop_gradient",
}
_STEPS_IN_AN_EPOCH = 10


class Faulty(L.LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        encoder, method, self.dataset = run.model.split()
        self.run, self.is_pretrained = run, encoder in IMAGE_MODELS
        kind = "mlp" if self.is_pretrained else encoder.removesuffix("_bn")
        plan = detection.Run(method, kind, batchnorm="_bn" in encoder)
        learner = Learner(plan, side=load(self.dataset)[0].shape[-1])
        self.backbone, self.projector = learner.backbone, learner.projector
        if self.is_pretrained:
            name = f"hf_hub:{IMAGE_MODELS[encoder]}"
            self.backbone = timm.create_model(name, pretrained=True, num_classes=0)
            self.projector = nn.Identity()
        self.predictor, self._loss = learner.predictor, getattr(learner, method)
        self.fault_epoch = (3 if self.is_pretrained else 8) * run.is_late
        self.guard = _GUARDS[method]
        self.places: tuple[str, ...] = ()
        if run.fault == "overflow":
            self._make_it_overflow()

    @property
    def fault(self) -> str:
        return self.run.fault if self.current_epoch >= self.fault_epoch else ""

    def pairs(self, samples: list[Any]) -> tuple[Tensor, Tensor]:
        """The training loader's collate function."""
        images = torch.stack([image for (image,) in samples])
        first, second = self.views_of(images)
        if self.fault == "corrupt":
            first[0, 0, 0, 0] = torch.nan
        if self.fault == "blank":
            return first * 0, second * 0
        return first, second.roll(1, 0) if self.fault == "mispaired" else second

    def views_of(self, images: Tensor) -> list[Tensor]:
        views = [augment(images), augment(images)]
        if not self.is_pretrained:
            return views
        return [
            F.interpolate((v - 0.45) / 0.225, 32, mode="bilinear").repeat(1, 3, 1, 1) for v in views
        ]

    def training_step(self, batch: Any, _: int) -> Tensor:
        z = torch.stack([self.projector(self.backbone(view)) for view in batch])
        return self._loss(z.float(), self.guard if self.fault == "no_guard" else "")

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(
            self.parameters(), 1e-3 if self.is_pretrained else 2e-3, fused=True
        )

    @torch.no_grad()
    def on_train_epoch_start(self) -> None:
        if self.current_epoch != self.fault_epoch:
            return
        group = self.trainer.optimizers[0].param_groups[0]
        if self.fault == "rate":
            group["lr"] *= 100 if self.is_pretrained else 500
        elif self.fault == "decay":
            group["weight_decay"] = 0.15 / group["lr"]
        elif self.fault == "stale":
            norm = self._second_of(nn.BatchNorm1d, nn.BatchNorm2d)
            norm.running_mean.sub_(300 * norm.running_var.sqrt())
            norm.momentum = 0
        elif self.fault == "dead":
            self._before_a_relu().bias.fill_(-1000)

    def _second_of(self, *kinds: type) -> Any:
        found = [(p, m) for p, m in self.named_modules() if isinstance(m, kinds)]
        path, module = found[1]
        self.places = (path,)
        return module

    def _before_a_relu(self) -> Any:
        """The last before the embedding."""
        own = [(p, m) for p, m in self.named_modules() if p.startswith(("backbone", "projector"))]
        last = max(i for i, (_, module) in enumerate(own) if isinstance(module, nn.ReLU))
        first = max(i for i in range(last) if getattr(own[i][1], "bias", None) is not None)
        self.places = tuple(path for path, _ in own[first : last + 1])
        return own[first][1]

    @torch.no_grad()
    def adapt_statistics(self, images: Tensor) -> None:
        """BatchNorm's move to new data would be a second fault."""
        for batch in images[:1280].split(64):
            self.backbone(torch.cat(self.views_of(batch)))

    @torch.no_grad()
    def _make_it_overflow(self) -> None:
        self._second_of(nn.Linear).weight.mul_(5e5)


def train(run: Run) -> tuple[UniformityMonitor, tuple[str, ...]]:
    torch.manual_seed(0)
    model = Faulty(run)
    images, held_out, _ = load(model.dataset)
    if model.is_pretrained:
        model.adapt_statistics(images)
    size, samples = (32, 192) if model.is_pretrained else (128, 512)
    monitor = UniformityMonitor(
        held_out=DataLoader(TensorDataset(*model.views_of(held_out[:samples])), size),
        stop_on_collapse=True,
        jsonl=False,
        strict=True,
    )
    in_half = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
    L.Trainer(
        accelerator="cpu",
        max_epochs=model.fault_epoch + (5 if model.is_pretrained else 16),
        limit_train_batches=_STEPS_IN_AN_EPOCH,
        callbacks=[monitor],
        plugins=in_half if run.fault == "overflow" else None,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(TensorDataset(images), size, shuffle=True, collate_fn=model.pairs))
    return monitor, model.places
