"""What a rollback puts back and changes, under a real Lightning Trainer."""

import math
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision

from tests.diagnose import faults
from tests.diagnose.faults import EPOCH, RATE, STEPS, Faulty, fit
from tests.models import assert_measured, trainer_with
from tests.recovery.runs import (
    LAST_HEALTHY,
    WithATeacher,
    Witness,
    assert_put_back,
    assert_same,
    quality,
    recovered,
    state_of,
)
from uniformity_monitor import UniformityMonitor
from uniformity_monitor.rules import Threshold, default_rules


@pytest.fixture(scope="module")
def twin():
    return quality(fit(Faulty(), jsonl=False)[0])


class Stepped(Faulty):
    """Notes the settings that each step really uses."""

    def configure_optimizers(self):
        return self.noting(self.parameters())

    def noting(self, weights):
        self.used = used = []

        class Noting(torch.optim.AdamW):
            def step(self, closure):
                loss = closure()
                rates = [group["lr"] for group in self.param_groups]
                used.append(dict(self.param_groups[0], params=None, rates=rates))
                super().step()
                return loss

        return Noting(weights, self.rate)


def test_a_rate_that_was_too_high_is_lowered_and_the_run_ends_well(twin):
    model, heard = Stepped("rate"), []
    monitor, trainer = recovered(model, on_alert=heard.append)
    (recovery,) = monitor.recoveries
    assert (recovery.cause, recovery.to_step) == ("learning_rate", LAST_HEALTHY)
    assert recovery.learning_rate <= RATE
    rates = [each["lr"] for each in model.used]
    assert rates[recovery.step - 1] == 1.0
    assert rates[recovery.step :] == pytest.approx([recovery.learning_rate] * (128 - recovery.step))
    assert (trainer.global_step, monitor.status, monitor.stop_reason) == (128, "healthy", None)
    assert heard[-1].severity == "recovered"
    assert quality(monitor) > 0.9 * twin


def test_a_weight_decay_that_was_too_high_is_lowered_and_the_rate_is_not():
    model = Stepped("decay")
    monitor, _ = recovered(model)
    (recovery,) = monitor.recoveries
    assert (recovery.cause, recovery.learning_rate) == ("weight_decay", None)
    assert (model.used[-1]["weight_decay"], model.used[-1]["lr"]) == pytest.approx((0.01, RATE))
    assert monitor.status == "healthy"


def test_after_one_bad_batch_nothing_is_changed_and_no_check_is_awaited():
    model = Stepped("corrupt")
    monitor, _ = recovered(model, every_n_epochs=3)
    (recovery,) = monitor.recoveries
    assert (recovery.cause, recovery.learning_rate) == ("inputs", None)
    assert 50 < recovery.step <= 50 + 9
    assert {each["lr"] for each in model.used} == {RATE}
    assert monitor.status == "healthy"


def test_one_bad_batch_undoes_no_more_than_the_steps_since_the_last_check():
    always = Threshold("effective_rank", above=0, patience=99)
    witness = Witness()
    monitor, _ = recovered(Faulty("corrupt"), witness, rules=[*default_rules(), always])
    assert monitor.recoveries[0].to_step == LAST_HEALTHY
    assert_put_back(witness.states, monitor.recoveries[0])
    assert (monitor.status, torch.load(monitor.healthy_checkpoint)["global_step"]) == ("warning", 0)


def test_weights_that_were_trained_at_a_far_too_high_rate_are_not_kept():
    class WarmedUp(Faulty):
        def on_train_batch_start(self, batch, batch_idx):
            rate = self.global_step / 8 if self.global_step < 20 else 1e30
            self.trainer.optimizers[0].param_groups[0]["lr"] = rate

    witness = Witness()
    monitor, _ = recovered(WarmedUp(), witness)
    (recovery,) = monitor.recoveries
    assert (recovery.cause, recovery.to_step) == ("learning_rate", 0)
    assert_put_back(witness.states, recovery)
    assert quality(monitor) > monitor.baseline["projector"].metrics["view_retrieval"]


def test_a_collapse_of_another_cause_is_tried_at_a_lower_rate():
    monitor, _ = recovered(Faulty("dead"))
    assert monitor.recoveries[0].learning_rate < RATE
    assert monitor.status == "healthy"


@pytest.mark.parametrize(("fault", "cause"), [("negatives", "loss"), ("mispaired", "pairs")])
def test_a_fault_of_the_code_is_stopped_with_what_to_fix(fault, cause):
    monitor, trainer = recovered(Faulty(fault), trainer={"max_epochs": 30})
    assert (monitor.recoveries, monitor.diagnosis.causes[0]) == ([], cause)
    assert "There is no rollback" in monitor.stop_reason
    assert monitor.diagnosis.remedy in monitor.stop_reason
    assert trainer.current_epoch < 30


