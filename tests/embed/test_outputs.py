"""Pooling, against loops over each sample's own tokens."""

import pytest
import torch
from torch import nn

from tests.models import rows
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor

LENGTHS = [2 + index % 5 for index in range(40)]
IDS = (rows(40, width=6).abs() * 15).long().clamp(2, 49)
MASK = (torch.arange(6) < torch.tensor(LENGTHS)[:, None]).long()
POOLS = {
    None: lambda h: h.mean(0, keepdim=True),
    "max": lambda h: h.amax(0, keepdim=True),
    "cls": lambda h: h[:1],
    "last": lambda h: h[-1:],
    "each": lambda h: h,
}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 8)

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids) + attention_mask.sum(1)[:, None, None]


def naive(model, pool, count=40):
    texts = [model.table(ids[:n]) + n for ids, n in zip(IDS[:count], LENGTHS, strict=False)]
    return torch.cat([POOLS[pool](h) for h in texts]).detach()


def measured(batch, **options):
    model = nn.ModuleDict({"encoder": Text()})
    monitor = RepresentationMonitor(model, "encoder", held_out=[batch], strict=True, **options)
    return monitor.check()["encoder"].metrics, model.encoder


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_left_out(pool, side):
    def padded(tensor):
        shifts = [6 - n if side == "left" else 0 for n in LENGTHS]
        return torch.stack([row.roll(shift) for row, shift in zip(tensor, shifts, strict=True)])

    batch = {"input_ids": padded(IDS), "attention_mask": padded(MASK)}
    metrics, model = measured(batch, pool=pool, max_samples=35)
    assert_matches(metrics, naive(model, pool, 35))


@pytest.mark.parametrize(
    "batch",
    [
        (IDS, MASK, IDS.flip(0), MASK.flip(0)),
        {
            "a_input_ids": IDS,
            "a_attention_mask": MASK,
            "b_input_ids": IDS.flip(0),
            "b_attention_mask": MASK.flip(0),
        },
        {
            "input_ids_1": IDS,
            "attention_mask_1": MASK,
            "input_ids_2": IDS.flip(0),
            "attention_mask_2": MASK.flip(0),
        },
        (
            [
                {"input_ids": IDS, "attention_mask": MASK},
                {"input_ids": IDS.flip(0), "attention_mask": MASK.flip(0)},
            ],
            None,
        ),
    ],
)
def test_each_text_keeps_its_own_mask(batch):
    metrics, model = measured(batch)
    z = naive(model, None)
    assert_matches(metrics, z, (z, z.flip(0)))


def test_a_first_token_that_never_varies_is_a_mistake_in_the_set_up():
    batch = {"input_ids": IDS.index_fill(1, torch.tensor(0), 1), "attention_mask": MASK * 0 + 1}
    with pytest.raises(ValueError, match='pool="last"'):
        measured(batch, pool="cls")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("pool", POOLS)
def test_nested_tensors(pool):
    model, parts = nn.ModuleDict({"encoder": nn.Linear(16, 8)}), rows(sum(LENGTHS)).split(LENGTHS)
    batch = torch.nested.nested_tensor(list(parts), layout=torch.jagged)
    monitor = RepresentationMonitor(model, held_out=[batch], pool=pool, strict=True)
    expected = torch.cat([POOLS[pool](model.encoder(part)) for part in parts]).detach()
    assert_matches(monitor.check()["projector"].metrics, expected)
