"""A Python number in the batch, which the step passes on, is the held-out batch's own."""

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.locate.steps import contrast, repel
from tests.models import trainer_with
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


class Encoder(L.LightningModule):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.table, self.projector = step, nn.Embedding(50, 6), nn.Linear(6, 5)
        self.inner = nn.Linear(3, 6)

    def forward(self, input_ids, cu_seq_lens_q, max_length_q, max_length_k):
        """As flash attention does, it computes no token beyond the greatest length."""
        texts = self.table(input_ids[0]).split(cu_seq_lens_q.diff().tolist())
        pooled = [text[:max_length_q].mean(0) + text[:max_length_k].amax(0) for text in texts]
        return self.projector(torch.stack(pooled))

    def embed(self, x, length):
        return self.projector(self.inner(x)[:, :length].mean(1))

    def training_step(self, batch):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def packed(count, longest):
    draw = torch.Generator().manual_seed(longest)
    lengths = torch.randint(1, longest + 1, (count,), generator=draw)
    return {
        "input_ids": torch.randint(50, (1, int(lengths.sum())), generator=draw),
        "cu_seq_lens_q": nn.functional.pad(lengths.cumsum(0), (1, 0)),
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
    }


def frames(count, seed):
    return torch.randn(count, 12, 3, generator=torch.Generator().manual_seed(seed))


def in_lightning(model, batch, held_out):
    monitor = UniformityMonitor(held_out=held_out, strict=True)
    loader = DataLoader([batch], batch_size=None, collate_fn=lambda own: own)
    trainer_with(monitor, max_epochs=1).fit(model, loader)
    return monitor


def in_a_plain_loop(model, batch, held_out):
    with RepresentationMonitor(model, held_out=held_out, strict=True) as monitor:
        model.training_step(batch).backward()
        monitor.check(0)
    return monitor


@torch.no_grad()
def assert_verified(monitor, held_out, embed, embed_second=None):
    z = torch.cat([embed(batch) for batch in held_out])
    pair = embed_second and (z, torch.cat([embed_second(batch) for batch in held_out]))
    assert monitor.verified["projector"] is True
    assert_matches(monitor.history["projector"][-1].metrics, z, pair, tolerance=1e-4)


@pytest.mark.parametrize("train", [in_lightning, in_a_plain_loop])
@pytest.mark.parametrize("longest", [2, 5])
def test_the_greatest_length_of_packed_texts(longest, train):
    model, held_out = Encoder(lambda m, b: repel(m(**b))), [packed(20, 30), packed(16, 40)]
    monitor = train(model, packed(12, longest), held_out)
    assert_verified(monitor, held_out, lambda batch: model(**batch))


@pytest.mark.parametrize("train", [in_lightning, in_a_plain_loop])
def test_a_number_beside_a_tensor(train):
    model = Encoder(lambda m, b: repel(m.embed(b["x"], b["length"])))
    held_out = [{"x": frames(20, n), "length": n} for n in (7, 11)]
    monitor = train(model, {"x": frames(16, 0), "length": 4}, held_out)
    assert_verified(monitor, held_out, lambda batch: model.embed(**batch))


def test_a_number_without_a_name_that_the_step_itself_uses():
    def embed(m, batch):
        return m.projector(m.inner(batch[0])[:, : batch[1]].mean(1))

    model, held_out = Encoder(lambda m, b: repel(embed(m, b))), [(frames(20, n), n) for n in (7, 9)]
    monitor = in_lightning(model, (frames(16, 0), 4), held_out)
    assert_verified(monitor, held_out, lambda batch: embed(model, batch))


def test_each_view_has_its_own_number():
    def embed(m, batch, view):
        return m.embed(batch[f"x{view}"], batch[f"length{view}"])

    def batch_of(count, n):
        return {"x1": frames(count, n), "x2": frames(count, n + 1), "length1": n, "length2": n + 3}

    model = Encoder(lambda m, b: contrast(embed(m, b, 1), embed(m, b, 2)))
    held_out = [batch_of(20, 6), batch_of(20, 8)]
    monitor = in_lightning(model, batch_of(16, 4), held_out)
    assert_verified(monitor, held_out, lambda b: embed(model, b, 1), lambda b: embed(model, b, 2))


def test_a_number_that_the_held_out_batches_lack_is_kept_and_not_verified():
    model = Encoder(lambda m, b: repel(m.embed(b["x"], b["length"])))
    monitor = in_lightning(model, {"x": frames(16, 0), "length": 4}, [{"x": frames(40, 1)}])
    assert monitor.verified["projector"] is None
    z = model.embed(frames(40, 1), 4).detach()
    assert_matches(monitor.history["projector"][-1].metrics, z, tolerance=1e-4)
