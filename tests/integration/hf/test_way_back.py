"""The healthy checkpoint, `restore` and `resume_lr=` under Hugging Face Trainers."""

import copy
import os
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from datasets import Dataset
from huggingface_hub.utils import filter_repo_objects
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from tests.console import printed
from tests.integration.hf import tiny
from tests.integration.test_transformers import bert
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor, TransformersMonitor
from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._record.log import read_log
from uniformity_monitor.rules import Threshold

TEXTS = tiny.texts(96)
PAIRS = Dataset.from_dict({"anchor": TEXTS, "positive": tiny.reworded(TEXTS)})
ROWS = [{"input_ids": [2, 5 + i, 9 + i % 7, 3], "label": i % 3} for i in range(64)]


def keeping(**settings):
    options = {"every_n_steps": 2, "keep_healthy_checkpoint": True, "rules": [], "strict": True}
    return TransformersMonitor(**options | settings)


def classifier(monitor, model=None, *others, **arguments):
    hf.set_seed(0)
    model = model or bert(hf.BertForSequenceClassification, num_labels=3)
    args = tiny.arguments(**{"learning_rate": 1e-5} | arguments)
    return hf.Trainer(
        model, args, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[monitor, *others]
    )


def sentences(monitor, **arguments):
    model, args = (
        tiny.sentence_model(),
        tiny.arguments(SentenceTransformerTrainingArguments, **arguments),
    )
    loss = MultipleNegativesRankingLoss(model)
    return SentenceTransformerTrainer(model, args, PAIRS, PAIRS, loss, callbacks=[monitor])


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = bert(hf.BertForSequenceClassification, num_labels=3)

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)


def with_lora():
    inner = bert(hf.BertForSequenceClassification, num_labels=3)
    return peft.get_peft_model(inner, peft.LoraConfig(task_type="SEQ_CLS"))


def with_an_added_adapter():
    model = bert(hf.BertForSequenceClassification, num_labels=3)
    model.add_adapter(peft.LoraConfig(r=2))
    return model


def with_another_head():
    model = bert(hf.BertForSequenceClassification, num_labels=3)
    width = model.config.hidden_size
    model.classifier = torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.Linear(8, 3))
    return model


TRAINERS = {
    "an added adapter": lambda monitor: classifier(monitor, with_an_added_adapter()),
    "a head that its config lacks": lambda monitor: classifier(monitor, with_another_head()),
    "a classifier": classifier,
    "LoRA": lambda monitor: classifier(monitor, with_lora()),
    "a module": lambda monitor: classifier(monitor, Wrapper()),
    "a sentence model": lambda monitor: sentences(monitor, learning_rate=1e-5),
}


@pytest.mark.parametrize("kind", TRAINERS)
def test_restore(kind):
    trainer = TRAINERS[kind](monitor := keeping())
    trainer.train()
    model, kept = trainer.model, copy.deepcopy(trainer.model.state_dict())
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        weight.data.fill_(7)
    monitor.restore(model)
    torch.testing.assert_close(model.state_dict(), kept, rtol=0, atol=0)
    assert not Path(monitor.healthy_checkpoint, "training_args.bin").exists()
    # The Trainer's own file is not written a second time.
    own = torch.load(f"{monitor.healthy_checkpoint}/checked_weights.pt")
    assert own["is_partial"] or not own["tensors"]


def test_resume_lr_keeps_the_step_and_the_place_in_the_data(capsys):
    def run(path=None, until=10, rate=1e-5, **settings):
        class Noting(hf.TrainerCallback):
            def on_step_begin(self, args, state, control, optimizer=None, **_):
                step = optimizer.optimizer.register_step_pre_hook
                self.hook = step(
                    lambda own, *_: rates.update({state.global_step: own.param_groups[0]["lr"]})
                )
                control.should_training_stop = state.global_step + 1 == until

            def on_step_end(self, *_, **__):
                self.hook.remove()

        def hear(module, args, kwargs):
            if module.training:
                batches[trainer.state.global_step] = kwargs["input_ids"].tolist()

        rates, batches = {}, {}
        options = {"max_steps": 10, "warmup_steps": 3, "learning_rate": rate, "logging_steps": 1}
        trainer = classifier(keeping(**settings), None, Noting(), **options)
        trainer.model.register_forward_pre_hook(hear, with_kwargs=True)
        trainer.train(path)
        logged = {
            e["step"] - 1: e["learning_rate"] for e in trainer.state.log_history if "loss" in e
        }
        assert {step: logged[step] for step in rates} == pytest.approx(rates)
        return rates, batches

    rates, batches = run()
    shutil.rmtree("out")
    run(until=2)
    shutil.copytree("out/healthy", "early")
    once, twice = run("early", 6, resume_lr=1e-6), run("out/healthy", resume_lr=1e-6)
    assert once[0] | twice[0] == pytest.approx({s: r / 10 for s, r in rates.items() if s >= 2})
    assert once[1] | twice[1] == {step: batch for step, batch in batches.items() if step >= 2}
    assert "is ignored" not in printed(capsys)
    assert run("early", rate=3e-7)[0][3] == pytest.approx(1e-5)
    assert "rate of 1e-05, so your 3e-07 is ignored" in printed(capsys)


