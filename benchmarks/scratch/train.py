"""Train one run to its end, and measure its projector and backbone on held-out images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.detection.store import Recording
from benchmarks.scratch.data import BATCH_SIZE, augment, load
from benchmarks.scratch.methods import Learner
from benchmarks.scratch.runs import Run
from uniformity_monitor import Report
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.statistics import Statistics

LEARNING_RATE = {"adam": 2e-3, "sgd": 0.1}
RATE_FACTOR = {"mild_learning_rate": 30, "high_learning_rate": 300, "divergence": 1e6}
# As the share of each weight that one step removes.
DECAY = {"mild_weight_decay": 0.005, "weight_decay": 0.3}


Measure = Callable[..., Report]
"""From a layer's rows, two augmented views of them, and `labels=`."""


def record(
    run: Run, measure: Measure | None = None, layers: Sequence[str] = ("projector", "backbone")
) -> Recording:
    """Train the run, and return each layer's baseline at step 0 and its checks."""
    measure = measure or _measure
    torch.manual_seed(run.seed)
    images, held_out, labels = load(run.dataset)
    views = held_out, augment(held_out), augment(held_out)
    learner = Learner(run, side=images.shape[-1])
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    if run.optimiser == "adam":
        optimiser = torch.optim.AdamW(weights, fused=True)
    else:
        optimiser = torch.optim.SGD(weights, momentum=0.9, fused=True)

    history: dict[str, list[Report]] = {
        layer: [replace(report, epoch=0, step=0)]
        for layer, report in _check(learner, views, labels, measure, layers).items()
    }
    steps_per_epoch, step = len(images) // BATCH_SIZE[run.dataset], 0
    for epoch in range(run.epochs):
        fault = run.fault if epoch >= run.fault_epoch else ""
        for batch in images[torch.randperm(len(images))].chunk(steps_per_epoch):
            step += 1
            rate = _rate(run, step / steps_per_epoch) * RATE_FACTOR.get(fault, 1)
            decay = DECAY[fault] / LEARNING_RATE[run.optimiser] if fault in DECAY else 1e-4
            optimiser.param_groups[0].update(lr=rate, weight_decay=decay)
            other = batch.roll(1, 0) if fault == "unpaired_views" else batch
            optimiser.zero_grad()
            learner.loss(augment(batch), augment(other), fault).backward()
            optimiser.step()
            if step % (run.every_n_steps or steps_per_epoch) == 0:
                for layer, report in _check(learner, views, labels, measure, layers).items():
                    history[layer].append(replace(report, epoch=epoch, step=step))
    return Recording(history)


def _rate(run: Run, epochs_done: float) -> float:
    rate = LEARNING_RATE[run.optimiser]
    if epochs_done < run.warmup_epochs:
        # A cubic ramp keeps the network as good as untrained for the first third.
        return rate * (epochs_done / run.warmup_epochs) ** 3
    if run.restart_epochs:
        return rate * (1 + math.cos(math.pi * (epochs_done / run.restart_epochs % 1)))
    return rate


@torch.no_grad()
def _check(
    learner: Learner,
    views: tuple[Tensor, ...],
    labels: Tensor,
    measure: Measure,
    layers: Sequence[str],
) -> dict[str, Report]:
    learner.eval()
    features = [learner.backbone(view) for view in views]
    projections = [learner.projector(feature) for feature in features]
    learner.train()
    rows = {"projector": projections, "backbone": features}
    return {layer: measure(*rows[layer], labels=labels) for layer in layers}


def _measure(clean: Tensor, first: Tensor, second: Tensor, labels: Tensor) -> Report:
    """Measure as a monitor with `augment=` would, and add the output std for a plain threshold."""
    statistics = Statistics()
    statistics.add(clean, labels)
    statistics.add_pairs(first, second)
    report = summarise(statistics)
    deviation = float(F.normalize(clean.double()).std(0).mean().nan_to_num()) * math.sqrt(
        report.dim
    )
    return replace(report, metrics={**report.metrics, "output_std": deviation})
