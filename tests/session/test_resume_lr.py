"""`resume_lr=` is the learning rate that the optimiser steps with, whatever sets the schedule."""

import csv
import math
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler as schedules

from tests.console import messages_in, printed
from tests.models import Model, X, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor

pytestmark = pytest.mark.filterwarnings("ignore:.*exists", "ignore:The epoch parameter")


class Noam(schedules.LRScheduler):
    """Its base learning rate is far above any that it gives."""

    def get_lr(self):
        step = self.last_epoch + 1
        return [base * min(step**-0.5, step * 12**-1.5) / 8 for base in self.base_lrs]


SCHEDULERS = {
    "none": lambda o: None,
    "warm-up": lambda o: schedules.LambdaLR(o, lambda step: min(step / 10, 1)),
    "past its peak": lambda o: schedules.CosineAnnealingLR(o, 20),
    "a factor above 1": lambda o: schedules.LambdaLR(o, lambda step: 1 + 2 * (step >= 12)),
    "a rise ahead": lambda o: schedules.MultiStepLR(o, [14], gamma=3),
    "one cycle": lambda o: schedules.OneCycleLR(
        o, [0.01, 0.001], 20, pct_start=0.6, cycle_momentum=False
    ),
    "cyclic": lambda o: schedules.CyclicLR(
        o, [0.001, 0.0001], [0.01, 0.001], 5, cycle_momentum=False
    ),
    "in sequence": lambda o: schedules.SequentialLR(
        o, [schedules.LambdaLR(o, lambda s: (s + 1) / 4), schedules.CosineAnnealingLR(o, 16)], [4]
    ),
    "a class of the user's": Noam,
}


class Metered(Model):
    """Each group has a weight whose gradient is 1, so SGD moves it by the learning rate."""

    def __init__(self, scheduler="none", rate=0.01, by_hand=None):
        super().__init__()
        self.meters = nn.ParameterList(torch.zeros((), dtype=torch.float64) for _ in range(2))
        self.scheduler, self.rate, self.by_hand = scheduler, rate, by_hand
        self.moves = {}

    def training_step(self, batch, batch_idx):
        self.before = [meter.item() for meter in self.meters]
        for group in self.trainer.optimizers[0].param_groups if self.by_hand else ():
            group["lr"] = self.by_hand(self.global_step, group["lr"])
        return self.loss(batch) + sum(self.meters).float()

    def on_train_batch_end(self, *_):
        moves = [a - b.item() for a, b in zip(self.before, self.meters, strict=True)]
        self.moves[self.global_step - 1] = moves
        self.log("flat", 1.0)

    def configure_optimizers(self):
        parts = zip((self.backbone, self.projector), self.meters, (1, 10), strict=True)
        groups = [{"params": [*p.parameters(), m], "lr": self.rate / n} for p, m, n in parts]
        optimiser = torch.optim.SGD(groups)
        if self.scheduler == "plateau":
            plateau = schedules.ReduceLROnPlateau(optimiser, factor=0.5, patience=0)
            return [optimiser], [{"scheduler": plateau, "monitor": "flat"}]
        scheduler = SCHEDULERS[self.scheduler](optimiser)
        return [optimiser], [{"scheduler": scheduler, "interval": "step"}] * bool(scheduler)


def steps_of(model, epochs, after=None, *others, logger=False, **settings):
    """Each step's learning rates, in a run of five epochs that is cut short after `epochs`."""

    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 4 * epochs - 1

    monitor = UniformityMonitor(held_out=X, strict=True, jsonl=False, **settings)
    callbacks = monitor, LambdaCallback(on_train_batch_start=stop), *others
    trainer = trainer_with(*callbacks, max_epochs=5, logger=logger, log_every_n_steps=1)
    trainer.fit(model, train_loader(), ckpt_path=after and f"after-{after}.ckpt")
    trainer.save_checkpoint(f"after-{epochs}.ckpt")
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks
    return model.moves


def firsts(moves):
    return [rates[0] for rates in moves.values()]


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_whole_schedule_is_scaled_once(scheduler):
    whole = steps_of(Metered(scheduler), 5, resume_lr=123)
    factor = 1e-4 / max(firsts(whole))
    steps_of(Metered(scheduler), 2)
    resumed = steps_of(Metered(scheduler), 3, 2, resume_lr=1e-4)
    resumed |= steps_of(Metered(scheduler), 4, 3, resume_lr=1e-4)
    resumed |= steps_of(Metered(scheduler), 5, 4)
    assert list(resumed) == list(range(8, 20))
    np.testing.assert_allclose(
        list(resumed.values()), factor * np.array([*whole.values()])[8:], 1e-5
    )


def warm_up_and_decay(step, _):
    return 0.05 * min((step + 1) / 12, math.cos((step - 11) / 8) if step > 11 else 1)


@pytest.mark.parametrize(
    ("by_hand", "expected"),
    [
        (lambda step, _: 0.05, [1] * 12),
        (lambda step, _: 5 if step == 12 else 0.05, [1] * 12),
        (lambda step, _: 0.5 if step < 8 else 0.005, [1] * 12),
        (lambda _, before: 0.9 * before, [0.9**step for step in range(12)]),
        (warm_up_and_decay, [1] * 4 + [math.cos(step / 8) for step in range(1, 9)]),
    ],
    ids=["constant", "a spike", "corrected since", "from the last value", "warm-up and decay"],
)
def test_a_schedule_by_hand_inside_the_closure(by_hand, expected):
    steps_of(Metered(by_hand=by_hand), 2)
    moves = steps_of(Metered(by_hand=by_hand), 5, 2, resume_lr=1e-3)
    assert firsts(moves) == pytest.approx([1e-3 * each for each in expected], rel=1e-5)


