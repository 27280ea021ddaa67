"""The recorded step computes what it would have, and the tapped model can still be compiled."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.locate.test_tracer import SEQUENCES, Net
from tests.models import X
from uniformity_monitor import RepresentationMonitor


def stock():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def test_no_argument_is_dropped():
    model, weight = stock(), (X > 0).float()
    expected = ((model(X) - X).abs() * weight).sum() / weight.sum()
    with RepresentationMonitor(model, held_out=X, strict=True):
        torch.testing.assert_close(F.l1_loss(model(X), X, weight=weight), expected)


def compiled_in_place(model, backend):
    model.compile(backend=backend)
    return model


@pytest.mark.parametrize(
    "compiled", [lambda model, backend: torch.compile(model, backend=backend), compiled_in_place]
)
def test_a_stock_module_that_is_compiled_afterwards_runs_the_same_graphs(compiled):
    def graphs_run(*, watched):
        def backend(graph, _):
            return lambda *args: (sizes.append(len(graph.graph.nodes)), graph.forward(*args))[1]

        torch.compiler.reset()
        model, sizes = stock(), []
        monitor = watched and RepresentationMonitor(model, held_out=X, strict=True)
        step, optimiser = compiled(model, backend), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            step(X).square().mean().backward()
            optimiser.step()
            assert not watched or monitor.check()
        return sizes

    assert graphs_run(watched=True) == graphs_run(watched=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("make", "x"), [(stock, X), (Net, SEQUENCES)])
def test_a_tapped_model_can_be_scripted_and_is_still_verified(make, x):
    model = make().eval()
    monitor = RepresentationMonitor(model, held_out=x, strict=True)
    scripted = torch.jit.script(model)
    assert list(map(id, scripted.parameters())) == list(map(id, model.parameters()))
    torch.testing.assert_close(scripted(x), output := model(x))
    output.square().mean().backward()
    assert set(monitor.verified.values()) == {True}


def test_a_fused_teacher_outside_the_model_keeps_its_kernel():
    model = Net()
    teacher = copy.deepcopy(model).eval()
    with torch.no_grad():
        expected = teacher(SEQUENCES)
    monitor = RepresentationMonitor(model, held_out=SEQUENCES, strict=True)
    output = model(SEQUENCES)
    with torch.no_grad():
        target = teacher(SEQUENCES)
    F.mse_loss(output, target).backward()
    assert torch.equal(target, expected)
    assert monitor.check()
    assert set(monitor.verified.values()) == {True}
    assert not nn.modules.module._global_forward_hooks


DEEP_STEP = """
import torch
from tests.models import Model, X
from uniformity_monitor import RepresentationMonitor

model = Model()
with RepresentationMonitor(model, "projector", held_out=X) as monitor:
    q = model.embed(X)[:12].exp()
    for _ in range(25_000):
        q = q / q.sum(0, keepdim=True)
    q.diag().log().mean().backward()
    del q
    assert monitor.check()
"""


@pytest.mark.slow
def test_a_very_deep_step_does_not_overflow_the_stack():
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", DEEP_STEP], cwd=root, check=False).returncode == 0
