"""Nothing that MPS lacks is asked of the model's device."""

import pytest
import torch
from torch import nn

from tests.device.mps import MPS, SimulatedMps
from tests.device.test_memory import TEXTS, OfPackedTexts, pack
from tests.locate.steps import repel
from tests.models import X2, Model, X
from uniformity_monitor import RepresentationMonitor, analyze
from uniformity_monitor._torch.containers import to_device


class OfMaskedTexts(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.projector = nn.Embedding(50, 16), nn.Linear(16, 8)

    def forward(self, input_ids, attention_mask):
        return self.projector((self.words(input_ids) * attention_mask[..., None]).mean(1))


IDS = torch.randint(1, 50, (2, 32, 6), generator=torch.Generator().manual_seed(0))
MASKED = [{"input_ids": ids, "attention_mask": (ids > 5).long()} for ids in IDS]
CLASSES = torch.arange(90) % 3
SET_UPS = {
    "masked texts": (OfMaskedTexts, MASKED, lambda m, b: repel(m(**b)), {}),
    "tokens": (OfMaskedTexts, MASKED, lambda m, b: repel(m(**b)), {"layers": "words"}),
    "packed texts": (lambda: OfPackedTexts(99), [pack(TEXTS)], lambda m, b: repel(m(**b)), {}),
    "pairs with labels and groups": (
        Model,
        [(X, X2, CLASSES.float(), torch.arange(90) % 2)],
        Model.loss,
        {"labels": lambda batch: batch[2], "groups": lambda batch: batch[3]},
    ),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_run_that_collapses_is_measured_and_diagnosed(name):
    make, batches, loss, options = SET_UPS[name]
    torch.manual_seed(0)
    model, device = make(), SimulatedMps()
    with device.holding(model):
        monitor = RepresentationMonitor(model, held_out=batches, strict=True, **options)
        for epoch in range(4):
            device.backward(loss(model, to_device(batches[0], MPS)))
            for parameter in model.parameters() if epoch == 1 else ():
                parameter.data.fill_(0.1)
            assert monitor.check(epoch)
        monitor.close()
    assert device.faults == []
    assert monitor.status == "collapsed"


def test_a_report_of_rows_on_the_device():
    device, expected = SimulatedMps(), analyze(X, X2, labels=CLASSES).metrics
    with device.holding(nn.Identity()):
        metrics = analyze(X.to(MPS), X2.to(MPS), labels=CLASSES.to(MPS)).metrics
    assert metrics == pytest.approx(expected)
