"""Batches, exchanges and random streams on a device, as far as a CPU can stand in for one."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.gpu.models import Recurrent
from benchmarks.gpu.strict import StrictDevice
from tests.locate.steps import repel
from tests.models import loader_of
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor
from uniformity_monitor._core import devices
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._isolation.randomness import preserved_rng, seed
from uniformity_monitor._torch.containers import to_device

STEPS, LENGTHS = torch.randn(96, 9, 6), 2 + torch.arange(96) % 7
SECOND_GPU = torch.device("cuda", 1)


def test_lengths_that_training_leaves_on_the_host_stay_there():
    model, places = Recurrent(), []
    model.register_forward_pre_hook(lambda _, args: places.append([a.device for a in args]))
    with StrictDevice().enforced() as strict:
        loader = loader_of(STEPS, LENGTHS)
        monitor = RepresentationMonitor(model, held_out=loader, strict=True)
        steps, lengths = next(iter(loader))
        repel(model(steps.to(STEPS.device), lengths)).backward()
        counts, places[:] = strict.count(), []
        report = monitor.check()["projector"]
        assert [list(map(devices.is_host, each)) for each in places] == [[False, True]] * 6
    assert "moved" not in counts.waits
    assert_matches(report.metrics, model.eval()(STEPS, LENGTHS))


def test_a_packed_sequence_is_a_view_and_keeps_its_sizes_on_the_host():
    class OfPacked(Recurrent):
        def forward(self, packed):
            return self.last(self.lstm(packed)[1][0][-1])

    batches = [
        pack_padded_sequence(x, own, True, enforce_sorted=False)
        for x, own in zip(STEPS.split(32), LENGTHS.split(32), strict=True)
    ]
    moved = to_device({"x": batches[0]}, torch.device("meta"))["x"]
    assert (moved.data.is_meta, moved.batch_sizes.is_cpu) == (True, True)
    model = OfPacked()
    monitor = RepresentationMonitor(model, held_out=batches, views=lambda b: [b], strict=True)
    repel(model(batches[0])).backward()
    assert_matches(monitor.check()["projector"].metrics, torch.cat([*map(model.eval(), batches)]))


def test_float64_is_not_sent_to_a_device_that_lacks_it():
    precise = STEPS.double()
    assert to_device([precise], torch.device("mps"))[0] is precise


def test_every_exchange_is_made_on_the_models_device(monkeypatch):
    current, seen = [None], []

    class Current:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            current.append(self.device)

        def __exit__(self, *_):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", Current)
    for name in ("all_gather_object", "gather_object", "broadcast_object_list"):
        monkeypatch.setattr(dist, name, lambda *_, **__: seen.append(current[-1]))
    peers = Peers(1, 2, device=SECOND_GPU)
    peers.any_of(True)
    peers.from_rank_zero(list)
    assert seen == [SECOND_GPU] * 3


class CudaGenerator:
    """It has the swaps of torch's, and none of the setters that reset cuDNN's dropout state."""

    def __init__(self, device=None, state=None):
        self.state = state or SimpleNamespace(seed=None, offset=0)

    def graphsafe_get_state(self):
        return CudaGenerator(state=self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def clone_state(self):
        return CudaGenerator(state=SimpleNamespace(**vars(self.state)))


class FreshGenerator(CudaGenerator):
    def manual_seed(self, value):
        self.state.seed = value
        return self


def test_cudas_stream_is_swapped_and_never_set(monkeypatch):
    assert all(hasattr(torch.Generator, name) for name in vars(CudaGenerator) if name[0] != "_")
    default = CudaGenerator()
    own = default.state
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, default))
    monkeypatch.setattr(torch, "Generator", FreshGenerator)
    with preserved_rng(SECOND_GPU):
        default.state.offset += 4
        seed(7, SECOND_GPU)
        assert default.state.seed == 7
    assert default.state is own
    assert (own.seed, own.offset) == (None, 0)


def test_a_kind_of_parameter_that_a_quantiser_makes_has_a_baseline():
    class Quantised(nn.Parameter):
        pass

    model = nn.Sequential(nn.Flatten(), nn.Linear(54, 20), nn.Tanh(), nn.Linear(20, 8))
    model[1].weight = Quantised(model[1].weight.data, requires_grad=False)
    monitor = RepresentationMonitor(model, held_out=STEPS, strict=True)
    repel(model(STEPS[:32])).backward()
    assert_matches(monitor.baseline["projector"].metrics, model(STEPS))
