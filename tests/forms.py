"""Models assembled from parts, and a short fit that measures them."""

from functools import partial

import lightning.pytorch as L
import torch
from torch import nn

from tests.models import (
    Model,
    backbone,
    head,
    held_out,
    train_loader,
    trainer_with,
)
from uniformity_monitor import UniformityMonitor


class Assembled(Model):
    """A model of the given parts, which trains through `embed`.

    That is no method, so a monitor cannot get the right values by calling it.
    """

    @property
    def embed(self):
        return partial(self._embed, self)

    def __init__(self, parts, embed):
        L.LightningModule.__init__(self)
        torch.manual_seed(0)
        for name, part in parts().items():
            setattr(self, name, part)
        self._embed = embed


def build(parts, embed, forward=None):
    methods = {"forward": forward} if forward else {}
    return type("Custom", (Assembled,), methods)(parts, embed)


class Lambda(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or nn.Identity()

    def forward(self, x):
        return self.function(self.inner(x))


def frozen(module):
    return module.requires_grad_(False)


def standard(projector=head):
    return lambda: {"backbone": backbone(), "projector": projector()}


def chain(m, x):
    return m.projector(m.backbone(x))


def as_tokens(z):
    return z.view(len(z), 3, -1)


def as_map(z):
    return z.view(len(z), -1, 2, 2)


def fit(model, data=None, **options):
    monitor = UniformityMonitor(
        held_out=held_out() if data is None else data, strict=True, **options
    )
    trainer = trainer_with(monitor, max_epochs=1)
    trainer.fit(model, train_loader())
    return trainer.callback_metrics, monitor


def is_unhooked(model):
    kinds = {type(value).__name__ for m in model.modules() for value in vars(m).values()}
    return "_HookedMethod" not in kinds and not any(
        "forward" in vars(m) or m._forward_hooks for m in model.modules()
    )
