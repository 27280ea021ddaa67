"""Fine-tune all-MiniLM-L6-v2 on plants, gently and then hard. The second run forgets all else.

The pairs are WordNet's nouns and their definitions (Princeton University), from Debian's
wordnet-base. Give the path of another copy's data.noun as the argument.
"""

import random
import sys
from pathlib import Path

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from uniformity_monitor import TransformersMonitor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NOUNS = Path("/usr/share/wordnet/data.noun")
PLANTS = "20"
HELD_OUT, STEPS, BATCH = 384, 80, 32
GENTLE, HARD = 2e-5, 7e-4


def plants_and_the_rest(path: Path) -> tuple[Dataset, Dataset]:
    if not path.exists():
        raise SystemExit(f"{path} is missing. Install wordnet-base, or give WordNet's data.noun.")
    lines = [line.split(" | ") for line in path.read_text().splitlines() if line[0] != " "]
    random.Random(0).shuffle(lines)
    plants, rest = [], []
    for entry, gloss in lines:
        _, topic, _, _, word, *_ = entry.split()
        pair = {"anchor": word.replace("_", " "), "positive": gloss.split(";")[0]}
        (plants if topic == PLANTS else rest).append(pair)
    return Dataset.from_list(plants), Dataset.from_list(rest[:HELD_OUT])


def fine_tune(plants: Dataset, rest: Dataset, learning_rate: float) -> TransformersMonitor:
    model = SentenceTransformer(MODEL)
    model.max_seq_length = 20
    monitor = TransformersMonitor(every_n_steps=20)
    SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(
            f"runs/plants-{learning_rate}",
            learning_rate=learning_rate,
            max_steps=STEPS,
            warmup_steps=STEPS // 5,
            per_device_train_batch_size=BATCH,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        ),
        train_dataset=plants.select(range(HELD_OUT, len(plants))),
        eval_dataset={"plants": plants.select(range(HELD_OUT)), "general": rest},
        loss=MultipleNegativesRankingLoss(model),
        callbacks=[monitor],
    ).train()
    return monitor


if __name__ == "__main__":
    data = plants_and_the_rest(Path(*sys.argv[1:2] or [NOUNS]))
    for rate in (GENTLE, HARD):
        print(f"\n== MiniLM on plants, learning rate {rate} ==")
        fine_tune(*data, rate)
