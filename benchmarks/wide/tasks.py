"""What a run starts from: a network, its samples, and how a view of one is made."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.finetune.data import nouns
from benchmarks.scratch.data import fashion
from benchmarks.wide.runs import Run

_HIDDEN, _VOCABULARY, _TRAINED_BLOCKS = 384, 1024, 3


@dataclass(frozen=True)
class Task:
    network: nn.Module
    samples: Callable[[Tensor], Any]
    """From indices to a batch. The first `held_out` are not trained on."""
    view: Callable[[Any, float], Any]
    """From a batch and the share of it to hide."""
    labels: Tensor
    held_out: int
    batch_size: int
    rate: float


def task_of(run: Run) -> Task:
    if run.start == "pixels":
        images, labels = fashion()
        pixels = torch.tensor(images[:5120]).flatten(1) / 255
        return _from_scratch(run, pixels, torch.tensor(labels[:5120]))
    _, definitions, topics = zip(*[n for n in nouns() if len(n[1].split()) >= 8], strict=True)
    if run.start == "words":
        return _from_scratch(run, _bags(definitions[:5120]), torch.tensor(topics[:5120]))
    return _continued(run, definitions[:896], torch.tensor(topics[:896]))


def _from_scratch(run: Run, features: Tensor, labels: Tensor) -> Task:
    def dense(before: int) -> list[nn.Module]:
        norm = nn.BatchNorm1d(_HIDDEN) if run.batchnorm else nn.Identity()
        return [nn.Linear(before, _HIDDEN), norm, nn.ReLU()]

    layers = *dense(features.shape[1]), *dense(_HIDDEN), nn.Linear(_HIDDEN, run.dim)
    return Task(nn.Sequential(*layers), features.__getitem__, F.dropout, labels, 1024, 256, 1e-3)


def _bags(texts: Sequence[str]) -> Tensor:
    """Each text's words, weighted by their inverse document frequency."""
    words = [set(re.findall("[a-z]+", text.lower())) for text in texts]
    counts = Counter(word for text in words for word in sorted(text))
    vocabulary = [word for word, _ in counts.most_common(_VOCABULARY)]
    present = torch.tensor([[word in text for word in vocabulary] for text in words]).float()
    return present * present.mean(0).log().neg()


def _continued(run: Run, texts: Sequence[str], labels: Tensor) -> Task:
    from benchmarks.finetune.encoders import load

    encoder = load(run.start)
    for block in encoder.model.encoder.layer[:-_TRAINED_BLOCKS]:
        block.requires_grad_(False)
    encoder.model.embeddings.requires_grad_(False)

    def samples(rows: Tensor) -> list[str]:
        return [" ".join(texts[row].split()[:10]) for row in rows]

    return Task(encoder, samples, _without_words, labels, 256, 32, 1e-4)


def _without_words(texts: Sequence[str], share: float) -> list[str]:
    return [
        " ".join(word for word in text.split() if torch.rand(()) >= share) or text for text in texts
    ]
