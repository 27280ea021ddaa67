"""A route holds all that training does on the way to a layer, or is not called verified."""

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.console import printed
from tests.locate.steps import TOKENS, Net, repel, watched
from tests.models import X, loader_of, trainer_with
from tests.naive import assert_matches_one_view
from uniformity_monitor import UniformityMonitor
from uniformity_monitor._embed.bounds import BoundsGuard


class Repelling(Net, L.LightningModule):
    def __init__(self, embed, **parts):
        super().__init__(**parts)
        self.embedded = lambda x: embed(self, x)

    def training_step(self, batch, batch_idx):
        return repel(self.embedded(batch[0]).float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fitted(model, x, held_out=None, plugins=None, **options):
    data = loader_of(x, batch_size=32)
    monitor = UniformityMonitor(held_out=held_out or data, strict=True, **options)
    trainer_with(monitor, max_epochs=1, plugins=plugins).fit(model, data)
    return monitor


def assert_right(model, x):
    monitor = fitted(model, x)
    assert set(monitor.verified.values()) == {True}
    report = monitor.history["projector"][-1]
    assert_matches_one_view(report.metrics, model.eval().embedded(x).detach())


ARITHMETIC = {
    "a normalised input": lambda m, x: m.one((x - 3) / 7).mean(1),
    "a residual adapter": lambda m, x: (h := m.one(x).mean(1)) + 0.5 * m.adapter(h),
    "two poolings": lambda m, x: torch.cat([(h := m.one(x))[:, 0, :6], h.mean(1)[:, 6:]], 1),
    "a generalised mean": lambda m, x: m.one(x).clamp_min(1e-6).pow(3).mean(1).pow(1 / 3),
    "a learnt token": lambda m, x: torch.cat(
        [m.adapter.bias.expand(len(x), 1, -1), m.one(x)], 1
    ).mean(1),
    "two encoders": lambda m, x: m.one(x).mean(1) * m.two(x).amax(1),
    "a size that is written down": lambda m, x: m.one(x.view(len(x) * 4, 4)).view(len(x), 4, -1)[
        :, 1
    ],
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_the_steps_own_arithmetic_is_part_of_the_route(name):
    torch.manual_seed(0)
    parts = {"one": nn.Linear(4, 12), "two": nn.Linear(4, 12), "adapter": nn.Linear(12, 12)}
    model = Repelling(
        lambda m, x: m.projector(ARITHMETIC[name](m, x)), projector=nn.Linear(12, 8), **parts
    )
    assert_right(model, TOKENS)


def test_a_number_that_the_step_takes_from_its_batch_is_taken_afresh():
    def embed(m, x):
        longest = int((x[..., 0] != 0).sum(1).max())
        return m.projector(x[:, :longest].mean(1) / float(x.abs().max()))

    lengths = 3 + torch.arange(96) // 32
    x = torch.randn(96, 8, 4) * (torch.arange(8) < lengths[:, None])[..., None]
    model = Repelling(embed, projector=nn.Linear(4, 8))
    monitor = fitted(model, x)
    assert set(monitor.verified.values()) == {True}
    expected = torch.cat([model.embedded(batch) for batch in x.split(32)]).detach()
    assert_matches_one_view(monitor.history["projector"][-1].metrics, expected)


def test_one_that_it_computes_with_is_not_called_verified(capsys):
    model = Repelling(
        lambda m, x: m.projector(x * (1 / x.max().item())), projector=nn.Linear(16, 8)
    )
    assert set(fitted(model, X).verified.values()) == {None}
    assert "computes with a number from its batch" in printed(capsys)


def test_a_head_under_reentrant_checkpointing():
    def embed(m, x):
        return checkpoint(m.last, m.first(x), use_reentrant=True)

    assert_right(Repelling(embed, first=nn.Linear(16, 24), last=nn.Linear(24, 8)), X)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 12)

    def forward(self, ids, mask=None):
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        return (self.table(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def padded_ids():
    torch.manual_seed(0)
    return torch.randint(1, 50, (90, 30)) * (torch.arange(30) < torch.randint(2, 8, (90, 1)))


def test_a_mask_that_the_step_makes_is_made_again():
    parts = {"encoder": Bag(), "projector": nn.Linear(12, 8)}
    assert_right(Repelling(lambda m, x: m.projector(m.encoder(x, x != 0)), **parts), padded_ids())


def test_a_mask_that_the_held_out_batches_lack_is_named():
    class Masked(Repelling):
        def training_step(self, batch, batch_idx):
            return repel(self.projector(self.encoder(*batch)))

    ids, model = padded_ids(), Masked(None, encoder=Bag(), projector=nn.Linear(12, 8))
    monitor = UniformityMonitor(held_out=loader_of(ids), strict=True)
    trainer_with(monitor, max_epochs=1).fit(model, loader_of(ids, ids != 0))
    assert monitor.verified == {"projector": False}
    assert "its `mask`, which the view lacks" in monitor.alerts[0].message


def test_features_that_leave_a_network_by_a_hook():
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24), nn.Linear(24, 5))
            self.projector, self.kept = nn.Linear(24, 8), []
            self.net[1].register_forward_hook(lambda _, __, output: self.kept.append(output))

        def forward(self, x):
            self.net(x)
            return self.projector(self.kept.pop())

    assert_right(Repelling(lambda m, x: m.student((x - 0.5) / 0.1), student=Hooked()), 0.5 + X / 10)


def test_a_route_that_is_random_in_eval_mode_is_said_to_be():
    model = Net(encoder=torch.jit.script(nn.Sequential(nn.Linear(4, 4), _Noise())))
    model.projector = nn.Linear(4, 6)
    with pytest.warns(RuntimeWarning, match="draws random numbers in eval mode too"):
        monitor, _ = watched(
            model, (TOKENS,), lambda x: repel(model.projector(model.encoder(x).mean(1)))
        )
    assert set(monitor.verified.values()) == {None}


class _Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_tokens_that_an_encoder_always_drops_are_kept():
    class Dropping(nn.Linear):
        def forward(self, x):
            kept = torch.rand(x.shape[:2]).argsort(1)[:, :2, None].expand(-1, -1, 4)
            return super().forward(x.gather(1, kept))

    m = Net(encoder=Dropping(4, 12), decoder=nn.Linear(12, 16))
    _, reports = watched(
        m, (TOKENS,), lambda x: F.mse_loss(m.decoder(m.encoder(x).mean(1)), x.flatten(1))
    )
    whole = F.linear(TOKENS, m.encoder.weight, m.encoder.bias).mean(1).detach()
    assert_matches_one_view(reports["projector"].metrics, whole)


def test_a_plain_loop_tells_entries_of_one_shape_apart_by_their_moments():
    m, counts = Net(f=nn.Linear(16, 8), g=nn.Linear(16, 8), h=nn.Linear(8, 6)), 50 + 10 * X.flip(0)
    options = {"views": lambda batch: [tuple(batch)]}
    monitor, reports = watched(m, (counts, X), lambda a, b: repel(m.h(m.f(b) + m.g(a))), **options)
    assert set(monitor.verified.values()) == {True}
    assert_matches_one_view(reports["projector"].metrics, m.h(m.f(X) + m.g(counts)).detach())


def test_a_pooling_function_is_taken_at_the_users_word():
    model = Repelling(lambda m, x: m.encoder(x)[:, 0], encoder=nn.Linear(4, 12))
    monitor = fitted(model, TOKENS, layers="encoder", pool=lambda tokens: tokens[:, 1:].mean(1))
    assert (monitor.verified, monitor.alerts) == ({"encoder": True}, [])
    expected = model.encoder(TOKENS)[:, 1:].mean(1).detach()
    assert_matches_one_view(monitor.history["encoder"][-1].metrics, expected)


def test_a_first_step_that_overflows_changes_nothing():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    spreads = []
    for plugins in (None, [MixedPrecision("16-mixed", "cpu", scaler)]):
        torch.manual_seed(0)
        model = Repelling(lambda m, x: m.body(x).amax(1), body=nn.Linear(4, 12))
        monitor = fitted(model, TOKENS, plugins=plugins)
        assert set(monitor.verified.values()) == {True}
        spreads.append(monitor.baseline["projector"].metrics["spread"])
    assert scaler.get_scale() < 2.0**40
    assert spreads[1] == pytest.approx(spreads[0], abs=0.005)


def test_the_work_grows_linearly_with_the_layers():
    def calls_for(blocks):
        calls = []
        model = Net(body=nn.Sequential(*(nn.Linear(16, 16) for _ in range(20))))
        for block in model.body:
            nn.init.orthogonal_(block.weight)
            block.register_forward_hook(lambda *_: calls.append(None))
        layers = [f"body.{index}" for index in range(20 - blocks, 20)]
        monitor, _ = watched(model, (X,), lambda x: repel(model.body(x)), layers=layers)
        assert all(monitor.verified.values())
        return len(calls)

    assert calls_for(20) <= 5 * calls_for(4)


TABLE, BEYOND = torch.zeros(5, 3), torch.tensor([1, 5])


@pytest.mark.parametrize(
    "lookup",
    [
        lambda index: F.embedding(index, TABLE),
        lambda index: F.embedding_bag(index[None], TABLE),
        lambda index: TABLE[index],
        lambda index: TABLE.T[:, index],
        lambda index: TABLE.index_select(0, index),
        lambda index: TABLE.gather(0, index[:, None]),
        lambda index: TABLE.index_add(0, index, torch.ones(2, 3)),
        lambda index: F.cross_entropy(TABLE.T[:2], index),
    ],
)
def test_an_index_out_of_range_never_reaches_its_kernel(lookup):
    with BoundsGuard():
        lookup(BEYOND - 1)
        with pytest.raises(IndexError, match="indices from 1 to 5 do not fit a size of 5"):
            lookup(BEYOND)
