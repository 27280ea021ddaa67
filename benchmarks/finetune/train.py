"""Run one fine-tune. Each check has what a monitor would see, and a task score hidden from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from torch import Tensor, nn

from benchmarks.detection.store import Recording, with_weight_spike
from benchmarks.finetune.data import Samples, splits
from benchmarks.finetune.encoders import encode, load
from benchmarks.finetune.runs import CHECK_EVERY, STEPS, TEXT, Run
from uniformity_monitor import Report, analyze
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.token_sample import sample_tokens

BATCH_SIZE = 16
_SPIKE = 200
_RECALL_AT = 5


@dataclass(frozen=True)
class Check:
    step: int
    z: Tensor
    z2: Tensor | None
    labels: Tensor | None
    task_score: float
    """The score above chance."""
    tokens: Tensor
    """A few tokens from each of the first samples."""


def _analyze(check: Check) -> Report:
    return analyze(check.z, check.z2, labels=check.labels)


def record(run: Run, measure: Callable[[Check], Report] = _analyze) -> Recording:
    """Train the run, and return its reports and task scores, the pretrained encoder's first."""
    checks = list(_train(run))
    reports = [replace(measure(check), epoch=0, step=check.step) for check in checks]
    reports[0] = with_weight_spike(reports[0], load(run.encoder))
    return Recording({"projector": reports}, [check.task_score for check in checks])


def _train(run: Run) -> Iterator[Check]:
    torch.manual_seed(0)
    training, watched, unseen = splits(run, STEPS * BATCH_SIZE)
    encoder = load(run.encoder)
    first = _check(run, encoder, 0, watched, unseen)
    yield first
    classifier = nn.Linear(first.z.shape[1], max(run.classes, 1))
    weights = [p for p in [*encoder.parameters(), *classifier.parameters()] if p.requires_grad]
    optimiser = torch.optim.AdamW(weights, fused=True)
    for step in range(1, STEPS + 1):
        fault = run.fault if step > run.fault_step else ""
        rate = run.rate * min(step / max(run.warmup_steps, 1), 1)
        optimiser.param_groups[0]["lr"] = rate * (_SPIKE if fault == "rate_spike" else 1)
        batch = training[(step - 1) * BATCH_SIZE : step * BATCH_SIZE]
        optimiser.zero_grad()
        z = encode(encoder.train(), batch.first)
        if run.loss == "classify":
            F.cross_entropy(classifier(z), batch.labels).backward()
        else:
            z2 = encode(encoder, batch.second)
            _pair_loss(run, z, z2.roll(1, 0) if fault == "mispaired" else z2).backward()
        optimiser.step()
        if step % CHECK_EVERY == 0:
            yield _check(run, encoder, step, watched, unseen)


def _pair_loss(run: Run, z: Tensor, z2: Tensor) -> Tensor:
    cosines = F.normalize(z) @ F.normalize(z2).T
    if run.loss == "contrastive":
        return F.cross_entropy(cosines / run.temperature, torch.arange(len(z)))
    if run.loss == "positives":
        return 1 - cosines.diagonal().mean()
    if run.loss == "triplet":
        return F.relu(0.3 - cosines.diagonal() + cosines.roll(1, 1).diagonal()).mean()
    distances = torch.cdist(z, z2)
    hardest = distances.masked_fill(torch.eye(len(z)).bool(), torch.inf).amin(1)
    return F.relu(0.5 + distances.diagonal() - hardest).mean()


@torch.no_grad()
def _check(run: Run, encoder: nn.Module, step: int, watched: Samples, unseen: Samples) -> Check:
    encoder.eval()
    z2 = None if run.loss == "classify" else encode(encoder, watched.second)
    rows = F.normalize(encode(encoder, unseen.first)).nan_to_num()
    if run.encoder in TEXT and not run.classes:
        task_score = _recall(F.normalize(encode(encoder, unseen.second)).nan_to_num(), rows)
    else:
        task_score = _linear_probe(rows, unseen.labels)
    labels = watched.labels if run.classes else None
    output, view = encoder.unpooled(watched.first[:64])
    tokens = sample_tokens(output, Layer("tokens", ""), None, view, slice(None))
    return Check(step, encode(encoder, watched.first), z2, labels, task_score, tokens)


def _recall(queries: Tensor, documents: Tensor) -> float:
    """The share of words whose definition is among the first five."""
    scores = queries.double() @ documents.double().T
    found = (scores >= scores.diagonal().unsqueeze(1)).sum(1) <= _RECALL_AT
    return found.double().mean().item() - _RECALL_AT / len(queries)


def _linear_probe(rows: Tensor, labels: Tensor) -> float:
    """Cross-validated accuracy. The rows are rescaled, so a narrow cone costs nothing."""
    centred = rows.double() - rows.double().mean(0)
    scaled = centred / centred.norm(dim=1).mean().clamp_min(1e-12)
    accuracy = cross_val_score(RidgeClassifier(), scaled.numpy(), labels.numpy(), cv=4).mean()
    return float(accuracy) - labels.bincount().max().item() / len(labels)
