"""Wherever a model keeps the state that its forward pass changes, a check leaves it as it was."""

import itertools
from collections import deque
from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.embed.runs import outcome_of, reports_of, seed_all
from tests.models import Model, X, held_out, loader_of, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._isolation import attributes, writes
from uniformity_monitor._isolation.isolated import isolated

CPU = torch.device("cpu")


class Shifted(Model):
    """Each forward pass advances some state, which shifts the input."""

    def __init__(self, state=None, advance=None):
        super().__init__()
        self.state, self.advance = state, advance

    def shift(self):
        return self.advance(self.state)

    def forward(self, x):
        return self.projector(self.backbone(x * (1 + float(self.shift()) % 7 / 10)))

    def embed(self, x):
        return self(x)


class Slotted:
    __slots__ = ("__private", "calls", "unset")

    def __init__(self):
        self.calls = self.__private = 0

    def advance(self):
        self.unset = getattr(self, "unset", 0) + 1
        self.calls, self.__private = self.calls + 1, self.__private + 3
        return self.calls + self.unset + self.__private


@dataclass(slots=True)
class Centre:
    value: torch.Tensor

    def advance(self):
        return self.value.add_(1)


class Settings(MutableMapping):
    def __init__(self):
        self.content = {"calls": 0}

    __getitem__ = property(lambda self: self.content.__getitem__)
    __setitem__ = property(lambda self: self.content.__setitem__)
    __delitem__ = property(lambda self: self.content.__delitem__)
    __iter__ = property(lambda self: self.content.__iter__)
    __len__ = property(lambda self: self.content.__len__)

    def advance(self):
        self["calls"] += 1
        return self["calls"]


class OfTheClass(Shifted):
    def __init__(self):
        super().__init__()
        OfTheClass.calls, OfTheClass.seen = 0, []

    def shift(self):
        type(self).calls += 1
        self.seen.append(None)
        return self.calls + len(self.seen)


def count_a_call():
    global CALLS
    CALLS += 1
    return CALLS


class OfGlobals(Shifted):
    def __init__(self):
        super().__init__()
        globals().update(CALLS=0, BANK=[], STEPS=itertools.count(), DRAW=np.random.default_rng(0))

    def shift(self):
        BANK.append(None)  # noqa: F821
        return count_a_call() + len(BANK) + next(STEPS) + DRAW.random()  # noqa: F821


class WithASecondLoader(Shifted):
    def __init__(self, **options):
        super().__init__()
        generator = torch.Generator().manual_seed(3)
        self.second = loader_of(X, batch_size=30, shuffle=True, generator=generator, **options)
        self.batches = iter(self.second)

    def shift(self):
        try:
            return next(self.batches)[0].sum()
        except StopIteration:
            self.batches = iter(self.second)
            return self.shift()


def noise():
    while True:
        yield torch.rand(())


def enclosing(iterator):
    return Shifted(None, lambda _: next(iterator))


def append(container):
    container.append(container[-1] + 1)
    return container[-1] + container[0]


def insert(table):
    table[len(table)] = table[3] = table[3] + 1
    return len(table) + table[3]


def write(array):
    array[2:4] += 1
    return array.sum()


def sparse(layout, change):
    return lambda: Shifted(torch.eye(3).to_sparse(layout=layout), change)


def grow(tensor):
    return tensor.add_(torch.ones(3, 3).to_sparse(layout=tensor.layout)).to_dense().sum()


