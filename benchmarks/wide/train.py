"""Train one run to its end, and measure it on held-out samples after each epoch."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.detection.store import Recording, with_weight_spike
from benchmarks.wide.runs import Run
from benchmarks.wide.tasks import Task, task_of
from uniformity_monitor import Report, analyze

_HIDDEN_SHARE, _TEMPERATURE = 0.15, 0.05
_HEAVY_DECAY = 0.1
"""As the share of each weight that one step removes."""


def record(run: Run, measure: Callable[..., Report] = analyze) -> Recording:
    """Train the run, and return its baseline and a report for each epoch."""
    torch.manual_seed(run.seed)
    task = task_of(run)
    held_out = task.samples(torch.arange(task.held_out))
    views = [task.view(held_out, _HIDDEN_SHARE) for _ in range(2)]
    reports = [with_weight_spike(_check(task, views, measure, 0, 0), task.network)]
    optimiser = torch.optim.AdamW([p for p in task.network.parameters() if p.requires_grad])
    step = 0
    for epoch in range(run.epochs):
        order = task.held_out + torch.randperm(len(task.labels) - task.held_out)
        batches = order.split(task.batch_size)
        for rows in batches:
            step += 1
            done = step / len(batches)
            change = {run.change: run.strength(done)}
            decay = change.get("decay", 0) * _HEAVY_DECAY / task.rate
            optimiser.param_groups[0].update(
                lr=task.rate * _schedule(run, done), weight_decay=decay
            )
            share = _HIDDEN_SHARE * (1 + 3.5 * change.get("harder_views", 0))
            z = [task.network.train()(task.view(task.samples(rows), share)) for _ in range(2)]
            optimiser.zero_grad()
            _loss(run.method, *z, change).backward()
            optimiser.step()
        reports.append(_check(task, views, measure, epoch, step))
    return Recording({"projector": reports})


def _schedule(run: Run, epochs_done: float) -> float:
    if epochs_done < run.warmup_epochs:
        return (epochs_done / run.warmup_epochs) ** 3
    return 1 / run.cooling if epochs_done > run.change_epoch else 1


def _loss(method: str, a: Tensor, b: Tensor, change: dict[str, float]) -> Tensor:
    """`change` maps the run's change to how far it has set in."""
    if change.get("no_repulsion"):
        return 1 - F.cosine_similarity(a, b).mean()
    if method == "simclr":
        temperature = _TEMPERATURE * 6 ** change.get("warmer", 0) * 20 ** change.get("hot", 0)
        logits = F.normalize(a) @ F.normalize(b).T / temperature
        return F.cross_entropy(logits, torch.arange(len(a)))
    kept = (1 - change.get("no_decorrelation", 0)) ** 2 / 12 ** change.get("less_decorrelation", 0)
    if method == "vicreg":
        variance = sum(F.relu(1 - (z.var(0) + 1e-4).sqrt()).mean() for z in (a, b)) / 2
        covariance = sum(_off_diagonal(z.T.cov()) for z in (a, b))
        return F.mse_loss(a, b) + variance + kept * covariance / 5
    a, b = (F.batch_norm(z, None, None, training=True) for z in (a, b))
    correlation = a.T @ b / len(a)
    return (1 - correlation.diagonal()).square().mean() + kept * _off_diagonal(correlation) / 20


def _off_diagonal(matrix: Tensor) -> Tensor:
    return (matrix.square().sum() - matrix.diagonal().square().sum()) / len(matrix)


@torch.no_grad()
def _check(
    task: Task, views: list[object], measure: Callable[..., Report], epoch: int, step: int
) -> Report:
    first, second = map(task.network.eval(), views)
    report = measure(first, second, labels=task.labels[: task.held_out])
    return replace(report, epoch=epoch, step=step)
