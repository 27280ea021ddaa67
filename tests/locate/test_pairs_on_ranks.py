"""Two processes find the same pairs, although their losses gather each other's rows."""

import pytest
import torch
from torch import distributed
from torch.nn import functional as F

from tests.launch import on_two_ranks
from tests.locate.loops import in_a_plain_loop, reciprocal_rank
from tests.locate.steps import Net, mlp
from tests.locate.test_augmented_pairs import InTrainMode, by_module
from tests.locate.test_pairs import A, M, N, P, among

pytestmark = pytest.mark.slow


def gathered(rows):
    parts = [torch.empty_like(rows) for _ in range(2)]
    distributed.all_gather(parts, rows)
    parts[distributed.get_rank()] = rows
    return torch.cat(parts)


def passages(rows):
    return {"q": A[rows], "d": torch.stack([N[rows], P[rows], M[rows]], 1).flatten(0, 1)}


def among_all_ranks(m, batch):
    queries, documents = (gathered(m.encoder(batch[key])) for key in "qd")
    return among(queries, documents, 3 * torch.arange(len(queries)) + 1)


def by_label(m, batch):
    return F.cosine_embedding_loss(m.encoder(batch[0]), m.encoder(batch[1]), batch[2])


class FailingOnOneRank(InTrainMode):
    """Takes training's batches on both ranks, and held-out ones of `rows` on the first alone."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def forward(self, x):
        if self.training and distributed.get_rank() and len(x) == self.rows:
            raise ValueError
        return super().forward(x)


def net(**parts):
    torch.manual_seed(0)
    return Net(encoder=mlp(16, 12), **parts)


def test_both_ranks_measure_the_same_pairs(tmp_path):
    on_two_ranks(__name__, tmp_path, timeout=240)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert first == second
    a, p, n, m = (net().encoder(each).detach() for each in (A, P, N, M))
    assert first["passages"] == pytest.approx(reciprocal_rank(a, p, n, m), abs=1e-5)
    assert first["labels"] == pytest.approx(reciprocal_rank(a[::2], p[::2]), abs=1e-5)
    assert 0.3 < first["augmented"] < 1
    assert 0.3 < first["a batch fails"] < 1


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    own, parts = (
        slice(12 * rank, 12 * rank + 12),
        [slice(16), slice(16, 32), slice(32, 46), slice(46, 56)],
    )
    signs = 1 - 2 * (torch.arange(len(A)) % 2)
    # The second rank's first batch holds no match.
    labelled = A[own], P[own], -torch.ones(12) if rank else signs[own]
    views = [{"x": A[own]}], [{"x": A[part]} for part in parts]
    runs = {
        "passages": (net(), among_all_ranks, [passages(own)], [passages(part) for part in parts]),
        "labels": (net(), by_label, [labelled], [(A[s], P[s], signs[s]) for s in parts]),
        "augmented": (net(augment=InTrainMode()), by_module, *views),
        "a batch fails": (net(augment=FailingOnOneRank(14)), by_module, *views),
    }
    last = {name: in_a_plain_loop(*run).history["projector"][-1] for name, run in runs.items()}
    torch.save(
        {name: each.metrics["view_retrieval"] for name, each in last.items()}, f"rank{rank}.pt"
    )
    distributed.destroy_process_group()
