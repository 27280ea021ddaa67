"""Each layout of batch and kind of loader, against values computed directly from the model."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Sampler, SubsetRandomSampler, TensorDataset

from tests.forms import fit
from tests.models import (
    X2,
    Model,
    Stream,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import UniformityMonitor, analyze
from uniformity_monitor._data.batch import Reader

Y = torch.arange(len(X))
Pair = namedtuple("Pair", ["label", "view1", "view2"])

TWO_VIEWS = {
    "([v1, v2], y)": lambda a, b, y: ([a, b], y),
    "([v1, v2], y, filenames)": lambda a, b, y: ([a, b], y, tuple(map(str, y))),
    "(index, [v1, v2], y)": lambda a, b, y: (y, [a, b], y),
    "(v1, v2)": lambda a, b, y: (a, b),
    "(v1, v2, y)": lambda a, b, y: (a, b, y),
    "multi-crop": lambda a, b, y: ([a, b, a[:, :4], b[:, :4]], y),
    "a list of dicts": lambda a, b, y: {"views": [{"image": v, "label": y} for v in (a, b)]},
    "a dict of views": lambda a, b, y: {"label": y, "view1": a, "view2": b},
    "a named tuple": lambda a, b, y: Pair(y, a, b),
}
ONE_VIEW = {
    "(x, y)": lambda a, b, y: (a, y),
    "(x, soft labels)": lambda a, b, y: (a, b[:, :5]),
    "a bare tensor": lambda a, b, y: a,
    "a dict with a target": lambda a, b, y: {"target": b, "image": a},
}


@pytest.mark.parametrize("layout", [*TWO_VIEWS, *ONE_VIEW])
def test_batch_layout(layout):
    model = Model()
    batches = [(TWO_VIEWS | ONE_VIEW)[layout](*batch) for batch in loader_of(X, X2, Y)]
    metrics, _ = fit(model, batches)
    assert_measured(metrics, model, x2=X2 if layout in TWO_VIEWS else None, prefix="projector/")


HELD_OUT = {
    "a Dataset": lambda: TensorDataset(X, X2),
    "a shuffled loader": lambda: held_out(shuffle=True, generator=torch.Generator()),
    "an iterable dataset": lambda: DataLoader(Stream(X, X2), batch_size=7),
    "persistent workers": lambda: held_out(num_workers=1, persistent_workers=True),
    "a subset sampler": lambda: loader_of(
        torch.cat([X, -X]), torch.cat([X2, X]), sampler=SubsetRandomSampler(range(len(X)))
    ),
    "batches of one": lambda: held_out(batch_size=1),
}


@pytest.mark.parametrize("kind", HELD_OUT)
def test_held_out(kind):
    model = Model()
    monitor = UniformityMonitor(held_out=HELD_OUT[kind](), strict=True)
    trainer_with(monitor).fit(model, train_loader())
    assert_measured(monitor.history["projector"][-1].metrics, model)


def test_a_stream_is_cut_at_the_budget():
    model = Model()
    metrics, _ = fit(model, list(held_out()), max_samples=50)
    assert_measured(metrics, model, x=X[:50], x2=X2[:50], prefix="projector/")


def test_a_sorted_dataset_is_sampled_throughout():
    by_class = torch.eye(16).repeat_interleave(100, dim=0)
    _, monitor = fit(Model(), loader_of(by_class), max_samples=200)
    (report,) = monitor.history["projector"]
    assert report.n_samples == 200
    assert sum(value > 1e-9 for value in report.spectrum) == 12


def test_a_samplers_own_generator_is_put_back():
    class Shuffling(Sampler):
        def __init__(self):
            self.generator_of_mine = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.generator_of_mine.permutation(len(X)).tolist())

    sampler = Shuffling()
    fit(Model(), DataLoader(TensorDataset(X), 16, sampler=sampler))
    assert list(sampler) == list(Shuffling())


def test_a_dict_of_training_loaders_is_not_two_views():
    loaders = {"labelled": loader_of(X), "unlabelled": loader_of(X2)}
    model, monitor = Model(), UniformityMonitor(strict=True)
    model.training_step = lambda batch, batch_idx: model.loss(batch["unlabelled"] * 2)
    trainer_with(monitor).fit(model, loaders)
    metrics = monitor.history["projector_train"][-1].metrics
    assert metrics["spread"] == pytest.approx(analyze(model.eval().embed(X2)).metrics["spread"])


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ((X, Y), Y),
        ((Y, [X, X2], Y % 3), Y % 3),
        ({"index": Y, "image": X, "label": Y % 3}, Y % 3),
        (Pair(Y % 3, X, X2), Y % 3),
        ((X, X2), None),
        ({"index": Y, "image": X}, None),
    ],
)
def test_labels_travel_with_the_views(batch, expected):
    torch.testing.assert_close(Reader()(batch).labels, expected)
