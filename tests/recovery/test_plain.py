"""Rollbacks in a loop that tells the monitor only when to check."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.diagnose import faults
from tests.diagnose.faults import EPOCH, RATE, Faulty
from tests.recovery.runs import (
    LAST_HEALTHY,
    assert_put_back,
    assert_same,
    copied,
    quality,
    state_of,
)
from uniformity_monitor import RepresentationMonitor
from uniformity_monitor._recovery import snapshot


def train(fault, *, epochs=16, watched=True, scales=False, **settings):
    """Keeps a teacher, an average, a scaler and a centre beside the model, as scripts do."""
    model, states, step = Faulty(fault), {}, 0
    optimiser = torch.optim.AdamW(model.parameters(), RATE)
    teacher, average = copy.deepcopy(model.backbone), AveragedModel(model.backbone)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5, init_scale=4, enabled=scales)
    centre = torch.zeros(64)
    settings = {"recover": True, "strict": True, "also_restore": [centre]} | settings
    monitor = watched and RepresentationMonitor(model, held_out=faults.held_out(), **settings)
    for epoch in range(epochs):
        for index, batch in enumerate(faults.training()):
            others = [*teacher.parameters(), *average.state_dict().values(), centre]
            states[step] = state_of(model, optimiser) | {
                "others": copied(others),
                "scaler": scaler.state_dict(),
            }
            if index == 0:
                model.begin_epoch(epoch, optimiser)
            if fault == "corrupt" and step == 50:
                batch[0][3, 5] = torch.nan
            optimiser.zero_grad()
            scaler.scale(model.loss(batch, epoch)).backward()
            scaler.step(optimiser)
            scaler.update()
            step += 1
            with torch.no_grad():
                average.update_parameters(model.backbone)
                for slow, fast in zip(teacher.parameters(), model.parameters(), strict=False):
                    slow.lerp_(fast, 0.1)
                centre.lerp_(teacher(batch[1]).mean(0), 0.1)
        if watched and monitor.check(epoch=epoch, step=step) and monitor.stop_reason:
            break
    if watched:
        monitor.close()
    return monitor, model, states


@pytest.mark.parametrize("fault", ["rate", "corrupt", "decay", "dead"])
def test_the_loop_goes_on_with_all_its_healthy_state(fault):
    monitor, _, states = train(fault, scales=fault == "rate")
    (recovery,) = monitor.recoveries
    assert recovery.to_step == LAST_HEALTHY
    assert_put_back(states, recovery)
    assert (recovery.learning_rate is None) == (fault in ("corrupt", "decay"))
    assert (monitor.status, monitor.stop_reason) == ("healthy", None)
    healthy = monitor.history["projector"][EPOCH - 1].metrics["view_retrieval"]
    assert quality(monitor) > 0.95 * healthy


def test_a_loop_that_never_needs_it_is_bit_identical():
    assert_same(train("", epochs=5)[2], train("", epochs=5, watched=False)[2])


@pytest.mark.parametrize("fault", ["rate", "corrupt"])
def test_closing_leaves_the_healthy_weights_after_a_bad_last_epoch(fault):
    monitor, model, states = train(fault, epochs=EPOCH + 1)
    assert_same(state_of(model)["weights"], states[LAST_HEALTHY]["weights"])
    assert monitor.status == "healthy"


def test_a_fault_of_the_code_sets_the_stop_reason():
    monitor, *_ = train("negatives", epochs=30)
    assert monitor.recoveries == []
    assert "There is no rollback" in monitor.stop_reason


def short_loop(model, monitor, optimiser, epochs, after_a_step=lambda: None):
    for epoch in epochs:
        model.begin_epoch(epoch, optimiser)
        for batch in faults.training():
            optimiser.zero_grad()
            model.loss(batch, epoch).backward()
            optimiser.step()
            after_a_step()
        monitor.check(epoch=epoch)


def started(fault):
    model = Faulty(fault)
    monitor = RepresentationMonitor(model, held_out=faults.held_out(), recover=True, strict=True)
    return model, monitor, torch.optim.AdamW(model.parameters(), RATE)


def test_a_model_with_an_optimiser_of_its_own_is_left_alone():
    other = nn.Linear(2, 1)
    own = torch.optim.SGD(other.parameters(), 1.0)
    nn.init.zeros_(other.bias)

    def step_the_other():
        other.bias.grad = -torch.ones(1)
        own.step()

    model, monitor, optimiser = started("rate")
    short_loop(model, monitor, optimiser, range(12), step_the_other)
    assert len(monitor.recoveries) == 1
    assert other.bias.item() == 12 * 8


def test_a_copy_of_the_best_model_is_left_alone():
    model, monitor, optimiser = started("rate")
    best = copy.deepcopy(model)
    short_loop(model, monitor, optimiser, range(EPOCH))
    best.load_state_dict(model.state_dict())
    expected = state_of(best)
    short_loop(model, monitor, optimiser, range(EPOCH, EPOCH + 3))
    assert len(monitor.recoveries) == 1
    assert_same(state_of(best), expected)


def test_a_restarted_script_keeps_the_count_and_the_lowered_rate():
    model, monitor, optimiser = started("rate")
    short_loop(model, monitor, optimiser, range(11))
    torch.save([each.state_dict() for each in (model, monitor, optimiser)], "last.pt")
    monitor.close()
    model, resumed, optimiser = started("")
    for each, state in zip((model, resumed, optimiser), torch.load("last.pt"), strict=True):
        each.load_state_dict(state)
    assert optimiser.param_groups[0]["lr"] == 1.0
    short_loop(model, resumed, optimiser, range(11, 16))
    assert resumed.recoveries == monitor.recoveries != []
    assert (resumed.status, quality(resumed) > 0.9 * quality(monitor)) == ("healthy", True)


def test_an_error_leaves_the_weights_as_they_are():
    model, monitor, optimiser = started("rate")
    short_loop(model, monitor, optimiser, range(EPOCH + 1))
    before = state_of(model)
    with pytest.raises(KeyError), monitor:
        raise KeyError
    assert_same(state_of(model), before)


def test_a_large_frozen_weight_that_has_changed_prevents_a_partial_rollback(monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_FROZEN_BYTES", 100)
    model, monitor, optimiser = started("rate")
    model.register_buffer("table", torch.zeros(1000))
    short_loop(model, monitor, optimiser, range(EPOCH))
    model.table += 1
    short_loop(model, monitor, optimiser, range(EPOCH, EPOCH + 3))
    assert monitor.recoveries == []
    assert "frozen at the healthy check has changed" in monitor.stop_reason


def test_also_restore_must_be_a_list():
    with pytest.raises(ValueError, match="also_restore= must be a list"):
        RepresentationMonitor(Faulty(), held_out=faults.held_out(), also_restore=torch.zeros(3))