class DiesInEveryEpoch(Faulty):
    def begin_epoch(self, epoch, optimiser):
        super().begin_epoch(min(epoch, EPOCH), optimiser)


def test_the_run_is_stopped_when_the_attempts_are_used_up():
    monitor, trainer = recovered(DiesInEveryEpoch("dead"), recover=2, trainer={"max_epochs": 40})
    first, second = monitor.recoveries
    assert second.learning_rate < first.learning_rate
    assert (first.to_step, second.to_step) == (LAST_HEALTHY, LAST_HEALTHY)
    assert "recover=2" in monitor.stop_reason
    assert (monitor.status, trainer.current_epoch < 40) == ("collapsed", True)
    assert monitor.healthy_checkpoint in monitor.stop_reason


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rate", "corrupt"])
def test_teachers_queues_averages_and_the_scaler_are_put_back(fault):
    averaging = WeightAveraging()
    scaler = torch.amp.GradScaler("cpu", growth_interval=5, init_scale=4)

    def more(trainer):
        return {
            "centre": trainer.lightning_module.centre,
            "average": dict(averaging._average_model.state_dict()),
            "scaler": scaler.state_dict(),
        }

    # A scaler would skip the bad batch.
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if fault == "rate" else None
    witness = Witness(more)
    monitor, _ = recovered(WithATeacher(fault), averaging, witness, trainer={"plugins": plugins})
    assert_put_back(witness.states, monitor.recoveries[0])
    assert monitor.status == "healthy"


@pytest.mark.parametrize("fault", ["rate", "corrupt", "dead"])
def test_a_run_that_breaks_in_its_last_epoch_ends_with_the_healthy_weights(fault):
    model, healthy = Faulty(fault), Faulty()
    trainer_with(max_epochs=EPOCH).fit(healthy, faults.training())
    monitor, _ = recovered(model, trainer={"max_epochs": EPOCH + 1})
    assert_same(state_of(model), state_of(healthy))
    assert (monitor.status, monitor.stop_reason, len(monitor.recoveries)) == ("healthy", None, 1)
    x, x2 = faults.held_out().dataset.tensors
    last = monitor.history["projector"][-1].metrics
    assert_measured(
        last, model, lambda x: model.projector(model.backbone(x)), x, x2, tolerance=1e-3
    )


class Validated(Faulty):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch, 0))


@pytest.mark.parametrize("epochs", [EPOCH + 1, 16])
def test_a_check_in_the_validation_loop_rolls_back_too(epochs):
    model, witness = Validated("rate"), Witness()
    monitor = UniformityMonitor(recover=True, strict=True)
    trainer = trainer_with(monitor, WeightAveraging(), witness, max_epochs=epochs)
    trainer.fit(model, faults.training(), faults.held_out())
    if epochs == 16:
        assert_put_back(witness.states, monitor.recoveries[0])
    assert monitor.status == "healthy"


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 3}, {"min_epochs": 16}])
def test_other_trainers_are_rolled_back_between_steps(options):
    witness = Witness()
    monitor, _ = recovered(Faulty("rate"), witness, trainer=options)
    assert_put_back(witness.states, monitor.recoveries[0])
    assert monitor.status == "healthy"


class Late(Validated):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.fault == "late" and self.trainer.training and self.global_step == 53:
            batch[0][3, 5] = torch.nan
        return batch


@pytest.mark.parametrize("in_validation", [False, True])
@pytest.mark.parametrize("fault", ["late", "rate"])
def test_early_stopping_does_not_end_the_fit_for_weights_that_were_undone(fault, in_validation):
    early = EarlyStopping("val_loss", patience=1, check_on_train_epoch_end=not in_validation)
    monitor = UniformityMonitor(held_out=faults.held_out(), recover=True, strict=True)
    trainer = trainer_with(monitor, early, max_epochs=EPOCH + 2)
    trainer.fit(Late(fault), faults.training(), faults.training())
    assert (len(monitor.recoveries), trainer.global_step) == (1, (EPOCH + 2) * STEPS)


def test_no_checkpoint_holds_non_finite_weights():
    saver = ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1)
    recovered(Faulty("corrupt"), saver, trainer={"max_epochs": 8, "enable_checkpointing": True})
    saved = [torch.load(path)["state_dict"] for path in Path("saved").glob("epoch*")]
    assert len(saved) == 64 // 3
    assert all(weight.isfinite().all() for each in saved for weight in each.values())


def test_a_run_that_resumes_with_non_finite_weights_is_rolled_back_at_once():
    options = {"max_epochs": 9, "max_steps": 52}
    _, trainer = fit(Faulty("corrupt"), keep_healthy_checkpoint=True, trainer=options)
    trainer.save_checkpoint("last.ckpt")
    monitor, _ = recovered(Faulty(), path="last.ckpt", every_n_epochs=4)
    (recovery,) = monitor.recoveries
    assert (recovery.step <= 52 + 8, recovery.learning_rate) == (True, None)
    assert monitor.status == "healthy"


