"""Modules that go on learning in eval mode, as in quantisation-aware training, are not random."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

from tests.locate.steps import Net, contrast, mlp, watched
from tests.models import X2, X


class OwnObserver(nn.Module):
    """It rebinds its buffer, where torch's observers write to theirs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("limit", torch.tensor(1.0))

    def forward(self, x):
        self.limit = 0.9 * self.limit + 0.1 * x.detach().abs().max()
        return x + ((x / self.limit * 8).round() * self.limit / 8 - x).detach()


def prepared(version):
    net = nn.Sequential(quantization.QuantStub(), *mlp(16, 8))
    net.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(net)


@pytest.mark.filterwarnings("error:.*uniformity_monitor", "ignore:.*(deprecated|reduce_range)")
@pytest.mark.parametrize(
    "make",
    [lambda: prepared(0), lambda: prepared(1), lambda: nn.Sequential(mlp(16, 8), OwnObserver())],
    ids=["observers", "fused observers", "own"],
)
def test_observers_are_verified_and_left_as_training_left_them(make):
    def built():
        torch.manual_seed(0)
        m = Net(projector=make())
        return m, lambda a, b: contrast(m.projector(a), m.projector(3 * b))

    (m, loss), (alone, same_loss) = built(), built()
    monitor, _ = watched(m, (X, X2), loss)
    assert monitor.verified["projector"] is True
    same_loss(X[-24:], X2[-24:])
    torch.testing.assert_close(m.state_dict(), alone.state_dict(), rtol=0, atol=0)
