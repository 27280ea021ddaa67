"""`monitor.status`, and the same verdict in the last line, the stop's reason, the card and page."""

import re

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from tests.models import Collapsing, Model, held_out, rows, train_loader, trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._plots import summary_figure
from uniformity_monitor.cli import main
from uniformity_monitor.rules import default_rules

WIDE = rows(512, width=256)


class Shaped(nn.Module):
    """Gives `mean + gain * x`."""

    def __init__(self, mean=0.0, gain=1.0):
        super().__init__()
        self.projector, self.mean, self.gain = nn.Identity(), mean, gain

    def forward(self, x):
        return self.projector(self.mean + self.gain * x)


def follow(shapes, batch=WIDE, **options):
    """A monitor of a layer that starts in the first shape, and its status in each of the others."""
    model = Shaped(*shapes[0])
    monitor = RepresentationMonitor(
        model, held_out=[batch], stop_on_collapse=True, strict=True, **options
    )
    statuses = []
    for epoch, (model.mean, model.gain) in enumerate(shapes[1:]):
        monitor.check(epoch, 100 * epoch + 100)
        statuses.append(monitor.status)
        if monitor.stop_reason:
            break
    return monitor, statuses


def directions(count):
    return 0.0, torch.exp(-torch.arange(256) * 1.36 / count)


def test_it_follows_a_fit_and_survives_a_checkpoint():
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True)
    assert monitor.status == "cannot_judge"
    trainer_with(monitor, max_epochs=8).fit(Model(), train_loader())
    assert monitor.status == "healthy"

    stopped = UniformityMonitor(held_out=held_out(), stop_on_collapse=True)
    trainer_with(stopped, max_epochs=8).fit(Collapsing(), train_loader())
    resumed = UniformityMonitor(held_out=held_out())
    resumed.load_state_dict(stopped.state_dict())
    assert (stopped.status, resumed.status) == ("collapsed", "collapsed")


def test_a_baseline_alone_earns_no_verdict():
    assert follow([(0, 1)])[0].status == "cannot_judge"


def test_rows_that_shrink_to_a_point_in_the_first_epoch_are_warned_at_once():
    _, statuses = follow([(1, 0.85)] + [(1, 0.015)] * 6)
    assert statuses == ["warning", "warning", "collapsed"]


def test_a_slow_shrinking_is_warned_three_checks_before_its_stop():
    monitor, statuses = follow([(1, 0.25 * 0.97**epoch) for epoch in range(80)])
    assert statuses[-3:] == ["warning", "warning", "collapsed"]
    assert [alert.severity for alert in monitor.alerts] == ["warning", "critical"]


def test_a_check_under_the_floor_is_not_the_last_healthy_one():
    spreads = [0.8, 0.015, 0.005, 0.0026, 0.0016, 0.0011, 0.0008, 0.0006, 0.0005, 0.0004, 0.0003]
    reason = follow([(1, spread**0.5) for spread in spreads])[0].stop_reason
    assert "last healthy check" not in reason
    assert "Then train again" in reason


def test_a_trial_that_is_dead_has_collapsed_before_its_stop():
    monitor, statuses = follow([(0, 1), (1, 0)], jsonl="log.jsonl")
    monitor.close()
    assert (statuses, monitor.stop_reason) == (["collapsed"], None)
    assert CliRunner().invoke(main, ["report", "log.jsonl", "-o", "page.html"]).exit_code == 0
    with open("page.html") as page:
        text = page.read()
    assert "Collapsed since epoch 0" in text
    assert "none collapsed" not in text


def test_a_random_linear_map_is_not_taken_for_pretrained():
    model = nn.Sequential()
    model.add_module("projector", nn.Linear(256, 256))
    monitor = RepresentationMonitor(model, held_out=WIDE, stop_on_collapse=True)
    for epoch in range(14):
        model.projector.weight.data[12:] *= epoch < 8
        monitor.check(epoch, 100 * epoch + 100)
    assert "dimensional collapse" in monitor.stop_reason


def test_every_output_shows_the_measure_that_fell_from_its_level():
    counts = [60, 120, 180] + [250] * 8 + [170, 100, 60, 36, 20, 20, 20, 20]
    views = [WIDE + 0.15 * rows(512, seed, 256) for seed in (1, 2)]
    monitor, _ = follow([(3, directions(30)[1]), *map(directions, counts)], views)
    history = monitor.history["projector"]
    ranks = [report.metrics["centred_effective_rank"] for report in history]
    level, now = f"{max(ranks):.3g}", f"{ranks[-1]:.3g}"
    assert history[-1].metrics["view_retrieval"] > 0.99

    assert f"(centred effective rank), down from {level} earlier in training" in monitor.stop_reason
    named = int(re.search(r"last healthy check was at epoch (\d+)", monitor.stop_reason)[1])
    assert ranks[named] >= 0.8 * max(ranks) > ranks[named + 1]
    assert f"about {now} of" in monitor.stop_reason

    verdict = monitor._current_record().verdict_inputs(default_rules()).verdict(monitor.stop_reason)
    card = summary_figure(
        "projector", history, monitor.alerts, verdict, monitor.baseline["projector"]
    )
    assert f"effective rank (higher is better)\n{now}\nearlier: {level}" in "\n".join(
        text.get_text() for text in card.texts
    )
    assert card.axes[0].lines[0].get_ydata()[0] == pytest.approx(max(ranks))

    assert f"centred effective rank fell from {level} to {now}" in str(verdict)
