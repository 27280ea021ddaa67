"""Fine-tunes of sentence models under their own Trainer, on WordNet's words and definitions."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

from benchmarks.causes.runs import TEXT_MODELS, Run
from benchmarks.detection.data import nouns
from uniformity_monitor import TransformersMonitor

_RATE, _HELD_OUT, _CHECK_EVERY = 5e-5, 192, 10


class Console(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self.run, self.fault = run, ""
        self.first_step = 2 * _CHECK_EVERY * run.is_late
        self.places: tuple[str, ...] = ()

    def spoil(self, rows: dict[str, list[str]]) -> dict[str, list[str]]:
        """The training set's transform."""
        if self.fault == "blank":
            return {name: [""] * len(texts) for name, texts in rows.items()}
        if self.fault == "mispaired":
            return {**rows, "positive": rows["positive"][1:] + rows["positive"][:1]}
        return rows

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step < self.first_step:
            return
        is_new, self.fault = not self.fault, self.run.fault
        for group in given["optimizer"].param_groups:
            if self.fault == "rate":
                group["lr"] = 40 * _RATE
            elif self.fault == "decay":
                group["weight_decay"] = 0.05 / _RATE
        if self.fault == "dead" and is_new:
            self._kill_units(given["model"])

    @torch.no_grad()
    def _kill_units(self, model: Any) -> None:
        """Those of every block's feed-forward layer."""
        paths = [path for path, _ in model.named_modules() if path.endswith("intermediate")]
        for path in paths:
            model.get_submodule(path).dense.bias.fill_(-1000)
        self.places = paths[0], f"{paths[0]}.dense", f"{paths[0]}.intermediate_act_fn"


class RankingLoss(MultipleNegativesRankingLoss):
    faults: Console

    def forward(self, features: Any, labels: Any) -> Any:
        if self.faults.fault != "no_guard":
            return super().forward(features, labels)
        first, second = (self.model(column)["sentence_embedding"] for column in features)
        return 1 - torch.cosine_similarity(first, second).mean()


def train(run: Run) -> tuple[TransformersMonitor, tuple[str, ...]]:
    model, faults = SentenceTransformer(TEXT_MODELS[run.model], device="cpu"), Console(run)
    model.max_seq_length = 16
    # Updating the whole vocabulary would take a third of each step.
    next(model.parameters()).requires_grad_(False)
    rows = [{"anchor": word, "positive": text} for word, text, _ in nouns()[:2000]]
    loss = RankingLoss(model)
    loss.faults = faults
    monitor = TransformersMonitor(every_n_steps=_CHECK_EVERY, stop_on_collapse=True, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            learning_rate=_RATE,
            lr_scheduler_type="constant",
            max_steps=faults.first_step + 6 * _CHECK_EVERY,
            per_device_train_batch_size=16,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        training = Dataset.from_list(rows[_HELD_OUT:]).with_transform(faults.spoil)
        held_out = Dataset.from_list(rows[:_HELD_OUT])
        callbacks = [faults, monitor]
        SentenceTransformerTrainer(
            model, arguments, training, held_out, loss, callbacks=callbacks
        ).train()
    return monitor, faults.places
