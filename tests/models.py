"""Tiny models, data and Trainers for the callback's tests."""

import lightning.pytorch as L
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.naive import assert_matches

WIDTH = 16


def rows(n=96, seed=0, width=WIDTH):
    return torch.randn(n, width, generator=torch.Generator().manual_seed(seed))


X = rows(90, seed=1)
X2 = X + 0.3 * rows(90, seed=2)


def loader_of(*tensors, batch_size=16, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def held_out(**options):
    return loader_of(X, X2, **options)


def train_loader(**options):
    x = rows(64, seed=3)
    return loader_of(x, x + 0.3 * rows(64, seed=4), **options)


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def backbone():
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.1))


def head(width=12):
    return nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, width))


class Contrastive:
    """SimCLR in a few lines, for either package's LightningModule. It has no `forward`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.projector = backbone(), head()

    def embed(self, x):
        return self.projector(self.backbone(x))

    def loss(self, batch):
        a, b = (nn.functional.normalize(self.embed(view)) for view in batch[:2])
        return nn.functional.cross_entropy(a @ b.T / 0.2, torch.arange(len(a), device=a.device))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-2)


class Model(Contrastive, L.LightningModule):
    pass


class Validated(Model):
    """Runs its projector on the first tensor of each validation and test batch."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.embed(batch[0])

    def test_step(self, batch, batch_idx):
        self.embed(batch[0])


class Collapsing(Validated):
    """Gives one point for every input in the epochs of `bad`, and trains well in the others."""

    def __init__(self, bad=range(3, 1000)):
        super().__init__()
        self.bad = bad
        self.projector = nn.Sequential(head(), _Switch())

    def on_train_epoch_start(self):
        self.projector[1].collapsed.fill_(self.current_epoch in self.bad)


class _Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("collapsed", torch.tensor(False))

    def forward(self, z):
        return z * 0 + 1 if self.collapsed else z


def trainer_with(*callbacks, package=L, **options):
    defaults = {
        "max_epochs": 2,
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))


@torch.no_grad()
def assert_measured(metrics, model, embed=None, x=X, x2=X2, prefix="", tolerance=2e-5):
    """`metrics` are those of the model's own eval-mode embeddings of `x`."""
    model.eval()
    embed = embed or model.embed
    pair = None if x2 is None else (embed(x), embed(x2))
    assert_matches(metrics, embed(x), pair, prefix=prefix, tolerance=tolerance, relative=tolerance)


class TwoOptimisers(Validated):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimiser in self.optimizers():
            optimiser.step()
            optimiser.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.backbone, self.projector)]
