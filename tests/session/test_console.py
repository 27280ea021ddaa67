"""What a run prints: few messages, a cause once, and no internal name."""

import io
import re
import sys

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from tests.console import messages_in
from tests.diagnose import faults
from tests.diagnose.faults import Faulty, fit
from tests.models import Collapsing, held_out, train_loader, trainer_with
from tests.recovery.runs import recovered
from tests.recovery.test_plain import train as plain_loop
from tests.recovery.test_transformers import Fault, recovering
from tests.recovery.test_transformers import train as hugging_face
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._core.console import say

HEALTHY = {
    "Lightning": lambda: fit(Faulty(), keep_healthy_checkpoint=True, trainer={"max_epochs": 3}),
    "a plain loop": lambda: plain_loop("", epochs=3),
    "Hugging Face": lambda: hugging_face(recovering(), Fault(""), max_steps=16, logging_steps=99),
}


def kinds(messages):
    return [each.split()[0] for each in messages]


@pytest.mark.parametrize("front_end", HEALTHY)
def test_a_healthy_run_prints_two_messages(front_end, capsys):
    for _ in range(2):
        # The second run finds the name of its checkpoint taken, and has that to say too.
        HEALTHY[front_end]()
        assert kinds(messages_in(capsys)) == ["Watching", "Verdict:"]


@pytest.mark.parametrize("fault", ["rate", "decay", "dead", "corrupt", "negatives", "mispaired"])
def test_a_stopped_run_gives_its_cause_once_and_in_under_250_words(fault, capsys, tmp_path):
    monitor, _ = fit(Faulty(fault), keep_healthy_checkpoint=True, trainer={"max_epochs": 30})
    out = capsys.readouterr().out
    cause = monitor.diagnosis.evidence[monitor.diagnosis.causes[0]]
    without_numbers = (re.sub(r"[\d.]|e-", "", " ".join(each.split())) for each in (out, cause))
    text, cause = without_numbers
    assert text.count(cause[1:35]) == 1
    assert (out.count("STOPPED"), len(out.split()) < 250) == (1, True)
    stop = out.partition("STOPPED")[2]
    assert re.findall(r"^  (\w+):", stop, re.M) == ["What", "Why", "Saved", "Next"]
    assert monitor.healthy_checkpoint in stop.splitlines()[-1]
    assert max(len(line) for line in out.splitlines() if str(tmp_path) not in line) <= 100
    assert cause[1:35] in re.sub(r"[\d.]|e-", "", monitor.stop_reason)


def test_the_alerts_of_one_check_are_one_message(capsys):
    monitor, _ = fit(Faulty("rate"))
    assert len([alert for alert in monitor.alerts if alert.step == 56]) > 3
    assert kinds(messages_in(capsys)) == ["Watching", "WARNING", "STOPPED"]


def test_a_rollback_is_one_message(capsys):
    recovered(Faulty("rate"))
    messages = messages_in(capsys)
    assert kinds(messages) == ["Watching", "ROLLED", "Verdict:"]
    assert "No collapse at the end." in messages[-1]


class FlippedSign(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.projector = nn.Linear(64, 32)

    def forward(self, x):
        return self.projector(self.encoder(x))

    def training_step(self, batch):
        a, b = (F.normalize(self(view)) for view in batch)
        return F.cross_entropy(-a @ b.T / 0.1, torch.arange(len(a)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def fit_on_pairs(model, x):
    pairs = list(zip(x, x + 0.3 * x.std(0) * torch.randn_like(x), strict=True))
    monitor = UniformityMonitor(
        held_out=DataLoader(pairs[:256], 64), stop_on_collapse=True, keep_healthy_checkpoint=True
    )
    trainer_with(monitor, max_epochs=30).fit(model, DataLoader(pairs[256:], 64))
    return monitor


def test_a_miswired_run_that_collapses_later_stays_under_250_words(capsys):
    torch.manual_seed(0)
    monitor = fit_on_pairs(FlippedSign(), torch.randn(1280, 32))
    out = capsys.readouterr().out
    assert (out.count("WARNING"), out.count("STOPPED"), len(out.split()) < 250) == (2, 1, True)
    assert "Then train again, or resume:" in monitor.stop_reason


def test_identical_inputs_are_named_and_a_setting_that_is_on_is_not_advised():
    torch.manual_seed(0)
    model = FlippedSign()
    monitor = fit_on_pairs(model, torch.ones(1280, 32))
    assert "reaches the model as the same input" in monitor.diagnosis.evidence["inputs"]
    assert "It was so before training." in monitor.stop_reason
    assert monitor.stop_reason.endswith("Then train again.")


def test_a_collapse_that_is_not_stopped_and_its_end_are_told(capsys):
    monitor = UniformityMonitor(held_out=held_out())
    trainer_with(monitor, max_epochs=12).fit(Collapsing(bad=range(3, 8)), train_loader())
    messages = messages_in(capsys)
    assert kinds(messages) == ["Watching", "WARNING", "COLLAPSED", "RECOVERED", "Verdict:"]
    assert "stop_on_collapse is off" in messages[2]


def test_an_untrained_layer_is_described_in_words(capsys):
    model = torch.nn.Linear(16, 8)
    torch.nn.init.constant_(model.bias, 100)
    with RepresentationMonitor(model, held_out=torch.randn(64, 16)) as monitor:
        monitor.check()
    out = capsys.readouterr().out
    assert (monitor.status, "too early to tell" in out) == ("cannot_judge", True)
    assert re.findall(r"\b[a-z]+_[a-z_]+\b", out) == [
        "uniformity_monitor",
        "held_out",
        "uniformity_monitor",
    ]


def test_the_first_of_two_sets_is_named(capsys):
    sets = {"domain": faults.held_out(), "general": faults.held_out()}
    monitor, _ = fit(Faulty("dead"), held_out=sets, stop_on_collapse=["domain"])
    assert "'domain'" in messages_in(capsys)[-1]
    assert "'domain'" in monitor.stop_reason
    assert "'domain'" in monitor.explain().splitlines()[0]


@pytest.mark.parametrize(("fault", "has_a_place"), [("rate", False), ("dead", True)])
def test_only_a_fault_in_one_module_is_given_a_place(fault, has_a_place):
    monitor, _ = fit(Faulty(fault))
    assert monitor.diagnosis.module is not None
    assert ("It first shows in" in monitor.stop_reason) == has_a_place


def test_a_progress_bar_is_cleared_and_drawn_again(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    with tqdm(total=2, file=screen, desc="bar"):
        say("One\n  What: Two")
    before, _, after = screen.getvalue().partition("uniformity_monitor: One\n  What: Two\n")
    assert re.search(r"\r +\r$", before)
    assert after.startswith("\rbar")
