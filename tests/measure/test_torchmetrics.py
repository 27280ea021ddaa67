"""RepresentationMetric keeps torchmetrics' contract."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric, MetricCollection

from tests.models import rows
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMetric, analyze

Z, Z2, LABELS = rows(), rows(seed=1), torch.arange(96) % 3
STORED = Path(__file__).parents[1] / "fixtures/formats/metric-v1.pt"


def fed(part, metric=None):
    metric = metric or RepresentationMetric()
    metric.update(Z[part], Z2[part], labels=LABELS[part])
    return metric


def assert_is_of_all(metric):
    expected = dict(analyze(Z, Z2, labels=LABELS).metrics)
    assert {k: float(v) for k, v in metric.compute().items()} == pytest.approx(expected, abs=1e-5)


def test_a_call_returns_the_batch_and_keeps_the_whole():
    metric = RepresentationMetric()
    metric.update(-Z[:5])
    metric.reset()
    assert metric(Z[:0]) == {}
    for a, b in zip(Z.clone().split(30), Z2.split(30), strict=True):
        assert_matches(metric(a, b), a, (a, b))
        a.zero_()
    assert_matches(metric.compute(), Z, (Z, Z2))


def test_in_a_collection():
    collection = MetricCollection({"z": RepresentationMetric()}, prefix="val/")
    assert_matches(collection(Z[:40]), Z[:40], prefix="val/")
    collection.update(Z[40:])
    assert_matches(collection.compute(), Z, prefix="val/")


@pytest.mark.parametrize("form", [lambda metric: metric, lambda metric: metric.metric_state])
def test_merge_state(form):
    first, second = fed(slice(30)), fed(slice(30, None))
    first.compute()
    first.merge_state(form(second))
    assert_is_of_all(first)
    assert_matches(second.compute(), Z[30:], (Z[30:], Z2[30:]))
    with pytest.raises(ValueError, match="takes a RepresentationMetric"):
        first.merge_state(MeanMetric())


def test_state_is_saved_only_if_persistent():
    model = nn.ModuleDict({"metric": fed(slice(30))})
    assert model.state_dict() == {}
    model.metric.persistent(True)
    torch.save(model.state_dict(), "model.pt")
    for path in ("model.pt", STORED):
        resumed = nn.ModuleDict({"metric": fed(slice(5))})
        resumed.load_state_dict(torch.load(path, weights_only=True))
        assert_is_of_all(fed(slice(30, None), resumed.metric))


def test_more_rows_than_are_kept_survive_saving():
    metric, resumed = RepresentationMetric(), RepresentationMetric()
    metric.persistent(True)
    metric.update(rows(17_000, width=4))
    torch.save(metric.state_dict(), "metric.pt")
    resumed.load_state_dict(torch.load("metric.pt", weights_only=True))
    assert resumed.compute() == metric.compute()


@pytest.mark.parametrize("n", [96, pytest.param(34_000, marks=pytest.mark.slow)])
def test_half_precision_rows_under_the_other_autocast(n):
    z, z2 = rows(n, width=4).half(), rows(n, 1, 4).half()
    found = []
    for enabled in (False, True):
        metric = RepresentationMetric()
        with torch.autocast("cpu", torch.bfloat16, enabled):
            for a, b in zip(z.chunk(5), z2.chunk(5), strict=True):
                metric.update(a, b)
            found.append(metric.compute())
    assert found[0] == found[1]


def test_a_half_precision_default_type_rounds_nothing():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_is_of_all(fed(slice(None)))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_long_stream_leaves_few_small_tensors():
    metric = RepresentationMetric()
    for batch in rows(300).repeat(2, 1).split(2):
        metric.update(batch)
    assert len(metric.metric_state["statistics"]["hashes"]) <= 9
    assert metric.compute()["distinct_rows"] == 300
