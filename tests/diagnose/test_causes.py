"""Real runs with one fault each: the cause, its numbers, its place and those that it hit."""

import dataclasses
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.detection.methods import Learner
from benchmarks.detection.run import Run
from benchmarks.gpu.strict import StrictDevice
from tests import naive
from tests.diagnose import faults
from tests.diagnose.faults import Faulty, fit
from tests.models import Collapsing, Model, held_out, loader_of, rows, train_loader, trainer_with
from uniformity_monitor import Alert, RepresentationMonitor, UniformityMonitor, rules
from uniformity_monitor._core.diagnosis import Depth
from uniformity_monitor._diagnose.causes import causes_in, safe_rate
from uniformity_monitor._diagnose.depth import first_damaged
from uniformity_monitor._diagnose.evidence import Evidence
from uniformity_monitor._diagnose.weights import weights_of
from uniformity_monitor._record.log import read_log
from uniformity_monitor._record.start import Weights
from uniformity_monitor._record.training import (
    TrainedBatch,
    Training,
    with_batches,
    with_optimiser_settings,
)
from uniformity_monitor.rules import Threshold

EXPECTED = {
    "rate": ("learning_rate", r"rose from 0\.002 to 1 at step 48, and the weights' norm grew"),
    "decay": ("weight_decay", r"rose from 0\.01 to 200 at step 48"),
    "negatives": ("loss", r"as low for constant.*PairLoss\(temperature=0\.2, negatives=False\)"),
    "mispaired": ("pairs", "does not draw a sample to its partner"),
    "shuffled": ("pairs", r"nearer than (4|5)\d% of the other samples"),
    "blank": ("inputs", "deviate by 0 across a batch"),
    "corrupt": ("inputs", "NaN or infinity at step 50"),
    "stale": ("batch_norm", "running statistics"),
    "dead": ("dead_units", "100% of the units at `backbone.5`"),
    "nan": ("loss", "not been finite since step 48"),
}
PLACES = {"stale": "backbone.4", "dead": "backbone.3", "corrupt": "backbone.0"}
# Blank inputs wear the held-out rows down too slowly for the default rules.
WATCHFUL = [*rules.default_rules(), rules.Threshold("mean_norm", above=0, warmup=8)]


@pytest.mark.parametrize("fault", EXPECTED)
def test_lightning_names_the_cause_with_its_numbers(fault):
    monitor, _ = fit(Faulty(fault), rules=WATCHFUL if fault == "blank" else None)
    found, (cause, words) = monitor.diagnosis, EXPECTED[fault]
    assert found.causes[0] == cause
    assert tuple(found.evidence) == found.causes
    assert re.search(words, found.evidence[cause])
    assert found.module == PLACES.get(fault, found.module)
    own = [alert for alert in monitor.alerts if alert.layer == "projector"]
    assert own[-1].message.startswith("Cause: ")


def test_the_weights_growth_is_that_of_their_norm():
    def norm(model):
        return sum(w.square().sum() for w in model.parameters() if w.ndim > 1).sqrt().item()

    monitor, _ = fit(model := Faulty("rate"))
    said = re.search(r"grew ([\d.]+)-fold", monitor.stop_reason)
    assert float(said[1]) == pytest.approx(norm(model) / norm(Faulty()), rel=0.01)


@torch.no_grad()
def test_the_depths_are_those_of_each_modules_rows():
    with torch.enable_grad():
        monitor, _ = fit(model := Faulty("negatives"))
    x, by_module = faults.held_out().dataset.tensors[0][:128], {}
    for each in monitor.diagnosis.depth:
        by_module.setdefault(each.module, each)
    for end in (0, 2, 5):
        now, then = (naive.naive_metrics(m.backbone[: end + 1](x)) for m in (model, Faulty()))
        found = by_module[f"backbone.{end}"]
        wanted = [m[name] for m in (now, then) for name in ("spread", "centred_effective_rank")]
        assert dataclasses.astuple(found)[1:] == pytest.approx(wanted, rel=0.01)


