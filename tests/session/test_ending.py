"""A fit that ends with non-finite weights has collapsed, however late it broke."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.console import printed
from tests.models import Model, X, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._record.log import read_log


class BreakingLate(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (torch.nan if self.global_step == 10 else 1)


@pytest.mark.parametrize("every_n_epochs", [1, 2], ids=["checked since", "not checked since"])
@pytest.mark.parametrize("stops", [True, False])
def test_in_the_last_epoch(every_n_epochs, stops, capsys):
    settings = {"every_n_epochs": every_n_epochs, "stop_on_collapse": stops, "jsonl": "log.jsonl"}
    monitor = UniformityMonitor(held_out=X, keep_healthy_checkpoint=True, strict=True, **settings)
    trainer_with(monitor, max_epochs=3).fit(model := BreakingLate(), train_loader())
    assert monitor.status == "collapsed"
    assert monitor.stop_reason.startswith("Ended at epoch 2 (step 12) with non-finite weights.")
    assert (monitor.alerts[-1].rule, monitor.alerts[-1].severity) == ("non_finite", "critical")
    log = read_log(Path("log.jsonl"))
    assert (log.stop_reason, log.alerts) == (monitor.stop_reason, monitor.alerts)
    said = printed(capsys)
    assert "ENDED at epoch 2 (step 12) with non-finite weights." in said
    assert "STOPPED" not in said
    monitor.restore(model)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_before_any_check():
    monitor = UniformityMonitor(held_out=X, every_n_epochs=9, strict=True)
    trainer_with(monitor, max_epochs=3).fit(BreakingLate(), train_loader())
    assert (monitor.status, monitor.history) == ("collapsed", {})


def test_in_a_plain_loop():
    with RepresentationMonitor(model := Model(), held_out=X, strict=True) as monitor:
        monitor.check(0)
        model.projector[0].bias.data[0] = torch.inf
    assert monitor.status == "collapsed"
    assert "projector.0.bias" in monitor.stop_reason


def test_a_mask_that_was_infinite_from_the_start_is_no_collapse():
    model, monitor = Model(), UniformityMonitor(held_out=X, strict=True)
    model.mask = nn.Parameter(torch.full((2, 2), -torch.inf).triu(1))
    trainer_with(monitor).fit(model, train_loader())
    assert (monitor.status, monitor.stop_reason) == ("healthy", None)
