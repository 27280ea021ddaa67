"""WordNet's nouns and Fashion-MNIST, each split for training, the monitor and the task score."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import torch

from benchmarks.finetune.runs import TEXT, Run
from benchmarks.scratch.data import augment, fashion

WORDNET = Path("/usr/share/wordnet/data.noun")
MONITOR_ROWS, OUTCOME_ROWS = 256, 384

# WordNet's lexicographer files: act, attribute, communication, artifact, animal, plant, food, body.
_TOPICS = (4, 7, 10, 6, 5, 20, 13, 8)
_ANIMALS = 5
# The garments that look most alike come first, so that a task of few classes is not trivial.
_GARMENTS = (0, 6, 2, 4, 3, 1, 5, 7, 9, 8)
_SHOES = (5, 7, 9)


@dataclass(frozen=True)
class Samples:
    """Two views of each sample, and its class."""

    first: Any
    second: Any
    labels: torch.Tensor

    def __getitem__(self, rows: slice) -> "Samples":
        return Samples(self.first[rows], self.second[rows], self.labels[rows])


def splits(run: Run, training_rows: int) -> tuple[Samples, Samples, Samples]:
    """Return disjoint samples for training, for the monitor and for the task score."""
    held = MONITOR_ROWS + OUTCOME_ROWS
    samples = (_texts if run.encoder in TEXT else _images)(run, held + training_rows)
    return samples[held:], samples[:MONITOR_ROWS], samples[MONITOR_ROWS:held]


def _texts(run: Run, count: int) -> Samples:
    topics = _TOPICS[: run.classes] or ((_ANIMALS,) if run.narrow else range(3, 29))
    words, definitions, files = zip(*[n for n in nouns() if n[2] in topics][:count], strict=True)
    return Samples(definitions, words, torch.tensor([topics.index(file) for file in files]))


def _images(run: Run, count: int) -> Samples:
    garments = _GARMENTS[: run.classes] or (_SHOES if run.narrow else _GARMENTS)
    images, labels = fashion()
    rows = [row for row, label in enumerate(labels) if label in garments][:count]
    chosen = torch.tensor(images[rows]).unsqueeze(1) / 255
    return Samples(chosen, augment(chosen), torch.tensor([garments.index(labels[r]) for r in rows]))


@cache
def nouns() -> list[tuple[str, str, int]]:
    """Each noun's first word, definition and lexicographer file, shuffled."""
    if not WORDNET.exists():
        raise SystemExit(f"{WORDNET} is missing. Install Debian's wordnet-base.")
    found = {}
    for line in WORDNET.read_text().splitlines():
        if not line.startswith(" "):
            entry, _, gloss = line.partition(" | ")
            _, file, _, _, word, *_ = entry.split()
            found[word] = word.replace("_", " "), gloss.partition(";")[0].strip(), int(file)
    return Random(0).sample(list(found.values()), len(found))
