"""One backward pass of a plain loop, and the check that follows it."""

import lightning.pytorch as L
import torch
from torch import nn
from torch.nn import functional as F

from tests.models import X, loader_of, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor

LABELS = X[:, :5].argmax(1)
IMAGES, TOKENS = X.view(-1, 1, 4, 4), X.view(-1, 4, 4)


class Net(nn.Module):
    """The given parts, and no `forward` that a monitor could call."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


def contrast(a, b):
    return F.cross_entropy(F.normalize(a) @ F.normalize(b).T / 0.2, torch.arange(len(a)))


def repel(z):
    return torch.pdist(z).neg().exp().mean()


def watched(model, batch, loss, **options):
    """The monitor and its reports. The model is left in eval mode."""
    held_out = loader_of(*batch, batch_size=32)
    with RepresentationMonitor(model.train(), held_out=held_out, strict=True, **options) as monitor:
        loss(*(part[-24:] for part in batch)).backward()
        reports = monitor.check(0)
    model.eval()
    return monitor, reports


def fitted(model, batch, loss, *, rows=24, **options):
    """The same under Lightning, where the monitor sees the whole step. No weight moves."""

    class Module(L.LightningModule):
        def training_step(self, batch):
            return loss(*batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    module = Module()
    for name, part in (*model.named_children(), *model.named_parameters(recurse=False)):
        setattr(module, name, part)
    held_out = loader_of(*batch, batch_size=32)
    monitor = UniformityMonitor(held_out=held_out, strict=True, **options)
    trainer = trainer_with(monitor, max_epochs=1, limit_train_batches=1)
    trainer.fit(module.train(), loader_of(*batch, batch_size=rows))
    module.eval()
    return monitor, {name: reports[-1] for name, reports in monitor.history.items()}


def mlp(before, after):
    return nn.Sequential(nn.Linear(before, 24), nn.Tanh(), nn.Linear(24, after))
