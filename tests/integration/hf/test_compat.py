"""Each private name of the Trainer that the monitor uses."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from datasets import Dataset
from transformers.trainer_utils import HPSearchBackend

from tests.integration.hf import tiny
from tests.integration.test_transformers import bert
from uniformity_monitor import TransformersMonitor
from uniformity_monitor._adapters.transformers import _compat

ROWS = [{"input_ids": [2, 7, 3], "label": 1, "note": 5}] * 4


@pytest.fixture
def trainer():
    return hf.Trainer(
        bert(hf.BertForSequenceClassification), tiny.arguments(max_steps=1), train_dataset=ROWS
    )


def test_the_calling_trainer_is_found(trainer):
    found = []

    class Asking(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            found.append(_compat.calling_trainer(state))

    trainer.add_callback(Asking)
    trainer.train()
    assert found == [trainer]
    with pytest.raises(ValueError, match="among the callbacks"):
        _compat.calling_trainer(trainer.state)


@pytest.mark.parametrize("data", [ROWS, Dataset.from_list(ROWS)], ids=["list", "dataset"])
def test_unused_columns_go(trainer, data):
    data, collator = _compat.without_unused_columns(trainer, data, hf.default_data_collator)
    assert collator([data[0]]).keys() == {"input_ids", "labels"}


def test_a_batch_is_moved(trainer, monkeypatch):
    monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
    assert _compat.to_device(trainer, {"x": [torch.ones(2)]})["x"][0].is_meta


def test_a_checkpoint_has_what_the_trainers_own_has(trainer):
    trainer.args.save_strategy = "epoch"
    trainer.train()
    _compat.save_weights(trainer, "ours")
    _compat.save_progress(trainer, "ours")
    assert {*os.listdir("ours"), "trainer_state.json"} == set(os.listdir("out/checkpoint-1"))


def test_a_sentence_model_is_read_back():
    (model := tiny.sentence_model()).save("saved")
    torch.testing.assert_close(
        _compat.sentence_model_like(model, "saved").state_dict(), model.state_dict()
    )


def test_the_folder_is_the_trainers_own_or_the_trials(trainer):
    assert _compat.output_folder(trainer) == "out"
    trainer.hp_search_backend = HPSearchBackend.OPTUNA
    trainer._trial = SimpleNamespace(number=3)
    assert _compat.output_folder(trainer) == os.path.join("out", "run-3")


def test_no_name_is_missing_from_the_installed_version(trainer):
    assert _compat.missing_names(trainer) == []


@pytest.mark.parametrize("name", _compat.PRIVATE_NAMES)
def test_without_a_private_name_there_is_a_warning_and_training_goes_on(name, monkeypatch):
    def hidden(self, attribute):
        """The Trainer itself still needs the name, so only the monitor is denied it."""
        caller = sys._getframe(1).f_globals["__name__"]
        if attribute == name and caller.startswith("uniformity_monitor"):
            raise AttributeError(attribute)
        return object.__getattribute__(self, attribute)

    monkeypatch.setattr(hf.Trainer, "__getattribute__", hidden)
    rows = Dataset.from_list([{"input_ids": [2, 5 + i, 3], "label": i % 2} for i in range(32)])
    monitor, model = TransformersMonitor(strict=True), bert(hf.BertForSequenceClassification)
    trainer = hf.Trainer(model, tiny.arguments(), None, rows, rows, callbacks=[monitor])
    with pytest.warns(RuntimeWarning, match=name) as caught:
        trainer.train()
    assert sum("uniformity_monitor:" in str(each.message) for each in caught) == 1
    assert monitor.history["projector"][-1].step == trainer.state.global_step == 4
