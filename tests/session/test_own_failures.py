"""A failure of the monitor's never ends or changes a fit."""

import importlib

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

from tests.forms import build, is_unhooked
from tests.models import (
    Model,
    Validated,
    X,
    assert_measured,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMonitor, UniformityMonitor

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def break_(monkeypatch, target, *, when=lambda: True):
    module, _, name = target.partition(":")
    *owners, name = name.split(".")
    owner = importlib.import_module(f"uniformity_monitor.{module}")
    owner = getattr(owner, owners[0]) if owners else owner
    own = getattr(owner, name)

    def broken(*args, **kwargs):
        if when():
            raise KeyError("injected")
        return own(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)


def fit_as_without(monitor, make=Model, *loaders, **options):
    weights = []
    for callbacks in ([], [monitor]):
        model = make()
        trainer_with(*callbacks, **options).fit(model, train_loader(), *loaders)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert is_unhooked(model)
    return model


@pytest.mark.parametrize(
    "target",
    [
        "_locate.tracer:_own_methods",
        "_locate.trace_builder:TraceBuilder.__init__",
        "_locate.trace_builder:TraceBuilder.add_node",
        "_locate.planning:analyse_step",
        "_locate.routing:route_by_trace",
    ],
)
def test_names_give_the_route_if_the_step_fails_to(target, monkeypatch):
    break_(monkeypatch, target)
    monitor = UniformityMonitor(held_out=held_out())
    with pytest.warns(RuntimeWarning, match="the first step failed with KeyError"):
        model = fit_as_without(monitor)
    assert set(monitor.verified.values()) == {None}
    assert_measured(monitor.history["projector"][-1].metrics, model)


@pytest.mark.parametrize(
    "target",
    [
        "_adapters.lightning.batches:held_out_sets",
        "_locate.planning:first_batch_like",
        "_locate.planning:dry_run",
        "_session.planner:why_no_room",
    ],
)
def test_if_nothing_can_be_measured_that_is_said_and_a_reader_of_a_key_goes_on(target, monkeypatch):
    break_(monkeypatch, target)
    monitor = UniformityMonitor(held_out=held_out(), stop_on_collapse=True)
    trainer = trainer_with(monitor, EarlyStopping("projector/vne", mode="max", patience=1))
    with pytest.warns(RuntimeWarning) as caught:
        trainer.fit(Model(), train_loader())
    assert any("Nothing can be measured" in str(each.message) for each in caught)
    assert (trainer.global_step, monitor.status) == (8, "cannot_judge")
    assert [(a.rule, "injected" in a.message) for a in monitor.alerts] == [("blind", True)]


@pytest.mark.parametrize(
    "target",
    [
        "callback:sinks_of",
        "_adapters.lightning.schedule:CheckSchedule.batch_end",
        "_sets.training_outputs:TrainingOutputs.on_batch_start",
        "_session.judging:is_healthy",
        "_session.run_logger:RunLogger.close",
    ],
)
def test_a_failure_in_any_hook_is_a_warning(target, monkeypatch):
    break_(monkeypatch, target)
    with pytest.warns(RuntimeWarning, match="injected"):
        fit_as_without(UniformityMonitor(held_out=X, keep_healthy_checkpoint=True))


def test_a_failure_at_the_start_that_passes_costs_only_the_baseline(monkeypatch):
    monitor, model = UniformityMonitor(held_out=held_out()), Model()
    break_(monkeypatch, "_locate.planning:first_batch_like", when=lambda: model.global_step == 0)
    with pytest.warns(RuntimeWarning, match="injected"):
        trainer_with(monitor).fit(model, train_loader())
    assert (monitor.baseline, len(monitor.history["projector"])) == ({}, 2)
    assert_measured(monitor.history["projector"][-1].metrics, model)


class Outside(Model):
    """It has no layer at all: the loss is a formula of the batch and one weight."""

    def __init__(self):
        super().__init__()
        del self.backbone, self.projector
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, batch):
        return (self.scale * batch[0] - batch[1]).square().mean()


