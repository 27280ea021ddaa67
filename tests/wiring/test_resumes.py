"""After a resume, the modules whose weights are not the saved ones are named."""

import json

import pytest
import safetensors.torch
import torch

from tests.console import printed
from tests.wiring.runs import in_a_loop, in_lightning, miswired, model_of
from tests.wiring.sound_runs import Keyed, Module, descend
from tests.wiring.test_updates import byol, simclr
from uniformity_monitor import RepresentationMonitor, TransformersMonitor

LOST = "after the resume, the weights of {} are not the ones that were saved"


def without(state, prefix):
    return {key: value for key, value in state.items() if not key.startswith(prefix)}


def another_seed(model):
    torch.manual_seed(1)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()


def resumed(load, *, monitor_first=False):
    """Train BYOL, and take one more step in a new model that `load(model, weights)` fills."""
    old, new = (model_of(byol, "teacher", "predictor") for _ in range(2))
    state = in_a_loop(old, batches=16).state_dict()
    with RepresentationMonitor(new, held_out=new.held_out(), strict=True) as monitor:
        steps = [lambda: load(new, old.state_dict()), lambda: monitor.load_state_dict(state)]
        for step in reversed(steps) if monitor_first else steps:
            step()
        # As in many loops, the teacher is updated before the forward pass.
        new.after_step()
        descend(new.loss(next(iter(new.loader(1)))), torch.optim.Adam(new.trainable()))
    return monitor


@pytest.mark.parametrize("monitor_first", [False, True])
@pytest.mark.parametrize("seeded", [lambda model: None, another_seed])
def test_a_module_that_did_not_load_is_named(seeded, monitor_first):
    def load(model, weights):
        seeded(model)
        model.load_state_dict(without(weights, "encoder.backbone"), strict=False)

    monitor = resumed(load, monitor_first=monitor_first)
    (alert,) = miswired(monitor)
    assert LOST.format("`encoder.backbone`") in alert.message
    assert monitor.diagnosis.causes == ("resume",)


def test_a_teacher_that_is_copied_from_the_student_again_is_named():
    def load(model, weights):
        model.load_state_dict(weights)
        model.teacher.load_state_dict(model.encoder.state_dict())

    (alert,) = miswired(resumed(load))
    assert f"{LOST.format('`teacher`')}. They are a copy of another module's" in alert.message


@pytest.mark.parametrize("monitor_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_saved_weights_are_recognised_even_after_a_cast(dtype, monitor_first, capsys):
    def load(model, weights):
        another_seed(model)
        model.load_state_dict({key: value.to(dtype) for key, value in weights.items()})

    assert not miswired(resumed(load, monitor_first=monitor_first))
    assert "the weights are the saved ones" in printed(capsys)


def test_restore_may_put_older_weights_in(tmp_path):
    old, new, path = model_of(simclr), model_of(simclr), tmp_path / "healthy.pt"
    with RepresentationMonitor(old, held_out=old.held_out(), keep_healthy_checkpoint=path) as first:
        descend(old.loss(next(iter(old.loader(1)))), torch.optim.Adam(old.trainable()))
    with RepresentationMonitor(
        new, held_out=new.held_out(), keep_healthy_checkpoint=path
    ) as second:
        second.load_state_dict(first.state_dict())
        second.restore(new)
        descend(new.loss(next(iter(new.loader(1)))), torch.optim.Adam(new.trainable()))
    assert second.alerts == []


def test_a_fingerprint_is_small():
    model = model_of(simclr)
    stored = in_a_loop(model).state_dict()["fingerprints"]
    modules = [m for m in model.modules() if list(m.parameters(recurse=False))]
    assert len(stored["saved"]) == len(modules)
    assert len(json.dumps(stored)) < 150 * len(modules)


def test_in_lightning_and_the_alert_ends_with_a_sound_resume(tmp_path):
    class Careless(Module):
        strict_loading = False

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = without(checkpoint["state_dict"], "encoder.projector")

    path = tmp_path / "last.ckpt"
    in_lightning(model_of(simclr, kind=Module))[1].save_checkpoint(path)
    monitor, trainer = in_lightning(model_of(simclr, kind=Careless), epochs=2, resume=path)
    (alert,) = miswired(monitor)
    assert (alert.step, LOST.format("`encoder.projector`") in alert.message) == (3, True)

    trainer.save_checkpoint(path)
    monitor, _ = in_lightning(model_of(simclr, kind=Module), epochs=3, resume=path)
    assert [alert.severity for alert in miswired(monitor)] == ["warning", "recovered"]


def test_under_a_hugging_face_trainer_between_checks():
    import transformers as hf

    def train(resume=None):
        model = model_of(simclr, kind=Keyed)
        model._keys_to_ignore_on_save = None
        monitor = TransformersMonitor(held_out=model.dataset(64, seed=1), every_n_steps=2)
        options = {"report_to": "none", "use_cpu": True, "remove_unused_columns": False}
        arguments = hf.TrainingArguments("out", max_steps=4, save_steps=3, **options)
        hf.Trainer(model, arguments, train_dataset=model.dataset(64), callbacks=[monitor]).train(
            resume
        )
        return miswired(monitor)

    assert train() == train("out/checkpoint-3") == []
    path = "out/checkpoint-3/model.safetensors"
    safetensors.torch.save_file(
        without(safetensors.torch.load_file(path), "encoder.backbone"), path
    )
    (alert,) = train("out/checkpoint-3")
    assert LOST.format("`encoder.backbone`") in alert.message


def test_a_module_that_each_epoch_resets_is_not_named(tmp_path):
    class Resetting(Module):
        def on_train_epoch_start(self):
            self.teacher.load_state_dict(self.encoder.state_dict())
            self.predictor[0].reset_parameters()

    def run(**options):
        return in_lightning(model_of(byol, "teacher", "predictor", kind=Resetting), **options)

    run()[1].save_checkpoint(tmp_path / "last.ckpt")
    assert not miswired(run(epochs=2, resume=tmp_path / "last.ckpt")[0])
