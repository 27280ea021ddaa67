"""Where the monitor's pass cannot be training's, it says so, and judges training's own outputs."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from tests.console import messages_in, printed
from tests.forms import is_unhooked
from tests.models import (
    X2,
    Collapsing,
    Model,
    Validated,
    X,
    assert_measured,
    loader_of,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor, analyze
from uniformity_monitor.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")


def normalised(batch):
    return [(view - 120) / 10 for view in batch]


def pixels():
    return loader_of(120 + 10 * X, 120 + 10 * X2)


class Normalises:
    """Before the step, and for training only, so that no route can repeat it."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return normalised(batch) if self.trainer.training else batch


class Healthy(Normalises, Model):
    pass


class Collapses(Normalises, Collapsing):
    pass


def fit(model, *validation, epochs=12, **options):
    monitor = UniformityMonitor(strict=True, stop_on_collapse=True, **options)
    trainer = trainer_with(monitor, max_epochs=epochs)
    trainer.fit(model, pixels(), *validation)
    return monitor, trainer


def test_one_alert_gives_the_numbers_and_nothing_is_stopped(capsys):
    monitor, trainer = fit(Healthy(), held_out=pixels(), jsonl="log.jsonl")
    (alert,) = monitor.alerts
    assert (alert.layer, alert.rule, alert.severity) == ("projector", "unverified", "warning")
    assert re.search(r"of `backbone` has a mean of 0.0 .* in training, but 1\d\d ", alert.message)
    assert (monitor.verified, monitor.stop_reason) == (
        {"projector": False, "backbone": False},
        None,
    )
    messages = messages_in(capsys)
    assert "Next: Check that the held-out batches are preprocessed" in messages[1]
    assert messages[-1].startswith("Verdict: Cannot judge")
    assert list(monitor.history) == ["projector", "projector_train"]
    assert re.findall(r"(\w+) (?:scores|has|uses) ", messages[-1]) == ["projector_train"]
    assert trainer.callback_metrics["projector/spread"] < 0.1
    assert trainer.callback_metrics["projector_train/spread"] > 0.5
    replayed = CliRunner().invoke(main, ["replay", "log.jsonl"]).output
    assert "would not have stopped" in replayed
    assert Path("log.jsonl").read_text().count('"unverified"') == 1


def test_a_forward_that_normalises_is_judged():
    model = Healthy()
    options = {"held_out": pixels(), "forward": lambda m, x: m.embed((x - 120) / 10)}
    monitor, trainer = fit(model, epochs=1, **options)
    assert monitor.alerts == []
    assert_measured(trainer.callback_metrics, model, prefix="projector/", tolerance=1e-4)


class InTheStep(Collapsing):
    def training_step(self, batch, batch_idx):
        return self.loss([view.sub_(120).div_(10) for view in batch])


@pytest.mark.parametrize(
    ("make", "options", "key"),
    [
        (Collapses, {"held_out": pixels()}, "projector_train"),
        (InTheStep, {"held_out": pixels()}, "projector"),
        (InTheStep, {}, "projector_train"),
        (InTheStep, {"every_n_steps": 6}, "projector_train"),
    ],
)
def test_a_real_collapse_is_stopped_whatever_is_done_to_the_input(make, options, key):
    model = make()
    monitor, trainer = fit(model, **options)
    assert re.match(f"Stopped at .*complete collapse.* in `{key}`", monitor.stop_reason)
    assert monitor.history[key][1].metrics["spread"] > 0.5
    assert 3 < trainer.current_epoch < 8
    assert is_unhooked(model)


def test_the_buffer_holds_the_last_outputs_of_training():
    model, outputs = Healthy(), []
    model.projector.register_forward_hook(lambda m, _, z: outputs.append(z) if m.training else None)
    monitor, _ = fit(model, held_out=pixels(), max_samples=40, epochs=2)
    expected = analyze(torch.cat(outputs[::2])[-40:].detach())
    assert monitor.history["projector_train"][-1].metrics == expected.metrics


class Obscure(Collapsing):
    """Its backbone's input is made where no operation shows how."""

    def training_step(self, batch, batch_idx):
        doubled = torch.from_numpy(np.tile(batch[0].numpy() - 120, 2))
        return self.projector(self.backbone(doubled)).square().mean()

    def validation_step(self, batch, batch_idx):
        pass


def test_the_users_forward_is_compared_but_stands(capsys):
    monitor, _ = fit(InTheStep(), held_out=pixels(), forward=lambda m, x: m.embed(x))
    assert monitor.verified == {"projector": False}
    assert "since you passed forward=, although the input of `backbone`" in printed(capsys)
    assert "unverified" not in {alert.rule for alert in monitor.alerts}
    assert re.match("Stopped at .*complete collapse.* in `projector`", monitor.stop_reason)


@pytest.mark.parametrize(
    ("training", "validation", "verified"),
    [(False, False, True), (True, True, True), (True, False, False), (False, True, False)],
)
def test_rows_from_a_validation_step(training, validation, verified):
    class Stepping(Validated):
        def training_step(self, batch, batch_idx):
            return self.loss([(view - 120 * training) / 10**training for view in batch])

        def validation_step(self, batch, batch_idx):
            self.embed((batch[0] - 120 * validation) / 10**validation)

    monitor, _ = fit(Stepping(), loader_of(120 + 10 * X), epochs=2)
    assert monitor.verified == {"projector": verified, "backbone": verified}
    assert ("projector_train" in monitor.history) == (verified is False)


def test_a_resume_does_not_repeat_the_alert_and_a_remedy_ends_it():
    monitor, trainer = fit(Healthy(), held_out=pixels(), epochs=2)
    trainer.save_checkpoint("run.ckpt")
    for forward, expected in [
        (None, ["warning"]),
        (lambda m, x: m.embed((x - 120) / 10), ["warning", "recovered"]),
    ]:
        monitor = UniformityMonitor(held_out=pixels(), forward=forward, strict=True)
        trainer_with(monitor, max_epochs=4).fit(Healthy(), pixels(), ckpt_path="run.ckpt")
        assert [alert.severity for alert in monitor.alerts] == expected


def test_a_plain_loop():
    model = Collapses()
    with RepresentationMonitor(
        model, held_out=pixels(), stop_on_collapse=True, strict=True
    ) as monitor:
        for epoch in range(12):
            model.projector[1].collapsed.fill_(epoch >= 3)
            for batch in pixels():
                model.loss(normalised(batch)).backward()
            monitor.check(epoch)
    assert monitor.alerts[0].rule == "unverified"
    # The loop has no optimiser, which is a fault of its own.
    assert {a.layer for a in monitor.alerts[1:] if a.rule != "miswired"} == {"projector_train"}
    assert monitor.stop_reason
    assert is_unhooked(model)


def test_training_is_judged_where_neither_the_monitor_nor_validation_can_run_the_layer():
    monitor = UniformityMonitor(strict=True, stop_on_collapse=True)
    narrow = loader_of(120 + 10 * X[:, :8])
    trainer_with(monitor, max_epochs=12).fit(Obscure(), narrow, narrow)
    assert list(monitor.history) == ["projector_train"]
    assert "complete collapse in `projector_train`" in monitor.stop_reason
