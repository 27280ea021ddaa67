"""What `explain()` and the console say of a real run as it nears a stop."""

import re

import torch
import torch.nn.functional as F
from torch import nn

from tests.console import printed
from uniformity_monitor import RepresentationMonitor
from uniformity_monitor.rules import Threshold, default_rules

X = torch.randn(256, 32, generator=torch.Generator().manual_seed(0))


class Narrowing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.projector, self.directions = nn.Linear(32, 32, bias=False), 32

    def forward(self, x):
        return self.projector(x * (torch.arange(32) < self.directions))


def checked(directions, **options):
    model = Narrowing()
    monitor = RepresentationMonitor(model, "projector", held_out=[X], strict=True, **options)
    for epoch, model.directions in enumerate(directions):
        monitor.check(epoch)
    return monitor


def row(text, name):
    (found,) = [
        cells
        for line in text.splitlines()
        if (cells := re.split(r"\s\s+", line.strip()))[0] == name
    ]
    return found[1:]


def test_before_any_check():
    assert checked([]).explain() == "Cannot judge: there has been no check yet."


def test_it_gives_each_measure_with_its_lines_and_the_count():
    monitor = checked([32] * 6 + [4] * 2, stop_on_collapse=True)
    ranks = [r.metrics["centred_effective_rank"] for r in monitor.history["projector"]]
    level, now = ranks[0], ranks[-1]
    assert row(monitor.explain(), "rank against its reference") == [
        f"{now:.3g}",
        f"{level:.3g}",
        f"under {(1 - 0.75 * 0.67) * level:.3g}",
        f"under {0.33 * level:.3g}",
        "bad check 2 of 3",
    ]
    assert row(monitor.explain(), "spread")[-1] == "fine"
    assert "Nothing is known of the loss." in " ".join(monitor.explain().split())


def test_the_console_says_when_the_stop_will_come(capsys):
    monitor = checked([32] * 6 + [4] * 3, stop_on_collapse=True)
    said = re.findall(r"bad check \d of 3|3 such checks|STOPPED at epoch \d", printed(capsys))
    assert said == ["3 such checks", "STOPPED at epoch 8"]
    assert monitor.explain().startswith("Collapsed since epoch 6")


def test_it_says_what_holds_back_a_stop():
    text = checked([1] * 3).explain()
    assert row(text, "rank")[-1] == "no stop until the warm-up ends: this is check 3 of its first 5"
    assert "stop_on_collapse is off" in " ".join(text.split())


def test_it_includes_the_users_own_rules():
    rules = [*default_rules(), Threshold("effective_rank", below=100, patience=4)]
    text = " ".join(checked([32] * 2, rules=rules).explain().split())
    assert re.search(r"effective_rank_below_100: effective_rank is .* bad check 2 of 4", text)


def test_it_states_what_the_loss_needs():
    model = nn.Sequential()
    model.encoder, model.head = nn.Linear(32, 16), nn.Linear(16, 4)
    labels, optimiser = torch.arange(256) % 4, torch.optim.SGD(model.parameters(), 0.01)
    with RepresentationMonitor(model, held_out=[(X, labels)], strict=True) as monitor:
        F.cross_entropy(model(X[:64]), labels[:64]).backward()
        optimiser.step()
        monitor.check(0, 1)
    text = " ".join(monitor.explain().split())
    assert "The loss reads labels or targets and needs 3 directions." in text
    assert "Classes in the sample: 4." in text


def test_a_further_layer_in_doubt_is_not_called_healthy():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.backbone, model.projector = nn.Sequential(nn.Linear(32, 32), nn.ReLU()), nn.Linear(32, 8)
    nn.init.constant_(model.backbone[0].bias, 100)
    with RepresentationMonitor(model, held_out=[X], strict=True) as monitor:
        a, b = (F.normalize(model(X[:64] + shift)) for shift in (0, 0.1))
        F.cross_entropy(a @ b.T / 0.1, torch.arange(64)).backward()
        monitor.check(0, 1)
    assert monitor.history["backbone"][0].metrics["spread"] < 1e-3
    assert "backbone: cannot judge" in monitor.explain()


def test_a_rule_that_raises_is_named_and_ends_nothing():
    class Broken:
        name = "broken"

        def __call__(self, history):
            return history[-1].metrics["sprad"]

    monitor = RepresentationMonitor(Narrowing(), "projector", held_out=[X], rules=[Broken()])
    monitor.check(0)
    assert "broken: The rule failed with KeyError('sprad')." in monitor.explain()
