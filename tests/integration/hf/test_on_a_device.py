"""Hugging Face Trainers under a GPU's rules."""

import torch
import transformers as hf
from sentence_transformers import losses

from benchmarks.gpu import counts, fits
from benchmarks.gpu.strict import StrictDevice
from tests.integration.hf import tiny
from tests.integration.hf.test_sentences import assert_encodes, pairs, trainer_of
from uniformity_monitor import TransformersMonitor


class Counting(hf.TrainerCallback):
    def __init__(self, strict):
        self.strict, self.steps = strict, []

    def on_step_begin(self, *_, model, **__):
        self.steps.append(self.strict.count(model))

    def on_log(self, *_, logs, **__):
        # The fit's end reads the weights once, which is no part of a check.
        if "train_runtime" in logs:
            self.strict.count()


def test_a_check_of_texts_and_the_steps_between():
    texts = tiny.texts(counts.ROWS, 5)
    held_out = pairs(texts, tiny.reworded(texts))

    def model():
        """With a real vocabulary's size. Without it, BERT's two small buffers are a tenth of it."""
        made = tiny.sentence_model()
        made[0].auto_model.resize_token_embeddings(30522, mean_resizing=False)
        return made

    def last_check(size):
        made = model()
        monitor = TransformersMonitor(held_out=held_out, max_samples=len(texts), every_n_steps=2)
        sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": size}
        with StrictDevice().enforced() as strict:
            trainer = trainer_of(monitor, made, before=[counting := Counting(strict)], **sizes)
            trainer.train()
        between, checking = counting.steps[2:]
        assert between.operations.total() == between.waits.total() == 0
        assert monitor.history["projector"][-1].n_samples == counts.ROWS
        return counts.ROWS // size, checking

    cost = counts.Cost.between(last_check(256), last_check(8), counts.size_of(model()))
    assert cost.is_within_limits(), cost


def test_texts_that_are_longer_than_the_model_is_wide():
    try:
        with StrictDevice().enforced():
            assert "bit-identical" in fits.long_texts(torch.device("cpu"))
    finally:
        torch.use_deterministic_algorithms(False)


def test_under_a_cached_loss_no_pass_is_larger_than_the_trainers_own():
    model, monitor, sizes = tiny.sentence_model(), TransformersMonitor(strict=True), []
    model[0].auto_model.embeddings.register_forward_hook(lambda _, __, h: sizes.append(len(h)))
    trainer_of(
        monitor,
        model,
        lambda m: losses.CachedMultipleNegativesRankingLoss(m, mini_batch_size=4),
        test=pairs(),
        per_device_train_batch_size=64,
        per_device_eval_batch_size=6,
    ).train()
    assert (max(sizes), monitor.verified) == (6, {"projector": True})
    assert_encodes(monitor.history["projector"][-1], model)


def test_long_texts_stay_on_one_device_where_there_are_two(monkeypatch):
    wrapped = []
    monkeypatch.setattr(hf.TrainingArguments, "n_gpu", property(lambda _: 2))
    monkeypatch.setattr(torch.nn.DataParallel, "forward", lambda *_, **__: wrapped.append(True))
    assert fits.long_texts(torch.device("cpu")).startswith("bit-identical")
    assert not wrapped
