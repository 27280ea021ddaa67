"""Fine-tune all-MiniLM-L6-v2 at too high a learning rate. It blows up, and recovers by itself.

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
FOLDER, RATE, HELD_OUT = "runs/minilm", 2e-3, 256
NOUNS = Path("/usr/share/wordnet/data.noun")


def definitions(path: Path, count: int) -> Dataset:
    if not path.exists():
        raise SystemExit(f"{path} is missing. Install wordnet-base, or give WordNet's data.noun.")
    lines = [line.split(" | ") for line in path.read_text().splitlines() if line[0] != " "]
    nouns = {entry.split()[4].replace("_", " "): gloss.split(";")[0] for entry, gloss in lines}
    chosen = random.Random(0).sample(sorted(nouns.items()), count)
    return Dataset.from_list([{"anchor": word, "positive": text} for word, text in chosen])


def fine_tune(data: Dataset) -> TransformersMonitor:
    model = SentenceTransformer(MODEL)
    model.max_seq_length = 32
    monitor = TransformersMonitor(recover=True)
    SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(
            FOLDER,
            learning_rate=RATE,
            num_train_epochs=1,
            per_device_train_batch_size=16,
            report_to="tensorboard",
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        ),
        train_dataset=data.select(range(HELD_OUT, len(data))),
        eval_dataset=data.select(range(HELD_OUT)),
        loss=MultipleNegativesRankingLoss(model),
        callbacks=[monitor],
    ).train()
    return monitor


if __name__ == "__main__":
    monitor = fine_tune(definitions(Path(*sys.argv[1:2] or [NOUNS]), HELD_OUT + 2400))
    reports = [monitor.baseline["projector"], *monitor.history["projector"]]
    print("Retrieval by check:", *(f"{r.metrics['view_retrieval']:.3f}" for r in reports))
