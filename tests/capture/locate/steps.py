"""One backward pass of a plain loop, and the check that follows it."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.models import X, loader_of
from uniformity_monitor import RepresentationMonitor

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
