"""Fine-tune all-MiniLM-L6-v2 at too high a rate. It is stopped, and resumed at a lower one.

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
FOLDER, RATE = "runs/minilm", 2e-3
NOUNS = Path("/usr/share/wordnet/data.noun")


def definitions(path: Path, count: int) -> Dataset:
    if not path.exists():
        raise SystemExit(f"{path} is missing. Install wordnet-base, or give WordNet's data.noun.")
    lines = [line.split(" | ") for line in path.read_text().splitlines() if line[0] != " "]
    nouns = {entry.split()[4].replace("_", " "): gloss.split(";")[0] for entry, gloss in lines}
    chosen = random.Random(0).sample(sorted(nouns.items()), count)
    return Dataset.from_list([{"anchor": word, "positive": text} for word, text in chosen])


def fine_tune(
    data: Dataset, checkpoint: str | None = None, resume_lr: float | None = None
) -> TransformersMonitor:
    model = SentenceTransformer(MODEL)
    model.max_seq_length = 32
    monitor = TransformersMonitor(
        stop_on_collapse=True, keep_healthy_checkpoint=True, resume_lr=resume_lr
    )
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
        train_dataset=data.select(range(256, len(data))),
        eval_dataset=data.select(range(256)),
        loss=MultipleNegativesRankingLoss(model),
        callbacks=[monitor],
    ).train(resume_from_checkpoint=checkpoint)
    reports = [monitor.baseline["projector"], *monitor.history["projector"]]
    print("Retrieval by check:", *(f"{r.metrics['view_retrieval']:.3f}" for r in reports))
    print("The monitor stopped this run." if monitor.stop_reason else "It ran to its end.")
    return monitor


if __name__ == "__main__":
    pairs = definitions(Path(*sys.argv[1:2] or [NOUNS]), 256 + 1600)
    print(f"\n== MiniLM, learning rate {RATE} ==")
    stopped = fine_tune(pairs)
    diagnosis = stopped.diagnosis
    if diagnosis and diagnosis.safe_rate:
        print(f"\n== Resumed from its healthy checkpoint at {diagnosis.safe_rate} ==")
        fine_tune(pairs, stopped.healthy_checkpoint, resume_lr=diagnosis.safe_rate)
