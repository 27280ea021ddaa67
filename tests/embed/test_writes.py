"""Whatever a forward pass writes to its model is undone, however and whenever it writes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

from tests.models import X, loader_of
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.projector, self.write = nn.Linear(16, 16), write
        self.register_buffer("queue", torch.ones(16))
        self.register_buffer("lent", torch.from_numpy(np.ones(16, np.float32)))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 5:
            self.write(self, x)
        return self.projector(x)


def rebind(m, x):
    m.projector.weight.data = m.projector.weight.double().float() / 2


WRITES = {
    "in place": lambda m, x: m.projector.weight.mul_(2),
    "through data": lambda m, x: m.projector.weight.data.add_(1),
    "to a slice": lambda m, x: m.projector.weight.data[2:4].T.zero_(),
    "as an output": lambda m, x: torch.mean(x, 0, out=m.queue),
    "to a list": lambda m, x: torch._foreach_mul_([m.queue, m.projector.bias.data], 3),
    "by a lookup": lambda m, x: F.embedding(torch.arange(9), m.projector.weight, max_norm=0.01),
    "by BatchNorm": lambda m, x: F.batch_norm(x, m.queue, m.projector.bias.data, training=True),
    "by InstanceNorm": lambda m, x: F.instance_norm(x.T[None], m.queue, m.projector.bias.data),
    "by NumPy": lambda m, x: m.lent.numpy().fill(7),
    "by NumPy, for the first time": lambda m, x: m.queue.numpy().fill(7),
    "a new size": lambda m, x: m.queue.resize_(4000).zero_(),
    "new memory": rebind,
    "and then fails": lambda m, x: m.queue.zero_() + x[0, :3],
}


@pytest.mark.filterwarnings("ignore:.*A check failed")
@pytest.mark.parametrize("name", WRITES)
def test_a_write_in_one_late_batch_is_undone(name):
    model = Writing(lambda m, x: None)
    monitor = RepresentationMonitor(model, held_out=loader_of(X))
    before, address = copy.deepcopy(model.state_dict()), model.projector.weight.data_ptr()
    written = []
    model.write = lambda m, x: (written.append(name), WRITES[name](m, x))
    monitor.check()
    assert written == [name]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.projector.weight.data_ptr() == address


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_operator_that_takes_a_function_runs_under_the_guard():
    class Attending(nn.Linear):
        def forward(self, x):
            tokens = super().forward(x).view(len(x), 1, 2, 16)
            return flex_attention(tokens, tokens, tokens, lambda s, *_: s / 2).flatten(1)

    model = Attending(16, 32)
    report = RepresentationMonitor(model, "output", held_out=X, strict=True).check()["output"]
    with torch.no_grad():
        assert_matches(report.metrics, model(X))