def test_a_spread_that_has_opened_out_hides_no_fall_in_rank():
    depths = [Depth("stem", 0.9, 30, 0.5, 35), Depth("head", 0.9, 2, 0.06, 30)]
    assert first_damaged(depths) == "head"


@pytest.mark.parametrize(("losses", "is_blamed"), [((4, 3, 2, 5), False), ((4, 5, 5, 5), True)])
def test_a_rate_that_a_fine_tune_has_borne_is_not_blamed(losses, is_blamed):
    course = course_of(torch.optim.Adam(Model().parameters(), 1e-3), *losses)
    weights = {"weights": Weights(1, 400), "first_weights": Weights(1, 400)}
    found = causes_in(Evidence(training=course, is_pretrained=True, **weights), {})
    assert ("learning_rate" in found) == is_blamed


def course_of(optimiser, *losses):
    course = with_optimiser_settings(Training(), [optimiser], 0, 0)
    for step, loss in enumerate(losses):
        course = with_batches(course, [TrainedBatch(step, loss, has_finite_inputs=True)])
    return course


def test_a_nan_alone_does_not_convict_a_fine_tunes_rate():
    course = course_of(torch.optim.Adam(Model().parameters(), 1e-3), 4, torch.nan)
    weights = {"weights": Weights(None, 400), "first_weights": Weights(1, 400)}
    assert not causes_in(Evidence(training=course, is_pretrained=True, **weights), {})


@pytest.mark.parametrize(("rate", "is_blamed"), [(5e-4, False), (2e-2, True)])
def test_adapters_bear_longer_steps(rate, is_blamed):
    model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 4))
    course = course_of(torch.optim.Adam(model[1].parameters(), rate), 4, 5, 5)
    weights = dict.fromkeys(("weights", "first_weights"), weights_of(model))
    found = causes_in(Evidence(training=course, is_pretrained=True, **weights), {})
    assert ("learning_rate" in found) == is_blamed


def test_a_warm_up_by_epochs_is_no_jump():
    optimiser, course = torch.optim.Adam(Model().parameters(), 1e-3), Training()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, [1e-3, 0.5, 1, 50].__getitem__)
    jumps = []
    for epoch in range(4):
        if epoch:
            optimiser.step(), schedule.step()
        course = with_optimiser_settings(course, [optimiser], epoch, 20 * epoch)
        jumps.append(course.rate.jumped_at)
    assert jumps == ["", "", "", "step 60"]


def test_a_loss_that_improves_is_not_blamed_for_that():
    course = course_of(torch.optim.SGD(Model().parameters()), 4, 2, 1)
    assert not causes_in(Evidence(training=course), {})


def test_the_rate_at_which_a_warm_up_broke_is_quoted_and_a_lower_one_suggested():
    course = with_optimiser_settings(Training(), [torch.optim.SGD(Model().parameters(), 1.0)], 0, 0)
    losses = [4, 3, 3.4, 2.5, 2, 9, 1e4, *[torch.nan] * 93]
    batches = [TrainedBatch(i, loss, True, (i + 1) / 100) for i, loss in enumerate(losses)]
    weights = {"weights": Weights(None, 400), "first_weights": Weights(1, 400)}
    evidence = Evidence(training=with_batches(course, batches), **weights)
    assert "at a learning rate of 0.06, and then to NaN" in causes_in(evidence, {})["learning_rate"]
    assert safe_rate(evidence) == 0.006


def test_weights_that_shrink_without_a_decay():
    course = course_of(torch.optim.SGD(Model().parameters()), 4, 4)
    weights = {"weights": Weights(0.1, 400), "first_weights": Weights(1, 400)}
    assert "has no decay" in causes_in(Evidence(training=course, **weights), {})["weight_decay"]


