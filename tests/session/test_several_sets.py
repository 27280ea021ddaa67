"""A dict as held_out=: each set has its own keys, baseline and alerts, under one verdict."""

import pytest
import torch
from torch import nn

from tests.models import (
    X2,
    Model,
    X,
    assert_measured,
    held_out,
    loader_of,
    rows,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor

GENERAL = rows(70, seed=5) + 6 * torch.eye(16)[0]


class Forgetting(Model):
    """From its fourth epoch on, inputs far from training's all give one point."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(_Forgets(), self.backbone)

    def on_train_epoch_start(self):
        self.backbone[0].has_forgotten.fill_(self.current_epoch >= 3)


class _Forgets(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("has_forgotten", torch.tensor(False))

    def forward(self, x):
        return torch.where((x[:, :1] > 3) & self.has_forgotten, 1, x)


def sets():
    return {"domain": held_out(), "general": loader_of(GENERAL, torch.arange(70) % 2)}


def test_each_set_is_measured_in_its_own_form():
    model, monitor = Model(), UniformityMonitor(held_out=sets(), strict=True)
    trainer = trainer_with(monitor)
    trainer.fit(model, train_loader())
    keys = ["projector", "backbone", "projector_general", "backbone_general"]
    assert list(monitor.history) == list(monitor.baseline) == keys
    assert_measured(trainer.callback_metrics, model, prefix="projector/")
    assert_measured(
        trainer.callback_metrics, model, x=GENERAL, x2=None, prefix="projector_general/"
    )
    assert_measured(monitor.baseline["projector_general"].metrics, Model(), x=GENERAL, x2=None)
    assert "projector_general/knn_accuracy" in trainer.callback_metrics


@pytest.mark.parametrize(
    ("stoppers", "stops"),
    [
        (True, True),
        ("general", True),
        ("projector", True),
        ("domain", False),
        (["projector", "domain"], False),
    ],
)
def test_a_set_that_collapses_decides_the_one_verdict(stoppers, stops):
    monitor = UniformityMonitor(
        held_out=sets(), stop_on_collapse=stoppers, keep_healthy_checkpoint=True, strict=True
    )
    trainer_with(monitor, max_epochs=8).fit(Forgetting(), train_loader())
    assert {alert.layer for alert in monitor.alerts} == {"projector_general", "backbone_general"}
    assert monitor.status == "collapsed"
    assert ("complete collapse in `projector_general`" in (monitor.stop_reason or "")) == stops
    assert monitor.state_dict()["healthy_checkpoint"][0] < 3


def test_training_is_the_same_with_several_sets():
    watched, alone = Model(), Model()
    for model, callbacks in ((watched, [UniformityMonitor(held_out=sets())]), (alone, [])):
        torch.manual_seed(1)
        trainer_with(*callbacks).fit(model, train_loader(shuffle=True))
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_in_a_plain_loop_a_set_may_lack_labels_or_groups():
    model, y = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 8)), torch.arange(90)
    monitor = RepresentationMonitor(
        model,
        "output",
        held_out={
            "twins": loader_of(X, X, y % 2),
            "pairs": loader_of(X, X2, y % 2, y % 3),
            "bare": X,
        },
        labels=lambda batch: batch[2],
        groups=lambda batch: batch[3],
        strict=True,
    )
    reports = monitor.check()
    assert_measured(reports["output_pairs"].metrics, model, model)
    assert [len(report.groups) for report in reports.values()] == [0, 3, 0]
    assert ["knn_accuracy" in report.metrics for report in reports.values()] == [True, True, False]
    assert reports["output"].metrics["alignment"] > 0


@pytest.mark.parametrize(
    ("settings", "quoted"),
    [
        ({"held_out": {}}, "names several sets"),
        ({"held_out": {0: X}}, "names several sets"),
        ({"held_out": {"input_ids": X, "attention_mask": X}}, "is one batch"),
        ({"held_out": {"a": X, "b": X[:, :5]}}, r"held_out\['b'\] cannot be measured"),
        ({"held_out": {"a": X, "b": X[:0]}}, r"held_out\['b'\] is empty"),
        ({"held_out": {"a": X, "b": X}, "stop_on_collapse": "c"}, "'a', 'b'"),
        ({"held_out": {"a": X, "b": X}, "groups": "site"}, "no groups in any set"),
        ({"held_out": {"a": X, "b": X}, "layers": {"z": "0", "z_b": "1"}}, "logged as z_b"),
    ],
)
def test_mistakes_show_at_the_start(settings, quoted):
    with pytest.raises(ValueError, match=quoted):
        RepresentationMonitor(
            nn.Sequential(nn.Linear(16, 8), nn.Tanh()), **{"layers": "1"} | settings
        )


def test_a_set_that_fails_later_goes_blind_alone():
    sets = {"domain": X, "general": [(X[:40],), (X[:40, :5],)]}
    monitor = RepresentationMonitor(nn.Linear(16, 8), "output", held_out=sets)
    assert list(monitor.check()) == list(monitor.baseline) == ["output"]
    assert [(alert.layer, alert.rule) for alert in monitor.alerts] == [("output_general", "blind")]
    assert monitor.status == "cannot_judge"
