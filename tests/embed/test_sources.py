"""Odd batches, streams, samplers and containers."""

import re
from collections import UserDict
from dataclasses import dataclass
from random import SystemRandom
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.utils import data

from tests.console import printed
from tests.forms import Lambda, build, chain, fit, standard
from tests.models import X2, Model, Stream, X, assert_measured, backbone, head, loader_of
from uniformity_monitor import RepresentationMonitor
from uniformity_monitor._data import loaders
from uniformity_monitor._torch.containers import leaves, map_tensors


def checked(model, held_out, checks=1, **options):
    with RepresentationMonitor(model, held_out=held_out, strict=True, **options) as monitor:
        return [monitor.check()["projector"].metrics for _ in range(checks)]


@pytest.mark.parametrize("odd", [None, ([], []), {}, (X[:0],), (X[:1],)])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_an_odd_batch_is_skipped_and_counted(odd, place, capsys):
    model = build(
        lambda: {"backbone": Lambda(torch.squeeze, backbone()), "projector": head()}, chain
    )
    batches = [(part,) for part in X.chunk(3)]
    batches.insert(place, odd)
    first, second = checked(model, batches, checks=2)
    assert first["skipped_batches"] == second["skipped_batches"] == 1
    assert printed(capsys).count("are skipped: 1") == 1
    assert_measured(second, model, x2=None)


@pytest.mark.parametrize(
    "sampler",
    [
        data.SequentialSampler(range(50)),
        data.RandomSampler(range(50)),
        data.DistributedSampler(range(50), 1, 0),
        data.WeightedRandomSampler([1.0] * 50 + [0.0] * 40, 50, replacement=False),
    ],
)
def test_a_sampler_restricts_the_rows(sampler):
    model = Model()
    assert_measured(checked(model, loader_of(X, sampler=sampler))[0], model, x=X[:50], x2=None)


def test_the_layout_of_the_first_batch_holds_for_all():
    model = nn.Sequential()
    model.encoder, model.projector = nn.EmbeddingBag(9, 8), nn.Linear(8, 8)
    batches = [tuple(torch.randint(9, (16, n)) for n in both) for both in [(4, 7), (5, 5), (6, 7)]]
    a, b = (torch.cat([model(batch[view]) for batch in batches]) for view in range(2))
    assert_measured(checked(model, batches)[0], model, lambda z: z, a, b)


@pytest.mark.parametrize("in_lightning", [True, False])
@pytest.mark.parametrize("stream", [Stream(X, X2), Stream(X.split(20), X2.split(20))])
def test_a_stream_is_batched_once(stream, in_lightning):
    model = Model()
    metrics = (
        fit(model, stream)[1].history["projector"][0].metrics
        if in_lightning
        else checked(model, stream)[0]
    )
    assert_measured(metrics, model)


class Restless(data.IterableDataset):
    """It draws on the system's entropy, which the monitor can neither seed nor put back."""

    def __iter__(self):
        return iter(X + SystemRandom().random())


def test_a_stream_that_varies_is_held_fixed():
    first, *others = checked(Model(), Restless(), checks=3, max_samples=70)
    assert others == [first, first]


def test_one_that_is_too_large_to_hold_is_said_to_vary(monkeypatch, capsys):
    monkeypatch.setattr(loaders, "CACHE_BYTES", X.nbytes // 2)
    checked(Model(), Stream(X), checks=3)
    assert "vary" not in printed(capsys)
    checked(Model(), Restless(), checks=3)
    assert printed(capsys).count("samples vary between checks") == 1


@dataclass(frozen=True)
class Frozen:
    image: torch.Tensor
    name: str = "a"


class Keywords(dict):
    def __init__(self, **entries):
        super().__init__(entries)


class Tagged(list):
    def __init__(self, *parts):
        super().__init__(parts)


class Registered:
    def __init__(self, x):
        self.x = x


torch.utils._pytree.register_pytree_node(
    Registered, lambda r: ([r.x], None), lambda xs, _: Registered(*xs)
)


@pytest.mark.parametrize(
    "make",
    [
        Frozen,
        Tagged,
        Registered,
        lambda x: Keywords(image=x),
        lambda x: UserDict(image=x),
        lambda x: (x, range(9)),
    ],
)
def test_any_container_is_moved_whole_and_the_users_is_left_alone(make):
    batch, model = make(X), Model()
    moved = map_tensors(lambda tensor: tensor.to("meta"), batch)
    assert type(moved) is type(batch)
    assert [[t.device.type for t in leaves(b)] for b in (batch, moved)] == [["cpu"], ["meta"]]
    assert_measured(checked(model, [batch])[0], model, x2=None)


def test_a_mapping_that_cannot_be_written_to():
    model = Model()
    assert_measured(checked(model, [MappingProxyType({"image": X})])[0], model, x2=None)


def test_out_of_memory_keeps_the_route_and_halves_the_batch():
    def forward(m, x):
        if len(x) > 20:
            raise torch.OutOfMemoryError("out of memory")
        return chain(m, x.tanh())

    model = build(standard(), chain, forward)
    (metrics,) = checked(model, [(X, X2)], max_samples=50)
    assert_measured(metrics, model, lambda x: chain(model, x.tanh()), X[:50], X2[:50])


@pytest.mark.parametrize(
    ("options", "argument", "pattern"),
    [
        ({"held_out": [{"a": X[:, :3], "b": X}]}, "views", r"views=(lambda batch: \[.*?\]\])"),
        ({"held_out": [(X[:, :3], X, X2)]}, "views", r"views=(lambda batch: \[.*?\]\])"),
        ({"held_out": X, "layers": "unused"}, "layers", r"(?<=[:,] )([a-z]+)(?=[,.](?: |$))"),
    ],
)
def test_every_fix_that_an_error_suggests_works(options, argument, pattern):
    model = Model()
    model.unused, model.drop = nn.Linear(3, 4), nn.Dropout()
    # So no step can come, which might have shown the way.
    model.requires_grad_(False)
    with pytest.raises(ValueError, match=f"{argument}=") as caught:
        RepresentationMonitor(model, **options)
    suggestions = re.findall(pattern, str(caught.value).rpartition("\n")[2])
    assert suggestions
    for text in suggestions:
        fixed = options | {argument: eval(text) if argument == "views" else text}
        assert RepresentationMonitor(model, strict=True, **fixed).check()