def loop(model, epochs=14, *, tells=False, **settings):
    optimiser = model.configure_optimizers()
    settings = {"held_out": faults.held_out(), "stop_on_collapse": True, "strict": True} | settings
    with RepresentationMonitor(model, **settings) as monitor:
        for epoch in range(epochs):
            model.begin_epoch(epoch, optimiser)
            for batch in faults.training():
                optimiser.zero_grad()
                (loss := model.loss(batch, epoch)).backward()
                optimiser.step()
            monitor.check(epoch, **{"loss": loss, "optimizer": optimiser} if tells else {})
            if monitor.stop_reason:
                break
    return monitor


@pytest.mark.parametrize("fault", ["rate", "decay", "mispaired", "stale", "dead"])
def test_a_plain_loop_that_tells_nothing(fault):
    assert loop(Faulty(fault)).diagnosis.causes[0] == EXPECTED[fault][0]


def test_a_plain_loop_quotes_the_rate_that_broke_its_warm_up():
    model, broke = Faulty(), None
    optimiser = torch.optim.Adam(model.parameters(), 10)
    first = model.projector.weight.abs().max().item()
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1e-4, total_iters=400)
    settings = {
        "held_out": faults.held_out(),
        "rules": [rules.Threshold("spread", below=0.01, warmup=0)],
    }
    with RepresentationMonitor(model, strict=True, **settings) as monitor:
        for step, (x, _) in enumerate([*faults.training()] * 50):
            optimiser.zero_grad()
            (loss := (model.projector(model.backbone(x)) - x[:, :32]).square().mean()).backward()
            optimiser.step()
            if broke is None and model.projector.weight.abs().max() > 10 * first:
                broke = schedule.get_last_lr()[0]
            schedule.step()
            if step in (0, 399):
                monitor.check(step=step, loss=loss, optimizer=optimiser)
    quoted = re.search(r"broke at ([\d.]+)", monitor.diagnosis.evidence["learning_rate"])
    assert float(quoted[1].rstrip(".")) == pytest.approx(broke, rel=0.25)
    assert monitor.diagnosis.safe_rate < broke / 5 < 0.2


def test_the_loss_is_replayed_when_an_episode_opens():
    monitor = loop(Faulty("negatives"))
    (miswired,) = [alert for alert in monitor.alerts if alert.rule == "miswired"]
    assert miswired.epoch == monitor.alerts[1].epoch >= faults.EPOCH
    assert monitor.diagnosis.causes == ("loss",)


def test_a_loss_that_stays_non_finite_is_stopped_though_the_rows_are_sound():
    monitor, trainer = fit(Faulty("nan"))
    assert [(a.rule, a.severity, a.epoch) for a in monitor.alerts] == [
        ("non_finite", "warning", 6),
        ("non_finite", "critical", 8),
    ]
    assert (trainer.current_epoch, monitor.history["projector"][-1].metrics["lost_steps"]) == (9, 1)


def test_a_scaler_that_skips_every_step_is_stopped_for_an_overflow():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 16)), rows(128)
    x[:8] *= 500
    model[0].weight.data *= 300
    optimiser, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    in_half = torch.autocast("cpu", torch.float16)
    with in_half:
        monitor = RepresentationMonitor(model, "output", held_out=x, stop_on_collapse=True)
    for epoch in range(4):
        with in_half:
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward(), scaler.step(optimiser), scaler.update()
        with in_half:
            monitor.check(epoch)
    assert monitor.stop_reason
    assert (monitor.diagnosis.causes, monitor.diagnosis.module) == (("overflow",), "0")
    assert set(monitor.diagnosis.samples[:8]) == set(range(8))


class Clumping(nn.Module):
    """Once it is on, the rows whose first input is large become one."""

    is_on = False

    def __init__(self):
        super().__init__()
        self.projector = nn.Linear(16, 16)

    def forward(self, x):
        return self.projector(x.where(x[:, :1] < 0.8, 1) if self.is_on else x)


