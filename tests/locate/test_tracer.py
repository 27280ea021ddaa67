"""The hooks on the first step change nothing, keep little, and do not outlast it."""

import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from tests.forms import build, chain, fit, is_unhooked, standard
from tests.models import X2, Model, X, held_out, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


class Net(nn.Module):
    def __init__(self, width=16, depth=1):
        super().__init__()
        blocks = [
            nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True) for _ in range(depth)
        ]
        self.backbone, self.projector = nn.Sequential(*blocks), nn.Linear(width, 8)

    def forward(self, x):
        return self.projector(self.backbone(x)[:, 0])


SEQUENCES = X.view(30, 3, 16)


def test_a_plain_loop_is_untapped_once_it_has_trained():
    model = Net()
    monitors = [RepresentationMonitor(model, held_out=SEQUENCES, strict=True) for _ in range(2)]
    for _ in range(2):
        model(SEQUENCES).sum().backward()
    assert is_unhooked(model)
    assert [m.check() and m.verified for m in monitors] == [
        {"projector": True, "backbone": True}
    ] * 2


def test_a_monitor_that_is_dropped_takes_its_taps_along():
    model = Net()
    RepresentationMonitor(model, held_out=SEQUENCES)
    gc.collect()
    assert is_unhooked(model)


def test_a_copy_of_a_tapped_model_runs_its_own_weights():
    model, file = Net().eval(), io.BytesIO()
    with RepresentationMonitor(model, held_out=SEQUENCES):
        torch.save(model, file)
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert b"uniformity_monitor" not in file.getvalue()
    expected = model(SEQUENCES)
    nn.init.zeros_(model.projector.weight)
    for twin in copies:
        assert torch.equal(twin(SEQUENCES), expected)


def test_a_model_that_is_compiled_whole_trains_and_is_not_compared():
    model = Net()
    monitor = RepresentationMonitor(model, held_out=SEQUENCES, strict=True)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    torch.compile(model, backend="eager", fullgraph=True)(SEQUENCES).sum().backward()
    optimiser.step()
    assert monitor.check()
    assert set(monitor.verified.values()) == {None}
    assert is_unhooked(model)


@pytest.mark.parametrize("replaces", [True, False])
def test_a_forward_method_can_be_compiled_whole(replaces):
    model = Net()
    with RepresentationMonitor(model, held_out=SEQUENCES, strict=True) as monitor:
        step = torch.compile(model.forward, backend="eager", fullgraph=True)
        if replaces:
            model.forward, step = step, model
        step(SEQUENCES).sum().backward()
        assert monitor.check()["projector"].n_samples == len(SEQUENCES)


def test_a_replica_for_data_parallel_carries_no_tap():
    model = Net()
    with RepresentationMonitor(model, held_out=SEQUENCES):
        assert "forward" not in vars(model._replicate_for_data_parallel())
        assert is_unhooked(model)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    def embed(m, x):
        h = checkpoint(m.backbone[1:], m.backbone[0](x), use_reentrant=reentrant)
        return m.projector(h)

    weights = []
    for monitors in ([], [UniformityMonitor(held_out=held_out(), strict=True)]):
        model = build(standard(), embed)
        trainer_with(*monitors).fit(model, train_loader())
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert set(monitors[0].verified.values()) == {True}


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_step_that_is_skipped_is_not_the_one_observed():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx else None

    assert set(fit(Skipping())[1].verified.values()) == {True}


def test_a_step_that_raises_leaves_no_tap():
    model = build(standard(), lambda m, x: chain(m, x) + X2)
    with pytest.raises(RuntimeError, match="size of tensor"):
        fit(model)
    assert is_unhooked(model)


def peak_bytes(model, batch):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        model(batch).square().mean().backward()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(torch.tensor(sizes).cumsum(0).tolist())


@pytest.mark.parametrize("rows", [2, 32])
def test_the_steps_peak_memory_grows_by_under_five_percent(rows):
    model, batch = Net(64, depth=4), torch.randn(rows, 128, 64)
    alone = peak_bytes(model, batch)
    model.zero_grad()
    with RepresentationMonitor(model, held_out=[batch]):
        assert alone < peak_bytes(model, batch) < 1.05 * alone
