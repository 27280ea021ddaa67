"""Small Hugging Face models, a vocabulary and texts, all made here."""

from random import Random

import transformers as hf

from tests.integration.test_transformers import bert

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(195))]

QUIET = {
    "output_dir": "out",
    "report_to": "none",
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
    "per_device_train_batch_size": 16,
    "max_steps": 4,
    "learning_rate": 1e-3,
}


def arguments(kind=hf.TrainingArguments, **options):
    return kind(**(QUIET | options))


def texts(count, seed=0):
    draw = Random(seed)
    return [" ".join(draw.choices(WORDS[5:], k=draw.randint(3, 12))) for _ in range(count)]


def reworded(sentences):
    return [" ".join(text.split()[1:]) for text in sentences]


def tokenizer():
    with open("vocab.txt", "w") as file:
        file.write("\n".join(WORDS))
    bert().config.save_pretrained(".")
    return hf.AutoTokenizer.from_pretrained(".")


def sentence_model():
    from sentence_transformers import SentenceTransformer

    hf.set_seed(0)
    bert().save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    return SentenceTransformer("bert", device="cpu")