def test_a_plateau_is_neither_undone_by_a_second_resume_nor_taken_for_a_changed_rate(capsys):
    assert firsts(steps_of(Metered("plateau"), 2))[-1] == pytest.approx(0.01)
    assert firsts(steps_of(Metered("plateau"), 3, 2)) == pytest.approx([0.005] * 4)
    assert "is ignored" not in printed(capsys)
    assert firsts(steps_of(Metered("plateau"), 3, 2, resume_lr=4e-3)) == pytest.approx([4e-3] * 4)
    assert firsts(steps_of(Metered("plateau"), 4, 3, resume_lr=4e-3)) == pytest.approx([2e-3] * 4)


def test_the_logged_learning_rates_are_those_in_force(capsys):
    steps_of(Metered("past its peak"), 2)
    logger, reader = CSVLogger("logs"), LearningRateMonitor("step")
    moves = firsts(steps_of(Metered("past its peak"), 3, 2, reader, logger=logger, resume_lr=1e-3))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for key in ("lr-SGD/pg1", "learning_rate_in_force"):
        assert [float(row[key]) for row in rows if row[key]] == pytest.approx(moves, rel=1e-5)
    assert f"the learning rate is {moves[0]:.3g} now" in printed(capsys)


def test_two_monitors_scale_it_once():
    steps_of(Metered(), 2)
    other = UniformityMonitor("backbone", held_out=X, resume_lr=1e-3, jsonl=False)
    assert firsts(steps_of(Metered(), 3, 2, other, resume_lr=1e-3)) == pytest.approx([1e-3] * 4)


def test_an_optimiser_that_wraps_another_is_scaled_once():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self, closure):
            closure()
            self.inner.param_groups = self.param_groups
            self.inner.step()

    class Wrapped(Metered):
        def configure_optimizers(self):
            return Wrapper(super().configure_optimizers()[0][0])

    steps_of(Wrapped(), 2)
    assert firsts(steps_of(Wrapped(), 3, 2, resume_lr=1e-3)) == pytest.approx([1e-3] * 4)


@pytest.mark.parametrize("scheduler", ["none", "warm-up"])
def test_a_changed_rate_that_the_checkpoint_overrides_is_told(scheduler, capsys):
    steps_of(Metered(scheduler), 2)
    steps_of(Metered(scheduler), 3, 2)
    assert "learning rate" not in printed(capsys)
    steps_of(Metered(scheduler, rate=2e-4), 3, 2)
    first = messages_in(capsys)[0]
    assert first.startswith("The checkpoint has restored")
    assert "rate of 0.01, so your 0.0002 is ignored" in first


@pytest.mark.parametrize("value", [0, -1, "1e-4", True, float("nan")])
def test_a_resume_lr_that_is_no_rate_is_refused(value):
    with pytest.raises(ValueError, match="resume_lr="):
        UniformityMonitor(resume_lr=value)


def test_a_wrapper_that_sets_the_learning_rate_and_then_steps():
    class Setting(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self, closure):
            for group in self.inner.param_groups:
                group["lr"] = 0.01
            self.inner.step(closure)

    class Wrapped(Metered):
        def configure_optimizers(self):
            return Setting(super().configure_optimizers()[0][0])

    steps_of(Wrapped(), 2)
    assert firsts(steps_of(Wrapped(), 3, 2, resume_lr=1e-3)) == pytest.approx([1e-3] * 4)


def test_an_optimiser_that_is_replaced_during_the_fit():
    def replace(trainer, _):
        trainer.strategy.setup_optimizers(trainer)

    steps_of(Metered(), 2)
    moves = steps_of(Metered(), 4, 2, LambdaCallback(on_train_epoch_start=replace), resume_lr=1e-3)
    assert firsts(moves) == pytest.approx([1e-3] * 8)


class ByEpoch:
    """A scheduler in timm's style, which cannot be stepped without an argument."""

    def __init__(self, optimiser):
        self.optimizer = optimiser
        for group in optimiser.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def step(self, step):
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min((step + 1) / 10, 1)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.filterwarnings("ignore:The lr scheduler dict")
@pytest.mark.parametrize("takes_the_step", [False, True])
def test_a_warm_up_under_manual_optimisation(takes_the_step):
    class Manual(Metered):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.lr_schedulers().step(*[self.global_step] * takes_the_step)

        def configure_optimizers(self):
            (optimiser,), _ = super().configure_optimizers()
            make = (
                ByEpoch
                if takes_the_step
                else partial(schedules.LinearLR, start_factor=0.1, total_iters=9)
            )
            return [optimiser], [make(optimiser)]

    steps_of(Manual(), 1)
    expected = [1e-3 * min((step + 1) / 10, 1) for step in range(4, 12)]
    assert firsts(steps_of(Manual(), 3, 1, resume_lr=1e-3)) == pytest.approx(expected, rel=1e-5)