class WithAProbe(Stepped):
    def __init__(self, fault):
        super().__init__(fault)
        self.probe = torch.nn.Linear(64, 1)

    def training_step(self, batch, batch_idx):
        probed = self.probe(self.backbone(batch[0]).detach().tanh())
        return super().training_step(batch, batch_idx) + probed.square().mean()

    def configure_optimizers(self):
        own = [*self.backbone.parameters(), *self.projector.parameters()]
        groups = [{"params": own}, {"params": self.probe.parameters(), "lr": 0.1}]
        return self.noting(groups)


def test_a_group_whose_learning_rate_did_not_jump_keeps_it():
    model = WithAProbe("rate")
    monitor, _ = recovered(model)
    (recovery,) = monitor.recoveries
    assert (recovery.to_step, recovery.param_groups) == (LAST_HEALTHY, (0,))
    assert model.used[-1]["rates"] == pytest.approx([RATE, 0.1])
    assert monitor.status == "healthy"


class Noisy(WithATeacher):
    def loss(self, batch, epoch):
        return super().loss([view + 0.01 * torch.randn_like(view) for view in batch], epoch)


def test_a_run_that_never_needs_it_is_bit_identical():
    alone, watched = Noisy(), Noisy()
    torch.manual_seed(1)
    plain = trainer_with(max_epochs=8)
    plain.fit(alone, faults.training())
    state = torch.get_rng_state()
    torch.manual_seed(1)
    monitor, trainer = recovered(watched, trainer={"max_epochs": 8})
    assert_same(state_of(watched, *trainer.optimizers), state_of(alone, *plain.optimizers))
    assert_same(torch.get_rng_state(), state)
    assert monitor.recoveries == []


class Scheduled(Stepped):
    def configure_optimizers(self):
        optimiser = super().configure_optimizers()
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 16 * STEPS)
        return [optimiser], [{"scheduler": cosine, "interval": "step"}]


def test_a_schedule_keeps_its_shape_below_the_new_limit():
    model = Scheduled("dead")
    monitor, _ = recovered(model)
    recovery, rates = monitor.recoveries[-1], [each["lr"] for each in model.used]
    assert all(a > b for a, b in pairwise(rates[recovery.step :]))
    shape = [1 + math.cos(math.pi * step / 128) for step in range(recovery.step, 128)]
    ratios = [rate / each for rate, each in zip(rates[recovery.step :], shape, strict=True)]
    assert ratios == pytest.approx([ratios[0]] * len(ratios))
    assert rates[recovery.step] <= recovery.learning_rate < RATE
    assert monitor.status == "healthy"


class Preempted(Exception):
    pass


class Killed(Stepped):
    """Is killed in the first step after a rollback, before any checkpoint of its own."""

    def on_before_backward(self, loss):
        if self.trainer.callbacks[0].recoveries:
            raise Preempted


@pytest.mark.parametrize("fault", ["rate", "decay"])
def test_the_count_and_the_lowered_setting_survive_a_preemption(fault):
    with pytest.raises(Preempted):
        recovered(Killed(fault))
    model = Stepped(fault)
    monitor, trainer = recovered(model, path="healthy.ckpt")
    (recovery,) = monitor.recoveries
    assert len(model.used) == 128 - recovery.step
    assert max(each["lr"] for each in model.used) <= RATE * 1.0001
    assert max(each["weight_decay"] for each in model.used) <= 0.0101
    assert (monitor.status, trainer.global_step) == ("healthy", 128)


def test_a_run_that_resumes_in_trouble_goes_back_to_its_healthy_checkpoint():
    first, trainer = fit(Faulty("rate"), keep_healthy_checkpoint=True, trainer={"max_epochs": 7})
    trainer.save_checkpoint("last.ckpt")
    healthy, witness = torch.load(first.healthy_checkpoint)["state_dict"], Witness()
    monitor, _ = recovered(Faulty("rate"), witness, path="last.ckpt")
    (recovery,) = monitor.recoveries
    assert recovery.to_step == LAST_HEALTHY
    assert_same(witness.states[recovery.step]["weights"], list(healthy.values()))
    assert monitor.status == "healthy"


@pytest.mark.parametrize("value", [-1, 1.5, "yes"])
def test_a_wrong_value_is_refused(value):
    with pytest.raises(ValueError, match="recover"):
        UniformityMonitor(recover=value)


def test_a_second_monitor_that_may_stop_the_run_is_refused():
    other = UniformityMonitor("backbone", held_out=faults.held_out(), stop_on_collapse=True)
    trainer = trainer_with(UniformityMonitor(held_out=faults.held_out(), recover=True), other)
    with pytest.raises(ValueError, match="no other monitor"):
        trainer.fit(Faulty(), faults.training())
    assert trainer.global_step == 0
