"""Placement with fake CUDA tensors everywhere, and values on a real device where there is one."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.measure.inputs import FUNCTIONS, INPUTS, by_function, cuda_matmul_precision
from tests.models import Model, assert_measured, held_out, rows, train_loader, trainer_with
from tests.naive import assert_matches
from uniformity_monitor import UniformityMonitor, analyze
from uniformity_monitor._measure.device import measure
from uniformity_monitor._measure.statistics import Statistics


class Transfers(TorchDispatchMode):
    """Notes each operation that takes a device tensor and gives a host one."""

    def __init__(self):
        super().__init__()
        self.to_host = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        from_device = any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)
        if from_device and isinstance(result, torch.Tensor) and result.is_cpu:
            self.to_host.append(function)
        return result


@pytest.mark.parametrize(("n", "d", "capacity"), [(900, 32, 1000), (40, 300, 1000), (900, 32, 200)])
def test_a_check_stays_on_the_device_and_reads_no_value(n, d, capacity):
    # Fake tensors hold no values, so anything that would sync with the host raises.
    with FakeTensorMode(allow_non_fake_inputs=True), Transfers() as transfers:
        statistics = Statistics(capacity=capacity)
        for _ in range(4):
            batch = torch.empty(n // 4, d, device="cuda", dtype=torch.float16)
            statistics.add(batch, torch.zeros(n // 4, dtype=torch.long, device="cuda"))
            statistics.add_pairs(batch, batch)
        values = measure(statistics).values
    assert {value.device.type for value in values.values()} == {"cuda"}
    assert transfers.to_host == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_stays_on_the_device_and_reads_no_value(name):
    with FakeTensorMode(), Transfers() as transfers:
        value = FUNCTIONS[name](torch.empty(64, 16, device="cuda"))
    assert (value.device.type, value.ndim, transfers.to_host) == ("cuda", 0, [])


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("kind", INPUTS)
def test_cuda_agrees_with_the_cpu(kind, precision):
    z = INPUTS[kind]()
    with cuda_matmul_precision(precision), torch.autocast("cuda", torch.float16):
        assert_matches(analyze(z.cuda()).metrics, z)
        assert by_function(z.cuda()) == pytest.approx(by_function(z), abs=1e-5, rel=2e-7)


@pytest.mark.cuda
def test_adding_a_batch_on_cuda_never_syncs():
    statistics, batch = Statistics(), rows().cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        statistics.add(batch)
        statistics.add_pairs(batch, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert statistics.sample().is_cuda


@pytest.mark.cuda
def test_a_fit_on_cuda_is_measured_and_unharmed():
    states = []
    for monitors in ([], [UniformityMonitor(held_out=held_out(), strict=True)]):
        model = Model()
        trainer_with(*monitors, accelerator="cuda", devices=1).fit(model, train_loader())
        states.append((model.state_dict(), torch.cuda.get_rng_state()))
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
    assert_measured(monitors[0].history["projector"][-1].metrics, model, tolerance=1e-3)