MODELS = {
    "slots": lambda: Shifted(Slotted(), Slotted.advance),
    "slotted dataclass": lambda: Shifted(Centre(torch.zeros(())), Centre.advance),
    "mapping of a library's": lambda: Shifted(Settings(), Settings.advance),
    "class attributes": OfTheClass,
    "globals": OfGlobals,
    "count": lambda: Shifted(itertools.count(), next),
    "cycle": lambda: Shifted(itertools.cycle([1, 2, 3, 4, 5]), next),
    "schedule": lambda: Shifted(iter(np.linspace(0, 7, 999)), next),
    "generator": lambda: Shifted(noise(), next),
    "iterator in containers": lambda: Shifted({0: [(noise(),)]}, lambda s: next(s[0][0][0])),
    "iterator in a closure": lambda: enclosing(itertools.count()),
    "second loader": WithASecondLoader,
    "second loader with workers": lambda: WithASecondLoader(
        num_workers=1, persistent_workers=True, multiprocessing_context="fork", timeout=60
    ),
    "array": lambda: Shifted(np.zeros(9), write),
    "long list": lambda: Shifted(list(range(5000)), append),
    "full deque": lambda: Shifted(deque(range(5000), 5000), append),
    "long dict": lambda: Shifted(dict.fromkeys(range(5000), 0), insert),
    "COO values": sparse(torch.sparse_coo, lambda t: t.values().add_(1).sum()),
    "CSR values": sparse(torch.sparse_csr, lambda t: t.mul_(1.1).values().sum()),
    "COO entries": sparse(torch.sparse_coo, grow),
    "CSR entries": sparse(torch.sparse_csr, grow),
}


def fitted(make, *monitors):
    seed_all()
    model = make()
    trainer_with(*monitors).fit(model, train_loader())
    return outcome_of(model), float(model.shift())


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", MODELS)
def test_the_run_is_bit_identical(name):
    monitor = UniformityMonitor(held_out=held_out(), forward=lambda m, x: m(x), strict=True)
    assert fitted(MODELS[name], monitor) == fitted(MODELS[name])
    assert len(reports_of(monitor)) == 2


def test_a_check_draws_what_training_would_draw_next():
    model = Shifted(itertools.count(5), next)
    with isolated(model, CPU):
        assert [model.shift(), model.shift()] == [5, 6]
    assert model.shift() == 5


def test_an_array_past_the_limit_is_read_only_during_a_check(monkeypatch):
    monkeypatch.setattr(writes, "MOST_COPIED_BYTES", 8)
    model = Shifted(np.zeros(9), write)
    model.part, model.borrowed = model.state[:5], torch.zeros(9).numpy()
    with isolated(model, CPU), pytest.raises(ValueError, match="read-only"):
        model.shift()
    assert model.shift() == 2
    assert model.part.flags.writeable
    assert model.borrowed.flags.writeable


def test_a_list_past_the_limit_loses_what_was_appended(monkeypatch):
    monkeypatch.setattr(attributes, "MOST_LARGE_ENTRIES", 2000)
    model = Shifted(list(range(5000)), append)
    with isolated(model, CPU):
        model.shift()
    assert model.state == list(range(5000))


def test_a_write_in_a_long_parameter_list_is_undone():
    model = nn.ParameterList(torch.zeros(1) for _ in range(1100))
    with isolated(model, CPU):
        model[900].add_(1)
    assert model[900] == 0


class Renormalised(Model):
    """It writes to a weight and a buffer that its backward pass needs, as SwAV does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(12))

    def forward(self, x):
        with torch.no_grad():
            self.projector[2].weight.copy_(F.normalize(self.projector[2].weight))
            self.scale.mul_(1.01)
        return self.embed(x) * self.scale


def test_a_graph_can_be_backpropagated_again_after_a_check():
    def trained(*, monitored):
        model = Renormalised()
        seed_all()
        optimizer = model.configure_optimizers()
        monitor = monitored and RepresentationMonitor(model, held_out=held_out(), strict=True)
        for x, _ in train_loader():
            optimizer.zero_grad()
            z = model(x)
            (z - x[:, :12]).square().mean().backward(retain_graph=True)
            versions = [tensor._version for tensor in model.state_dict().values()]
            assert not monitor or monitor.check()
            assert [tensor._version for tensor in model.state_dict().values()] == versions
            z.abs().mean().backward()
            optimizer.step()
        return outcome_of(model)

    assert trained(monitored=True) == trained(monitored=False)
