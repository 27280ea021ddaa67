"""The monitor's loaders beside those of a Hugging Face Trainer."""

import itertools
import multiprocessing

import pytest
import torch
from torch.utils.data import IterableDataset

from tests.embed.runs import outcome_of, reports_of, seed_all

hf = pytest.importorskip("transformers")

IDS = torch.randint(1, 50, (32, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": index % 2} for index, ids in enumerate(IDS)]


def trained(data, *callbacks, collator=None, **options):
    seed_all()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = hf.TrainingArguments("out", max_steps=3, **quiet, **options)
    hf.Trainer(model, args, collator, data, callbacks=list(callbacks)).train()
    return outcome_of(model)


def new_monitor():
    from uniformity_monitor import TransformersMonitor

    return TransformersMonitor(max_samples=32, strict=True)


@pytest.fixture
def _spawning_by_default():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.skipif(
    not hasattr(hf.TrainingArguments, "dataloader_multiprocessing_context"),
    reason="this version of transformers has no such argument",
)
@pytest.mark.usefixtures("_spawning_by_default")
def test_workers_are_started_as_the_trainers_are():
    options = {
        # A spawned worker could not be sent this function.
        "collator": lambda rows: hf.default_data_collator(rows),
        "dataloader_num_workers": 1,
        "dataloader_multiprocessing_context": "fork",
    }
    data, monitor = torch.utils.data.Subset(ROWS, range(32)), new_monitor()
    assert trained(data, monitor, **options) == trained(data, **options)
    assert reports_of(monitor)[-1].n_samples == 32


class Endless(IterableDataset):
    def __init__(self):
        self.rows = (ROWS[index % 32] for index in itertools.count())

    def __iter__(self):
        return self.rows


def test_a_training_stream_that_holds_a_generator_is_not_advanced():
    monitor = new_monitor()
    assert trained(Endless(), monitor) == trained(Endless())
    assert reports_of(monitor)[-1].n_samples == 32
