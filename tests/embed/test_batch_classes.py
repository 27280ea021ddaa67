"""Batches that are objects of the user's own classes."""

from types import SimpleNamespace

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.locate.steps import LABELS, mlp
from tests.models import X, trainer_with
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._torch.containers import cloned, named_tensors, register_batch


class Table:
    """It gives its columns by key and as attributes, which makes `copy.copy` recurse."""

    def __init__(self, x, y):
        self._columns = {"x": x, "y": y}

    def __getattr__(self, name):
        if name not in self._columns:
            raise AttributeError(name)
        return self._columns[name]

    def __getitem__(self, name):
        return self._columns[name]

    def __len__(self):
        return len(self.x)

    def to(self, device):
        return Table(self.x.to(device), self.y.to(device))


class Slotted:
    __slots__ = ("unset", "x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


class Moving:
    """Its `to` writes to the object itself."""

    def __init__(self, x, y):
        self.x, self.y, self.moves = x, y, 0

    def to(self, device):
        self.x, self.y, self.moves = self.x.to(device), self.y.to(device), self.moves + 1
        return self


def namespace(x, y):
    return SimpleNamespace(x=x, y=y)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.last = mlp(16, 10), nn.Linear(10, 5)

    def forward(self, batch):
        return self.last(self.trunk(batch.x.mul_(2)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch), batch.y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def loader_of(kind, rows):
    def collate(samples):
        return kind(*torch.utils.data.default_collate(samples))

    return DataLoader(TensorDataset(X, LABELS), rows, collate_fn=collate)


def assert_measured(monitor, model, key="projector"):
    metrics = monitor.history[key][-1].metrics
    assert monitor.verified[key] is True
    assert "knn_accuracy" in metrics
    assert_matches(metrics, model.trunk(2 * X).detach())


@pytest.mark.parametrize("kind", [Table, Slotted, Moving, namespace])
def test_a_plain_loop_gives_the_model_the_whole_object(kind):
    model = Classifier()
    with RepresentationMonitor(model, held_out=loader_of(kind, 32), strict=True) as monitor:
        model.training_step(next(iter(loader_of(kind, 24)))).backward()
        monitor.check(0)
    assert_measured(monitor, model)


@pytest.mark.parametrize("base", [Table, Slotted])
def test_trainings_own_batches_are_kept(base):
    # A new class, which no other test has shown to a monitor.
    kind = type("Fresh", (base,), {"__slots__": ()})
    model, monitor = Classifier(), UniformityMonitor(strict=True)
    trainer_with(monitor, max_epochs=1).fit(model, loader_of(kind, 24))
    assert_measured(monitor, model, "projector_train")


def test_the_users_objects_are_not_written_to():
    kind = type("Fresh", (Moving,), {})
    batches = list(loader_of(kind, 32))
    before = [dict(vars(batch)) for batch in batches]
    model, monitor = Classifier(), UniformityMonitor(held_out=batches, strict=True)
    trainer_with(monitor, max_epochs=1).fit(model, loader_of(kind, 24))
    assert_measured(monitor, model)
    for batch, attributes in zip(batches, before, strict=True):
        assert all(part is attributes[name] for name, part in vars(batch).items())
    assert torch.equal(torch.cat([batch.x for batch in batches]), X)


def test_what_a_batch_only_refers_to_is_neither_read_nor_copied():
    def holder(name, tensor, **methods):
        made = type(name, (), methods)()
        made.tensor = tensor
        return made

    batch = holder("Samples", X[:8])
    others = {
        "transform": nn.BatchNorm1d(16),
        "source": TensorDataset(X),
        "corpus": holder("Corpus", X, __getitem__=None),
        "past": holder("KeyValueCache", X[:8]),
        "config": holder("Options", X[:8]),
    }
    vars(batch).update(others, extra=holder("Extra", X[:8]))
    register_batch(batch)
    assert list(named_tensors(batch)) == [".tensor", ".extra.tensor"]
    assert all(getattr(cloned(batch), name) is other for name, other in others.items())
    assert named_tensors(holder("Scheduler", X)) == {}
