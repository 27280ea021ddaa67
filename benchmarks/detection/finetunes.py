"""Fine-tunes of pretrained encoders on WordNet's nouns and on Fashion-MNIST."""

import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from torch import Tensor, nn

from benchmarks.detection.data import GARMENTS, augment, fashion, nouns
from benchmarks.detection.pretrained import ImageEncoder, TextEncoder, tokenise
from benchmarks.detection.run import TEXT, Run
from benchmarks.detection.task import Task, batches

# Checks of as many rows as the other runs have would take several times as long as training.
_HELD_OUT_ROWS, _SCORED_ROWS, _BATCH_SIZE = 160, 384, 16
_RECALL_AT, _TOKENS_IN_A_WORD = 5, 6
# WordNet's lexicographer files: act, attribute, communication, artifact, animal, plant, food, body.
_TOPICS = (4, 7, 10, 6, 5, 20, 13, 8)
_ANIMALS, _SHOES = (5,), (5, 7, 9)


class Classifier(nn.Module):
    def __init__(self, encoder: TextEncoder | ImageEncoder, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.width, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.encoder(inputs))


def task(run: Run) -> Task:
    is_text, classifies = run.encoder in TEXT, run.method == "classifier"
    held = _HELD_OUT_ROWS + _SCORED_ROWS
    first, second, labels = (_texts if is_text else _images)(run, held + run.steps * _BATCH_SIZE)
    encoder = (TextEncoder if is_text else ImageEncoder)(run.encoder)
    model = Classifier(encoder, run.classes) if classifies else encoder

    def loss(step: int) -> Tensor:
        rows = slice(held + (step - 1) * _BATCH_SIZE, held + step * _BATCH_SIZE)
        fault = run.fault_at(step)
        shift = int(fault == "mispaired")
        if classifies:
            return F.cross_entropy(model(first[rows]), labels[rows].roll(shift))
        return _pair_loss(run, model(first[rows]), model(second[rows].roll(shift, 0)), fault)

    def unseen(inputs: Tensor) -> Tensor:
        rows = torch.cat([encoder(batch) for batch in inputs[_HELD_OUT_ROWS:held].split(64)])
        return F.normalize(rows).nan_to_num().double()

    def score() -> float:
        if is_text and not run.classes:
            return _recall(unseen(second), unseen(first))
        return _linear_probe(unseen(first), labels[_HELD_OUT_ROWS:held])

    columns = [first, *[second] * (not classifies), *[labels] * run.labels]
    return Task(model, batches(*(c[:_HELD_OUT_ROWS] for c in columns), size=32), loss, score)


def _texts(run: Run, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return definitions, their words and their topics."""
    topics = _TOPICS[: run.classes] or (_ANIMALS if run.narrow else range(3, 29))
    words, definitions, files = zip(*[n for n in nouns() if n[2] in topics][:count], strict=True)
    return (
        tokenise(run.encoder, definitions),
        tokenise(run.encoder, words, _TOKENS_IN_A_WORD),
        torch.tensor([topics.index(file) for file in files]),
    )


def _images(run: Run, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return images, an augmented view of each and their classes."""
    classes = GARMENTS[: run.classes] or (_SHOES if run.narrow else GARMENTS)
    images, labels = fashion()
    rows = [row for row, label in enumerate(labels) if label in classes][:count]
    chosen = torch.tensor(images[rows]).unsqueeze(1) / 255
    return chosen, augment(chosen), torch.tensor([classes.index(labels[row]) for row in rows])


def _pair_loss(run: Run, z: Tensor, z2: Tensor, fault: str) -> Tensor:
    if fault == "no_negatives":
        return 1 - F.cosine_similarity(z, z2).mean()
    if run.method == "batch_hard":
        distances = torch.cdist(z, z2)
        hardest = distances.masked_fill(torch.eye(len(z)).bool(), torch.inf).amin(1)
        return F.relu(0.5 + distances.diagonal() - hardest).mean()
    cosines = F.normalize(z) @ F.normalize(z2).T
    if run.method == "contrastive":
        return F.cross_entropy(cosines / run.temperature, torch.arange(len(z)))
    return F.relu(0.3 - cosines.diagonal() + cosines.roll(1, 1).diagonal()).mean()


def _recall(queries: Tensor, documents: Tensor) -> float:
    """The share of words whose definition is among the first five, above chance."""
    scores = queries @ documents.T
    found = (scores >= scores.diagonal().unsqueeze(1)).sum(1) <= _RECALL_AT
    return found.double().mean().item() - _RECALL_AT / len(queries)


def _linear_probe(rows: Tensor, labels: Tensor) -> float:
    """Cross-validated accuracy above chance. Rows are rescaled, so a narrow cone costs nothing."""
    centred = rows - rows.mean(0)
    scaled = centred / centred.norm(dim=1).mean().clamp_min(1e-12)
    accuracy = cross_val_score(RidgeClassifier(), scaled.numpy(), labels.numpy(), cv=4).mean()
    return float(accuracy) - labels.bincount().max().item() / len(labels)
