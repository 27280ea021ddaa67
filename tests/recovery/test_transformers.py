"""Rollbacks inside one `train()` call of a Hugging Face Trainer."""

import pytest
import torch
import transformers as hf
from torch import nn

from tests.diagnose import faults
from tests.recovery.runs import assert_put_back, assert_same, quality, state_of
from uniformity_monitor import TransformersMonitor

FAULT_STEP = 50


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        parts = faults.Faulty()
        self.backbone, self.projector = parts.backbone, parts.projector
        self.criterion = parts.criterion

    def forward(self, first, second):
        views = (self.projector(self.backbone(view)) for view in (first, second))
        return {"loss": self.criterion(*views)}


def rows_of(loader):
    return [{"first": a, "second": b} for a, b in loader.dataset]


class Fault(hf.TrainerCallback):
    """Breaks the run, and notes the training state before each forward pass."""

    def __init__(self, kind):
        self.kind, self.states, self.step = kind, {}, 0

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        model.backbone.register_forward_pre_hook(self.spoil)

    def spoil(self, module, inputs):
        is_due = self.kind == "corrupt" and self.step == FAULT_STEP and module.training
        return (inputs[0] * torch.nan,) if is_due else None

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        self.step = state.global_step
        self.states[self.step] = self.state_of(model, optimizer)

    def state_of(self, model, optimiser):
        return state_of(model, optimiser)

    def factor(self, step):
        return 500 if self.kind == "rate" and step >= FAULT_STEP else 1


class Scheduled(hf.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        (fault,) = (each for each in self.callback_handler.callbacks if isinstance(each, Fault))
        self.lr_scheduler = self.lr_scheduler or torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer, lambda step: fault.factor(step)
        )
        return self.lr_scheduler


def train(*callbacks, path=None, **options):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    recipe = {"max_steps": 128, "logging_steps": 1}
    given = quiet | recipe | {"per_device_train_batch_size": 64, "output_dir": "out"} | options
    data = rows_of(faults.training()), rows_of(faults.held_out())
    arguments = hf.TrainingArguments(**given, learning_rate=faults.RATE, optim="adamw_torch")
    trainer = Scheduled(Contrastive(), arguments, None, *data, callbacks=[*callbacks])
    trainer.train(resume_from_checkpoint=path)
    return trainer


def recovering(**settings):
    return TransformersMonitor(**{"recover": True, "every_n_steps": 8, "strict": True} | settings)


@pytest.mark.parametrize("kind", ["rate", "corrupt"])
def test_one_call_of_train_recovers(kind):
    monitor, fault = recovering(), Fault(kind)
    trainer = train(monitor, fault)
    (recovery,) = monitor.recoveries
    assert_put_back(fault.states, recovery)
    assert (trainer.state.global_step, monitor.status) == (128, "healthy")
    assert (recovery.learning_rate is None) == (kind == "corrupt")
    assert trainer.state.log_history[-2]["learning_rate"] == pytest.approx(faults.RATE)
    assert quality(monitor) > 0.95 * monitor.history["projector"][5].metrics["view_retrieval"]


def test_a_run_that_never_needs_it_is_bit_identical():
    alone, watched = train(Fault(""), max_steps=24), train(recovering(), Fault(""), max_steps=24)
    assert_same(state_of(watched.model, watched.optimizer), state_of(alone.model, alone.optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rate", "corrupt"])
def test_the_last_checkpoint_and_the_model_hold_healthy_weights(kind):
    monitor, fault = recovering(), Fault(kind)
    trainer = train(monitor, fault, max_steps=55, save_strategy="steps", save_steps=500)
    assert_same(state_of(trainer.model)["weights"], fault.states[48]["weights"])
    saved = hf.modeling_utils.load_state_dict("out/checkpoint-55/model.safetensors")
    assert_same(saved, dict(trainer.model.state_dict()))
    assert monitor.status == "healthy"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["out/checkpoint-90", "out/healthy"])
def test_the_count_and_the_lowered_rate_survive_a_resume(path):
    first = recovering()
    train(first, Fault("rate"), max_steps=90, save_strategy="steps", save_steps=90)
    monitor = recovering()
    trainer = train(monitor, Fault("rate"), path=path)
    assert monitor.recoveries == first.recoveries != []
    assert trainer.state.log_history[-2]["learning_rate"] == pytest.approx(faults.RATE)
    assert monitor.status == "healthy"