@pytest.mark.parametrize("form", ["a scattered loader", "a list", "a sorted list"])
def test_the_samples_and_groups_that_were_hit(form):
    x, model = rows(1200), Clumping()
    hit, labels = x[:, 0] >= 0.8, torch.arange(1200) // 300
    data = {
        "a scattered loader": loader_of(x, batch_size=50),
        "a list": list(loader_of(x, batch_size=50)),
        "a sorted list": list(loader_of(x, labels, batch_size=50)),
    }
    monitor = RepresentationMonitor(
        model,
        held_out=data[form],
        max_samples=600,
        groups=lambda batch: (
            (batch[0][:, 0] >= 0.8) * 9 + (batch[0][:, 1] > 0) * (batch[0][:, 0] < 0.8)
        ),
        strict=True,
    )
    model.is_on = True
    monitor.check()
    found = monitor.diagnosis
    assert (len(found.samples), found.groups) == (20, ("9",))
    assert hit[list(found.samples)].all()


def test_a_healthy_run_has_none():
    monitor, _ = fit(Faulty(), trainer={"max_epochs": 8})
    assert (monitor.diagnosis, monitor.alerts) == (None, [])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stale", "mispaired"])
def test_a_diagnosis_leaves_training_as_it_is_and_keeps_a_devices_rules(fault):
    watched, alone = Faulty(fault), Faulty(fault)
    with StrictDevice().enforced():
        monitor, _ = fit(watched, stop_on_collapse=False, trainer={"max_epochs": 10})
    trainer_with(max_epochs=10).fit(alone, faults.training())
    assert monitor.diagnosis.causes
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_it_is_frozen_and_is_kept_by_a_checkpoint_and_the_log():
    monitor, _ = fit(Faulty("dead"), jsonl="log.jsonl")
    found, other = monitor.diagnosis, UniformityMonitor()
    other.load_state_dict(monitor.state_dict())
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.module = None
    assert found == other.diagnosis == pickle.loads(pickle.dumps(found))
    assert found == read_log(Path("log.jsonl")).diagnosis


def test_an_alert_leads_with_it_and_still_equals_its_replay():
    seen = []
    monitor = UniformityMonitor(
        held_out=held_out(), on_alert=lambda _: seen.append(monitor.diagnosis)
    )
    trainer_with(monitor, max_epochs=7).fit(Collapsing(), train_loader())
    replayed = rules.replay(monitor.history["projector"], baseline=monitor.baseline["projector"])
    assert monitor.alerts == replayed == [Alert(**a.to_dict()) for a in monitor.alerts]
    for alert, diagnosis, bare in zip(monitor.alerts, seen, replayed, strict=True):
        assert alert.message == f"{diagnosis} {bare.message}"
    assert seen[-1].module == "projector.1"


def test_a_long_stretch_between_checks_keeps_its_losses():
    monitor = UniformityMonitor(held_out=held_out(), max_samples=32, strict=True)
    data = loader_of(rows(1600), rows(1600), batch_size=4)
    model, losses = Model(), []
    model.on_train_batch_end = lambda outputs, *_: losses.append(outputs["loss"].item())
    trainer_with(monitor, max_epochs=1).fit(model, data)
    noted = monitor.state_dict()["training"]
    assert (noted["first_loss"], noted["highest_loss"]) == (sorted(losses[:3])[1], max(losses))


def test_held_out_pairs_are_not_a_view_and_itself_when_a_route_repeats_a_call():
    """The views are unrelated in training and held-out batches alike, so neither matches better."""
    torch.manual_seed(0)
    model = Learner(Run("simsiam"), 14)
    model.remove_unused_parts()
    optimiser, views = torch.optim.SGD(model.parameters(), 0.01), torch.randn(2, 256, 1, 14, 14)
    rules = [Threshold("spread", above=0)]
    with RepresentationMonitor(model, held_out=[tuple(views)], rules=rules, strict=True) as monitor:
        for _ in range(3):
            for _ in range(4):
                optimiser.zero_grad()
                model.loss(*torch.randn(2, 64, 1, 14, 14), "").backward()
                optimiser.step()
            monitor.check()
    assert "pairs" not in monitor.diagnosis.causes