def test_a_failed_save_leaves_the_one_before(monkeypatch):
    save = _compat.save_progress

    def failing(trainer, folder):
        if trainer.state.global_step > 2:
            raise OSError("No space")
        save(trainer, folder)

    monkeypatch.setattr(_compat, "save_progress", failing)
    with pytest.warns(match="No space"):
        classifier(keeping(strict=False), max_steps=6).train()
    assert hf.TrainerState.load_from_json("out/healthy/trainer_state.json").global_step == 2
    assert Path("out/healthy/optimizer.pt").exists()
    assert sorted(path.name for path in Path("out").glob("*healthy*")) == ["_healthy", "healthy"]


def test_resume_lr_under_a_schedule_that_follows_a_metric():
    options = {"lr_scheduler_type": "greedy", "metric_for_best_model": "loss", "logging_steps": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-3}
    classifier(first := keeping(), **options).train()
    trainer = classifier(keeping(resume_lr=1e-5), max_steps=6, **options)
    trainer.train(first.healthy_checkpoint)
    logged = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged[-2:] == pytest.approx([1e-5] * 2)


def saved_step(folder):
    return hf.TrainerState.load_from_json(f"{folder}/trainer_state.json").global_step


@pytest.mark.parametrize("has_links", [True, False])
def test_a_script_that_is_run_again_leaves_the_earlier_weights(has_links, monkeypatch):
    if not has_links:
        monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=OSError))
    monitors, lead = [keeping(), keeping(), keeping()], "" if has_links else "_"
    classifier(monitors[0], max_steps=6).train()
    classifier(monitors[1], max_steps=2, save_strategy="steps", save_steps=2).train()
    classifier(monitors[2], max_steps=4).train(resume_from_checkpoint=True)
    first, second = (os.path.abspath(f"out/{lead}healthy{version}") for version in ("", "-v1"))
    assert [monitor.healthy_checkpoint for monitor in monitors] == [first, None, second]
    assert (saved_step(first), saved_step(second)) == (6, 4)
    assert len(list(Path("out").glob("*healthy*"))) == 2 + 2 * has_links


def test_no_link_is_replaced_as_windows_cannot_do_that(monkeypatch):
    def replace(source, destination):
        if os.path.isdir(destination):
            raise PermissionError(destination)
        os.rename(source, destination)

    monkeypatch.setattr(os, "replace", replace)
    classifier(keeping()).train()
    assert saved_step("out/healthy") == 4


def test_the_layout_of_state_version_3_is_restored_and_continued():
    classifier(keeping()).train()
    os.rename("out/_healthy", "out/_healthy-b")
    for path in ("out/healthy", "out/_healthy-b/checked_weights.pt"):
        os.remove(path)
    os.symlink("_healthy-b", "out/healthy")
    kept = hf.BertForSequenceClassification.from_pretrained("out/healthy").state_dict()
    trainer = classifier(monitor := keeping(keep_healthy_checkpoint=False), max_steps=6)
    trainer.train("out/healthy")
    monitor.restore(trainer.model)
    torch.testing.assert_close(trainer.model.state_dict(), kept, rtol=0, atol=0)
    classifier(keeping(), max_steps=6).train("out/healthy")
    assert (saved_step("out/healthy"), os.readlink("out/healthy")) == (6, "_healthy-b")


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("is_set", [True, False], ids=["push_to_hub=True", "a call"])
def test_nothing_of_the_monitors_is_pushed_to_the_hub(is_set, has_links, monkeypatch):
    def pushed(callback):
        def upload(*_, folder_path, ignore_patterns, **__):
            paths = filter(Path.is_file, Path(folder_path).glob("**/*"))
            files = [path.relative_to(folder_path).as_posix() for path in paths]
            sent.update(filter_repo_objects(files, ignore_patterns=ignore_patterns))
            return mock.Mock()

        sent = set()
        shutil.rmtree("out", ignore_errors=True)
        created = mock.Mock(return_value=mock.Mock(repo_id="user/model"))
        with mock.patch.multiple(
            "huggingface_hub.HfApi", create_repo=created, upload_folder=upload
        ):
            trainer = classifier(callback, push_to_hub=is_set, save_strategy="steps", save_steps=2)
            trainer.train()
            trainer.push_to_hub()
        return sent

    if not has_links:
        monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=OSError))
    assert pushed(hf.TrainerCallback()) == pushed(monitor := keeping()) != set()
    assert Path(monitor.healthy_checkpoint, "optimizer.pt").exists()
    assert read_log(Path("out/_uniformity_monitor.jsonl")).history == monitor.history


def test_a_sound_loss_is_not_blamed_for_falling():
    late = Threshold("spread", above=0, warmup=5)
    monitor = TransformersMonitor(every_n_steps=6, rules=[late], strict=True)
    sentences(monitor, max_steps=42).train()
    assert "loss" not in monitor.diagnosis.causes
    assert set(monitor.diagnosis.samples) < set(range(len(PAIRS)))


@pytest.mark.parametrize("form", ["pairs", "a table"])
def test_a_plain_loop_takes_texts_for_a_sentence_model(form):
    model = tiny.sentence_model()
    held_out = PAIRS if form == "a table" else list(zip(*PAIRS[:].values(), strict=True))
    monitor = RepresentationMonitor(model, held_out=held_out, strict=True)
    features = [model.preprocess(list(PAIRS[column])[:16]) for column in PAIRS.column_names]
    MultipleNegativesRankingLoss(model)(features, None).backward()
    a, b = (model.encode(list(PAIRS[c]), convert_to_tensor=True) for c in PAIRS.column_names)
    assert_matches(monitor.check()["projector"].metrics, a, (a, b), tolerance=1e-4, relative=1e-4)
    assert set(monitor.verified.values()) == {True}
