"""Sparse batches and buffers are measured as dense ones are."""

import pytest
import torch
from torch.utils.data import default_collate

from tests.embed.runs import outcome_of, reports_of, seed_all
from tests.models import X2, Model, Validated, X, assert_measured, loader_of, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._data.input_hashes import InputHashes
from uniformity_monitor._data.views import are_equal, take_rows

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta", "ignore:You defined a `valid")

A, B = X.relu(), X2.relu()
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)


def sparse_loader(layout):
    def collate(samples):
        return [view.to_sparse(layout=layout) for view in default_collate(samples)]

    return loader_of(A, B, batch_size=30, collate_fn=collate)


class Densifying(Validated):
    def embed(self, x):
        return super().embed(x.to_dense())


class Multiplying(Validated):
    """Its first layer takes the sparse matrix itself."""

    def embed(self, x):
        first = self.backbone[0]
        return self.projector(self.backbone[1:](torch.sparse.mm(x, first.weight.T) + first.bias))


class Forwarding(Multiplying):
    embed = forward = lambda self, x: self.projector(self.backbone(x.to_dense()))


@LAYOUTS
@pytest.mark.parametrize("kind", [Densifying, Multiplying, Forwarding])
@pytest.mark.parametrize("source", ["held_out", "list", "validation", "training"])
def test_sparse_batches_are_measured(layout, kind, source):
    def fitted(*monitors):
        model, validation = kind(), sparse_loader(layout) if source == "validation" else None
        seed_all()
        trainer_with(*monitors).fit(model, sparse_loader(layout), validation)
        return model, outcome_of(model)

    held_out = {"held_out": sparse_loader(layout), "list": list(sparse_loader(layout))}.get(source)
    monitor = UniformityMonitor(held_out=held_out, strict=True)
    model, outcome = fitted(monitor)
    assert outcome == fitted()[1]
    views = (view.to_sparse(layout=layout) for view in (A, B))
    assert_measured(reports_of(monitor)[-1].metrics, model, None, *views)
    assert monitor.baseline
    assert all(monitor.verified.values())


@LAYOUTS
def test_a_plain_loop_with_sparse_batches_and_a_sparse_buffer(layout):
    class Mixing(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("mixer", (torch.eye(16) + A[:16]).to_sparse(layout=layout))

        def forward(self, x):
            return self.projector(self.backbone(torch.sparse.mm(self.mixer, x.to_dense().T).T))

        embed = forward

    model = Mixing()
    monitor = RepresentationMonitor(model, held_out=sparse_loader(layout), strict=True)
    model.loss(next(iter(sparse_loader(layout)))).backward()
    assert_measured(monitor.check()["projector"].metrics, model, None, A, B)
    assert set(monitor.verified.values()) == {True}


@pytest.mark.parametrize("rows", [slice(2, 7), [5, 0, 5]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"layout": torch.sparse_coo},
        {"layout": torch.sparse_csr},
        {"layout": torch.sparse_csc},
        {"layout": torch.sparse_bsr, "blocksize": (2, 2)},
    ],
    ids=str,
)
def test_rows_are_taken_in_the_same_layout(options, rows):
    whole = A.to_sparse(**options)
    part = take_rows(whole, rows)
    assert part.layout == whole.layout
    assert torch.equal(part.to_dense(), A[rows])
    assert are_equal(whole, whole.clone())
    assert not are_equal(whole, B.to_sparse(**options))


@LAYOUTS
def test_equal_sparse_inputs_are_told_from_others(layout):
    hashes = InputHashes()
    for rows in (A[:3], torch.stack([A[1], A[1].flip(0)])):
        hashes.add(rows.to_sparse(layout=layout))
    found = hashes.result(A.device).tolist()
    assert found[1] == found[3]
    assert len(set(found)) == 4