@pytest.mark.parametrize("data", [None, X], ids=["training's batches", "held out"])
def test_a_model_without_an_embedding_is_no_mistake_of_the_users(data):
    monitor = UniformityMonitor(held_out=data)
    with pytest.warns(RuntimeWarning) as caught:
        fit_as_without(monitor, Outside)
    assert any("Nothing can be measured" in str(each.message) for each in caught)
    assert (monitor.status, monitor.history) == ("cannot_judge", {})
    with pytest.raises(ValueError, match="layers="):
        trainer_with(UniformityMonitor(held_out=data, strict=True)).fit(Outside(), train_loader())


def test_a_validation_loader_of_one_sample_is_no_mistake_either():
    with pytest.warns(RuntimeWarning, match="single sample"):
        fit_as_without(UniformityMonitor(), Validated, loader_of(X[:1]))


def test_a_plain_loop_goes_on_too():
    model = Outside()
    with pytest.warns(RuntimeWarning), RepresentationMonitor(model, held_out=X) as monitor:  # noqa: PT031
        model.loss(next(iter(train_loader()))).backward()
        assert monitor.check(0) == {}
    assert monitor.status == "cannot_judge"


def test_a_plain_loop_waits_for_its_step_where_a_guess_raises():
    model = nn.ModuleDict({"encoder": nn.Linear(16, 8), "predictor": nn.Linear(11, 8)})
    states, actions = X.view(30, 3, 16), X[:, :3].reshape(30, 3, 3)
    monitor = RepresentationMonitor(model, held_out=[(states, actions)], strict=True)
    z = model.encoder(states)
    predicted = model.predictor(torch.cat([z[:, :-1], actions[:, :-1]], -1))
    nn.functional.mse_loss(predicted, z[:, 1:].detach()).backward()
    metrics = monitor.check()["projector"].metrics
    assert_measured(metrics, model, lambda x: model.encoder(x).mean(1), states, None)


def half_precision_backbone():
    return {"backbone": nn.Linear(16, 24).bfloat16(), "projector": nn.Linear(24, 12)}


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.projector(m.backbone(x)).float()


def test_a_model_that_runs_only_under_its_own_autocast():
    model, monitor = build(half_precision_backbone, under_autocast), UniformityMonitor(held_out=X)
    trainer_with(monitor).fit(model, train_loader())
    assert_measured(monitor.history["projector"][-1].metrics, model, x2=None, tolerance=1e-3)
    assert (
        monitor.verified
        == dict.fromkeys(monitor.baseline, True)
        == {"projector": True, "backbone": True}
    )


@pytest.mark.parametrize("is_built_under_it", [True, False])
def test_a_plain_loop_whose_model_runs_only_under_autocast(is_built_under_it):
    model = build(half_precision_backbone, under_autocast)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_built_under_it):
        monitor = RepresentationMonitor(model, held_out=X, strict=True)
    model.loss(next(iter(train_loader()))).backward()
    assert_measured(monitor.check()["projector"].metrics, model, x2=None, tolerance=1e-3)


def test_lost_checks_do_not_cut_the_learning_rate(monkeypatch):
    class Plateau(Model):
        def configure_optimizers(self):
            optimiser = torch.optim.SGD(self.parameters(), 1e-9)
            options = {"mode": "max", "patience": 0, "threshold": 0.5, "eps": 0}
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, **options)
            return [optimiser], [{"scheduler": plateau, "monitor": "projector/vne"}]

    model, trainer = Plateau(), trainer_with(UniformityMonitor(held_out=X), max_epochs=6)
    break_(monkeypatch, "_sets.eval_set:run_pass", when=lambda: 0 < model.current_epoch < 5)
    with pytest.warns(RuntimeWarning, match="injected"):
        trainer.fit(model, train_loader())
    # Of the two checks that succeeded, the second was no better.
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-10, rel=1e-6, abs=0)
    assert trainer.lr_scheduler_configs[0].frequency == 1
